"""torch_npu.testing: the vendor's test helpers, with its rules for comparing."""
