"""Apply a plan to a model: calibrate it, estimate the harm, and measure it."""
