"""Run a causal model a block at a time, with its weights left on disk."""
