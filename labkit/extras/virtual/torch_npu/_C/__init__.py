"""The few names of torch_npu's C++ extension that scripts and libraries use."""

from labkit.extras.virtual.torch_npu import npu

_npu_getOption = npu.get_option
_npu_get_soc_version = npu.get_soc_version
