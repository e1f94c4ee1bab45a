"""The few names of torch_npu's C++ extension that scripts and libraries use."""

from labkit.extras.virtual.torch_npu import npu

_npu_get_soc_version = npu.get_soc_version


def _npu_getOption(name: str) -> bytes | None:
    if name != "ALLOW_INTERNAL_FORMAT":
        return None
    return b"enable" if npu.config.allow_internal_format else b"disable"
