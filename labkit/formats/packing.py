"""Four-bit codes, two to a byte along the last axis, the earlier one in the low nibble."""

import torch
from torch import Tensor

from labkit.formats.records import Format


def pack_nibbles(codes: Tensor, container: torch.dtype) -> Tensor:
    """Pack one-byte codes [..., K] into uint8 [..., K/2] or int32 [..., K/8]."""
    raw = codes.view(torch.uint8)
    packed = (raw[..., 1::2] << 4).bitwise_or_(raw[..., 0::2] & 0x0F)
    width = packed.shape[-1] // container.itemsize
    return packed.reshape(-1).view(container).reshape(*packed.shape[:-1], width)


def unpack_nibbles(packed: Tensor, fmt: Format) -> Tensor:
    """One code per byte, sign-extended for an integer format."""
    raw = as_bytes(packed).view(fmt.storage)
    pairs = torch.stack([(raw << 4) >> 4, raw >> 4], dim=-1)
    return pairs.reshape(*packed.shape[:-1], packed.shape[-1] * packed.itemsize * 2)


def swap_nibbles(packed: Tensor) -> Tensor:
    """Exchange the two codes of every byte."""
    raw = as_bytes(packed)
    return ((raw << 4) | (raw >> 4)).view(packed.dtype).reshape(packed.shape)


def as_bytes(tensor: Tensor) -> Tensor:
    """The tensor's bytes in row-major order, flat."""
    flat = tensor.contiguous().view(-1)
    # A lone element counts as contiguous whatever its stride, but view() wants stride 1.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
