"""Libraries import this to register inductor kernels. The virtual NPU compiles nothing."""
