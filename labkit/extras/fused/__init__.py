"""The fused operators: routed experts, SwiGLU, and norms that end in a quantizer."""
