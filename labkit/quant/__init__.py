"""The ideas of quantization, apart from any chip: scales, calibration, smoothing, rotation."""
