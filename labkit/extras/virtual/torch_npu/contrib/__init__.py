"""torch_npu.contrib: the quantized layers, and running a CUDA script on the NPU."""
