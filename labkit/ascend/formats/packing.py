"""Four-bit codes, two to a byte along the last axis, the earlier one in the low nibble."""

import torch
from torch import Tensor

from labkit.ascend.formats.records import Format


def ceil_div(size: int, block: int) -> int:
    """Return how many blocks it takes to hold `size` values."""
    return (size + block - 1) // block


def round_up(size: int, block: int) -> int:
    """Return the first multiple of `block` that is not below `size`."""
    return ceil_div(size, block) * block


def pack_nibbles(codes: Tensor, container: torch.dtype) -> Tensor:
    """Pack one-byte codes [..., K] into uint8 [..., K/2] or int32 [..., K/8]."""
    # Pairs go as one int16, here and below, since strided bytes are ten times slower.
    pairs = as_bytes(codes).view(torch.int16) & 0x0F0F
    packed = pairs.bitwise_or_(pairs >> 4).to(torch.uint8).view(container)
    return packed.reshape(*codes.shape[:-1], codes.shape[-1] // 2 // container.itemsize)


def unpack_nibbles(packed: Tensor, fmt: Format) -> Tensor:
    """Unpack the last axis to one code per byte, sign-extended for an integer format."""
    pairs = as_bytes(packed).short()
    codes = (pairs << 4).bitwise_or_(pairs << 8).view(fmt.storage).bitwise_right_shift_(4)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * packed.itemsize * 2)


def swap_nibbles(packed: Tensor) -> Tensor:
    """Exchange the two codes of every byte."""
    raw = as_bytes(packed)
    return ((raw << 4) | (raw >> 4)).view(packed.dtype).reshape(packed.shape)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the tensor's bytes in row-major order, flat."""
    flat = tensor.contiguous().view(-1)
    # A lone element counts as contiguous whatever its stride, but view() wants stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
