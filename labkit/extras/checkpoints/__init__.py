"""Quantized checkpoints: read a layer at a time, run it as meant or as served, and audit it."""
