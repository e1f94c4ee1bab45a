"""The questions about a whole model, a module for each."""
