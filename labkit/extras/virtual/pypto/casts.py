"""pypto.cast with its rounding modes, and pypto.quantize and pypto.dequantize."""

from collections.abc import Callable
from math import inf

import torch

from labkit.ascend.formats.records import E4M3, E5M2, INT8, UINT8
from labkit.ascend.formats.rounding import encode, narrow, round_whole
from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.pypto.enums import (
    ON_A_DEVICE,
    CastMode,
    DataType,
    SaturationMode,
    require,
    torch_dtype,
)
from labkit.extras.virtual.pypto.tensors import Tensor, common_valid, holding, unsqueeze
from labkit.extras.virtual.pypto.vector import check_operands

# The targets of each source type. pypto: docs/zh/api/operation/pypto-cast.md
_ON_A2 = {
    "FP32": "FP32 FP16 BF16 INT64 INT32 INT16",
    "FP16": "FP32 INT32 INT16 INT8 UINT8",
    "BF16": "FP32 INT32",
    "INT64": "FP32 INT32",
    "INT32": "FP32 FP16 INT64 INT16",
    "INT16": "FP32 FP16",
    "INT8": "FP16",
    "UINT8": "FP16",
}
_ALSO_ON_950 = {
    "FP32": "FP8E4M3 FP8E5M2",
    "BF16": "FP16",
    "INT32": "UINT8",
    "INT16": "UINT8 INT32",
    "INT8": "INT16 INT32",
    "FP8E4M3": "FP32",
    "FP8E5M2": "FP32",
}
_FLOAT8 = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}
_TO_WHOLE: dict[CastMode, Callable[[torch.Tensor], torch.Tensor]] = {
    CastMode.CAST_RINT: torch.round,
    CastMode.CAST_ROUND: lambda x: round_whole(x, "away"),
    CastMode.CAST_FLOOR: torch.floor,
    CastMode.CAST_CEIL: torch.ceil,
    CastMode.CAST_TRUNC: torch.trunc,
}


def cast(
    input: Tensor,
    dtype: DataType,
    mode: CastMode = CastMode.CAST_NONE,
    satmode: SaturationMode = SaturationMode.OFF,
) -> Tensor:
    """Convert a tensor. By default floats round to even, and integers truncate and wrap."""
    target = torch_dtype(dtype)
    is_right = isinstance(mode, CastMode) and isinstance(satmode, SaturationMode)
    require(is_right, f"pypto.cast got {mode!r} and {satmode!r}: pass CastMode, SaturationMode.")
    if dtype is input.dtype and mode is CastMode.CAST_NONE:
        return input
    check_operands("cast", input)
    source, goal = (each.name.removeprefix("DT_") for each in (input.dtype, dtype))
    tables = [_ON_A2, _ALSO_ON_950] if machine.chip.family == "950" else [_ON_A2]
    if not any(goal in table.get(source, "").split() for table in tables):
        raise NotModelledError(
            f"pypto.cast from DT_{source} to DT_{goal} on {machine.chip.name}",
            "PyPTO does not list it for this chip. Cast in steps, through DT_FP16 or DT_FP32.",
        )
    if dtype is input.dtype:
        values = _TO_WHOLE.get(mode, torch.round)(input.values)
    elif target.is_floating_point:
        values = _to_float(input.values, target, mode)
    else:
        values = _to_integer(input.values, target, mode, saturate=satmode is SaturationMode.ON)
    return holding(values, input.shape, dtype)


def _to_integer(
    x: torch.Tensor, dtype: torch.dtype, mode: CastMode, *, saturate: bool
) -> torch.Tensor:
    limits = torch.iinfo(dtype)
    if not x.is_floating_point():
        return (x.long().clamp(limits.min, limits.max) if saturate else x).to(dtype)
    whole = _TO_WHOLE.get(mode, torch.trunc)(x.double())
    if saturate:
        whole = whole.nan_to_num(0.0).clamp(limits.min, limits.max)
    # PyPTO documents the wrap of narrow integers only, and int32 is as far as that is known.
    bound = 2 ** (max(limits.bits, 32) - 1)
    if not ((whole >= -bound) & (whole < bound)).all():
        raise NotModelledError(f"pypto.cast of inf, NaN or a huge value to {dtype}", ON_A_DEVICE)
    return whole.long().to(dtype)


def _to_float(x: torch.Tensor, dtype: torch.dtype, mode: CastMode) -> torch.Tensor:
    is_odd = mode is CastMode.CAST_ODD and (x.dtype, dtype) == (torch.float32, torch.float16)
    # A mode that a conversion does not have falls back to the default, as in PyPTO.
    is_default = mode in (CastMode.CAST_NONE, CastMode.CAST_RINT, CastMode.CAST_ODD) and not is_odd
    if is_default and dtype in _FLOAT8:
        return encode(x, _FLOAT8[dtype])
    if is_default or x.to(dtype).double().equal(x.double()):
        return x.to(dtype)
    if dtype.itemsize != 2 or not x.is_floating_point():
        raise NotModelledError(f"pypto.cast from {x.dtype} to {dtype} by {mode.name}", ON_A_DEVICE)
    x = x.float()
    if mode is CastMode.CAST_ROUND:
        return narrow(x, dtype, "away")
    inner = narrow(x, dtype, "zero")
    goes_outward = {
        CastMode.CAST_TRUNC: torch.zeros_like(x, dtype=torch.bool),
        CastMode.CAST_FLOOR: x < 0,
        CastMode.CAST_CEIL: x > 0,
        CastMode.CAST_ODD: inner.view(torch.int16) % 2 == 0,
    }[mode]
    outer = inner.nextafter(torch.full_like(inner, inf).copysign(inner))
    return torch.where(goes_outward & (inner.float() != x), outer, inner)


def quantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """Round input * scale to DT_INT8, or input * scale + zero_points to DT_UINT8. It saturates."""
    check_operands("quantize", input, dtypes=(DataType.DT_FP32,))
    wanted, fmt = (DataType.DT_INT8, INT8) if zero_points is None else (DataType.DT_UINT8, UINT8)
    require(otype is wanted, "pypto.quantize gives DT_INT8, or DT_UINT8 with zero_points.")
    x, multiplier, *offset = _along("quantize", input, axis, scale, zero_points)
    return holding(encode(x * multiplier + sum(offset), fmt), input.shape, otype)


def dequantize(
    input: Tensor, scale: Tensor, otype: DataType, axis: int, zero_points: Tensor | None = None
) -> Tensor:
    """Return (input - zero_points) * scale, in DT_FP32."""
    check_operands("dequantize", input, dtypes=(DataType.DT_INT8, DataType.DT_INT16))
    require(otype is DataType.DT_FP32, "pypto.dequantize gives only DT_FP32.")
    codes, step, *offset = _along("dequantize", input, axis, scale, zero_points)
    # PyPTO's manual adds the zero point, but its test on a device subtracts it.
    return holding((codes.float() - sum(offset)) * step, input.shape, otype)


def _along(name: str, input: Tensor, axis: int, *given: Tensor | None) -> list[torch.Tensor]:
    """Return the valid values of the input, then those of its scales, to broadcast along `axis`."""
    scales = [scale for scale in given if scale is not None]
    check_operands(name, *scales, dtypes=(DataType.DT_FP32,))
    axis = axis - input.dim if axis >= 0 else axis
    require(-min(input.dim, 2) <= axis < 0, f"pypto.{name} takes only one of the last two axes.")
    shape = [size for at, size in enumerate(input.shape, -input.dim) if at != axis] or [1]
    for scale in scales:
        require(scale.shape == shape, f"pypto.{name} got {scale}, but needs the shape {shape}.")
    spread = [unsqueeze(scale, axis) if input.dim > 1 else scale for scale in scales]
    return common_valid([input, *spread], range(-input.dim, 0))
