"""A tensor's memory format on the device. The model keeps it as a tag, and moves no data."""

from torch import Tensor

ND = 2
NZ = 29  # FRACTAL_NZ: the cube unit's tiles

_TAG = "labkit_npu_format"


def format_of(tensor: Tensor) -> int:
    return getattr(tensor.untyped_storage(), _TAG, ND)


def tagged(tensor: Tensor, acl_format: int) -> Tensor:
    """Tag the tensor's storage, so that its views share the format, as they do on a device."""
    setattr(tensor.untyped_storage(), _TAG, acl_format)
    return tensor
