"""Where tensors come from and go to: files, the bundled layers, and synthetic data."""
