"""Run an export as served, and find what in it is damaged."""
