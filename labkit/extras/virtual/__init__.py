"""A virtual NPU: a torch device whose operators are a chip's CPU model.

`torch_npu` and `torch_atb` here are what scripts import once `start.emulate` has run.
"""
