"""The questions about a checkpoint, a module for each."""
