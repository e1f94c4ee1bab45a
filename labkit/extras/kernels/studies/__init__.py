"""The questions about a kernel, a module for each."""
