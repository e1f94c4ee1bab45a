"""What the dtype given to labkit.load means, and conversions that lose nothing unsaid."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import E1M2, E2M1, INT4, Format, dtype_name
from labkit.ascend.formats.rounding import decode, encode
from labkit.errors import LabError
from labkit.files.tensors import CODES, dtype_text, has_values, read_dtype

_UINT4 = Format(name="uint4", bits=4, min=0, max=15, storage=torch.uint8)
_FP4_PAIRS = "float4_e2m1fn_x2"
_NIBBLES = {
    "int4": INT4,
    **dict.fromkeys(("uint4", "quint4x2"), _UINT4),
    **dict.fromkeys(("fp4", "e2m1", "float4_e2m1", "float4_e2m1fn", _FP4_PAIRS), E2M1),
    **dict.fromkeys(("e1m2", "float4_e1m2", "float4_e1m2fn_x2"), E1M2),
}
_CHUNK = 2**20  # values checked at a time, in float64


@dataclass(frozen=True)
class Element:
    name: str
    dtype: torch.dtype  # of the tensor that holds one in each place
    nibbles: Format | None = None  # where a file holds two to a byte

    @property
    def bits(self) -> int:
        return 4 if self.nibbles else 8 * self.dtype.itemsize


def read_element(dtype: Any) -> Element:
    """Return what one value is, for a dtype or its name, four-bit ones included."""
    name = dtype_text(dtype)
    if name in _NIBBLES:
        return Element(name, _NIBBLES[name].storage, _NIBBLES[name])
    found = read_dtype(dtype)
    if found == torch.quint2x4 or not has_values(CODES.get(found, found)):
        raise LabError(f"labkit cannot read {name} values. Give dtype uint8 for the bytes.")
    return Element(dtype_name(found), CODES.get(found, found))


def unpacked(tensor: Tensor, element: Element, shape: tuple[int, ...] | None) -> Tensor:
    """Return packed four-bit codes one to a place, and any other tensor as it is."""
    if dtype_name(tensor.dtype) == _FP4_PAIRS:
        return decode(unpack_nibbles(torch.atleast_1d(tensor), E2M1), E2M1)
    is_whole = not tensor.is_floating_point() and not tensor.is_complex()
    if element.nibbles and is_whole and shape and math.prod(shape) == 2 * tensor.nbytes:
        return unpack_nibbles(tensor.reshape(-1), element.nibbles)
    return tensor


def convert(tensor: Tensor, element: Element, source: object) -> Tensor:
    """Convert a tensor. Floats may be rounded, integers must be kept, and none may overflow."""
    dtype, fmt = element.dtype, element.nibbles
    if not has_values(tensor.dtype) or (tensor.is_complex() and not dtype.is_complex):
        raise LabError(f"{source} holds {dtype_name(tensor.dtype)} values. Leave dtype out.")
    if fmt is not None:
        return _nibble_codes(tensor, fmt, source)
    if tensor.dtype == dtype:
        return tensor
    # NumPy has no bfloat16 or FP8, so people save their bits as integers of the same width.
    beyond_numpy = dtype == torch.bfloat16 or (dtype.is_floating_point and dtype.itemsize == 1)
    if beyond_numpy and not tensor.is_floating_point() and tensor.itemsize == dtype.itemsize:
        return tensor.view(dtype)
    converted = tensor.to(dtype)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    for before, after in zip(_chunks(tensor), _chunks(converted), strict=True):
        lost = _lost(before.to(wide), after.to(wide), dtype)
        _refuse(before.to(wide)[lost], element.name, source)
    return converted


def _chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.reshape(-1).split(_CHUNK)


def _lost(before: Tensor, after: Tensor, dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point and not dtype.is_complex:
        return before != after
    # A type without infinity may cast it to NaN.
    lost = (before.isfinite() != after.isfinite()) | (before.isnan() != after.isnan())
    if dtype.itemsize == 1:  # some FP8 casts saturate, and E8M0 has no sign
        info = torch.finfo(dtype)
        half_step = info.eps * 2 ** math.floor(math.log2(info.max)) / 2
        lost |= before.isfinite() & (before.abs() > info.max + half_step)
        lost |= before * after < 0
    return lost


def _nibble_codes(tensor: Tensor, fmt: Format, source: object) -> Tensor:
    # As with FP8, bytes are taken to be FP4's codes, and other numbers its values.
    are_bytes = tensor.dtype in (torch.int8, torch.uint8)
    held = _UINT4 if are_bytes and not fmt.is_integer else fmt
    fix = "" if tensor.is_floating_point() else " If they are packed, give the unpacked shape."
    for chunk in _chunks(tensor):
        values = chunk.double()
        fits = (values >= held.min) & (values <= held.max)
        if held.is_integer:
            fits &= values == values.round()
        _refuse(values[~fits], fmt.name, source, fix)
    return tensor.to(fmt.storage) if held.is_integer else encode(tensor.float(), fmt)


def _refuse(lost: Tensor, name: str, source: object, fix: str = "") -> None:
    if len(lost):
        raise LabError(
            f"{source} holds values that {name} cannot, such as {lost[0].item():g}. "
            f"Leave dtype out.{fix}"
        )
