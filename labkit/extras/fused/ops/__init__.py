"""The fused operators, a module for each."""
