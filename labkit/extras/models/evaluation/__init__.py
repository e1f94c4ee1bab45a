"""Run exports as served, set them against the float model and each other, and show the result."""
