"""Find the smallest plan that meets a target."""
