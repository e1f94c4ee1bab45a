"""torch_npu.op_plugin, which libraries import to load ATB."""
