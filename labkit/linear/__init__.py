"""One quantized layer: its scheme and tensors, how it is made, and how a server runs it."""
