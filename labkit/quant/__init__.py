"""Ways to quantize a tensor or a layer: scales, transforms, weight methods and recipes."""
