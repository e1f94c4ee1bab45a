"""Take tensors, dtypes and shapes in the forms that people give them."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError, within_memory
from labkit.files.limits import check_size

# What holds a q-type's codes. Bytes viewed as the q-type itself have no scale, and crash torch.
CODES = {
    torch.qint8: torch.int8,
    torch.quint8: torch.uint8,
    torch.qint32: torch.int32,
    torch.quint4x2: torch.uint8,
    torch.quint2x4: torch.uint8,
}
_ALIASES = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "fp64": "float64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "hif8": "uint8",
    "hifloat8": "uint8",
}
_NARROWEST_EXPERT = 32  # a weight of three axes with a shorter last one is a 1-D convolution's
_LARGEST = 1e30  # leaves float32 room for scales and sums


def as_tensor(value: Any, name: str) -> Tensor:
    """Return a dense CPU tensor for a tensor, a NumPy array or lists. It may share their memory."""
    if _has_mask(value):
        raise LabError(
            f"{name} has masked values, and a tensor has no place for a gap. Drop the rows that "
            "hold them, or fill them in, as with .filled(0)."
        )
    if isinstance(value, Tensor):
        return _dense(value, name)
    try:
        array = np.asarray(value)
        check_size(array.shape, 8 * array.itemsize, name)  # before a mapped file is copied
        with within_memory(name):
            return _from_array(array)
    except LabError:
        raise
    except (TypeError, ValueError):
        raise LabError(
            f"{name} is a {type(value).__name__} that is not a rectangular array of numbers. "
            "Pass a torch tensor or a NumPy array."
        ) from None


def _has_mask(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(np.ma.is_masked, value))
    return isinstance(value, torch.masked.MaskedTensor) or np.ma.is_masked(value)


def _from_array(array: np.ndarray) -> Tensor:
    # ml_dtypes' bfloat16 and float8 have torch's names, but torch cannot convert them.
    if array.dtype.name.startswith(("bfloat16", "float8")):
        raw = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
        return raw.view(read_dtype(array.dtype.name))
    native = array.dtype.newbyteorder("=")
    return torch.from_numpy(np.require(array, native, ["CONTIGUOUS", "ALIGNED", "WRITEABLE"]))


def as_float32(tensor: Tensor, name: str) -> Tensor:
    """Return the tensor in float32, unless a whole row lies below float32's normal range.

    Beside a larger value in its row, what such a value loses is less than that one's rounding.
    """
    if tensor.dtype == torch.float64 and tensor.numel():
        rows = torch.atleast_2d(tensor)
        peaks = torch.maximum(rows.amax(-1), -rows.amin(-1)).flatten()
        lost = ((peaks > 0) & (peaks < torch.finfo(torch.float32).tiny)).nonzero()
        if len(lost):
            row = int(lost[0])
            raise LabError(
                f"Row {row} of {name} has no value above {float(peaks[row]):.3g}, which is too "
                "small for float32, the widest type that a study works in. Multiply it by a "
                "power of two, or drop such rows."
            )
    return tensor.float()


def is_convolution(weight: Tensor) -> bool:
    """Say whether it is [N, channels, *kernel], so that each output channel has one long row."""
    return weight.dim() > 3 or (weight.dim() == 3 and weight.shape[-1] < _NARROWEST_EXPERT)


def finite_rows(tensor: Tensor, name: str) -> Tensor:
    """Return a real tensor as contiguous rows, in its own 16-bit float type or else in float32."""
    rows = real_values(tensor, name).reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    if rows.dtype not in (torch.float16, torch.bfloat16):
        rows = as_float32(rows, name)
    rows = rows.contiguous()
    if not -_LARGEST <= float(rows.amin()) <= float(rows.amax()) <= _LARGEST:
        bad = ~(rows.float().abs() <= _LARGEST)
        first = divmod(int(bad.view(-1).byte().argmax()), rows.shape[1])
        raise LabError(
            f"{name} holds {int(bad.sum()):,} NaN, inf or value(s) past {_LARGEST:g}, the first at "
            f"row {first[0]}, column {first[1]}. No scale fits those: drop the rows, or use "
            "torch.nan_to_num(x, 0, 0, 0)."
        )
    return rows


def is_dense(value: Any) -> bool:
    """Say whether a value is a plain tensor with values, on any device."""
    plain = isinstance(value, Tensor) and value.layout == torch.strided
    return plain and not (value.is_meta or value.is_nested or value.is_quantized)


def real_values(tensor: Tensor, name: str) -> Tensor:
    """Return the tensor, or refuse it if it is empty, complex or packed."""
    if tensor.numel() == 0 or tensor.is_complex() or not has_values(tensor.dtype):
        raise LabError(
            f"{name} is empty, complex or packed ({describe(tensor)}). Pass real values."
        )
    return tensor


def _dense(value: Tensor, name: str) -> Tensor:
    if value.is_meta:
        raise LabError(f"{name} is on the meta device and holds no values. Load them first.")
    if value.is_nested:
        raise LabError(f"{name} is a nested tensor. Pass one of its parts, or pad it.")
    if not value.is_cpu:
        check_size(value.shape, 8 * value.itemsize, name)
    tensor = value.detach().cpu()
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout == torch.strided:
        return tensor
    check_size(tensor.shape, 8 * tensor.itemsize, name)
    with within_memory(name):
        if tensor.is_floating_point() and tensor.itemsize == 1:  # torch cannot add FP8
            return tensor.float().to_dense().to(tensor.dtype)
        return tensor.to_dense()


def has_values(dtype: torch.dtype) -> bool:
    """Say whether torch can convert a dtype. Packed, sub-byte and q-types only label bytes."""
    return re.match(r"bits|q|float4|u?int[1-7]$", dtype_name(dtype)) is None


def dtype_text(dtype: Any) -> str:
    """Return the name in text, in a dtype of torch or NumPy, or in a type such as np.int8."""
    return str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")


def read_dtype(dtype: Any) -> torch.dtype:
    """Return the torch dtype for a name such as "bf16", or for a dtype of torch or NumPy."""
    if isinstance(dtype, torch.dtype):
        return dtype
    text = dtype_text(dtype)
    found = vars(torch).get(_ALIASES.get(text, text))
    if not isinstance(found, torch.dtype):
        raise LabError(f"Unknown dtype {dtype!r}. Use a name such as float16, bfloat16 or int8.")
    return found


def read_shape(shape: Any) -> tuple[int, ...]:
    """Read a shape from sizes, or text such as "512x4096" or "[512, 4096]". One may be -1."""
    refusal = LabError(f"shape is {shape!r}, but must be whole sizes such as 512x4096.")
    try:
        parts = re.split(r"[\s,x×*]+", shape.strip("[]() ,")) if isinstance(shape, str) else shape
        sizes = tuple(int(str(size)) for size in np.atleast_1d(parts))
    except (TypeError, ValueError):
        raise refusal from None
    if min(sizes, default=0) < -1 or sizes.count(-1) > 1 or abs(math.prod(sizes)) >= 2**63:
        raise refusal
    return sizes


def fit_shape(shape: Sequence[int], count: int) -> tuple[int, ...] | None:
    """Return the shape with any -1 filled in, or None if it does not hold `count` values."""
    known = math.prod(size for size in shape if size != -1)
    filled = tuple(count // max(known, 1) if size == -1 else size for size in shape)
    return filled if math.prod(filled) == count else None


def describe(tensor: Tensor) -> str:
    """Name a tensor's dtype and shape, as in "float16 512x4096"."""
    return f"{dtype_name(tensor.dtype)} {'x'.join(map(str, tensor.shape)) or 'scalar'}"
