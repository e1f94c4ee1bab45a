"""A tensor's memory format on the device. The model keeps it as a tag, and moves no data."""

from enum import IntEnum

from torch import Tensor


class AclFormat(IntEnum):
    """torch_npu.Format."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


ND = AclFormat.ND.value
NZ = AclFormat.FRACTAL_NZ.value  # the cube unit's tiles
NZ_ROWS, NZ_ROW_BYTES = 16, 32  # one tile
NZ_VARIANTS = range(50, 55)  # what a cast to NZ may give: the same, naming a tile's width
PLAIN = (AclFormat.NCHW, AclFormat.NHWC, AclFormat.ND, AclFormat.NCDHW)  # row-major, by any name

_TAG = "labkit_npu_format"


def format_of(tensor: Tensor) -> int:
    """Return the format that the tensor's storage is tagged with, or ND."""
    return getattr(tensor.untyped_storage(), _TAG, ND)


def tagged(tensor: Tensor, acl_format: int) -> Tensor:
    """Tag the tensor's storage, so that its views share the format, as they do on a device."""
    setattr(tensor.untyped_storage(), _TAG, acl_format)
    return tensor
