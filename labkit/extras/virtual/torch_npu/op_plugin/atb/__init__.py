"""The operators of ATB are attributes of torch_npu itself."""
