"""npu_dtype_cast: its contract and its model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import multiple_of, need
from labkit.ascend.dtypes import FLOAT4, FLOAT8, DType, type_name
from labkit.ascend.formats.packing import pack_nibbles
from labkit.ascend.formats.records import INT4, Format, dtype_name
from labkit.ascend.formats.rounding import code_values
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import to_codes, to_float

_SMALL = FLOAT8 | FLOAT4 | {"int4": INT4}
_FLOATS = ("float32", "float16", "bfloat16")
_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
_ORDINARY = (*_FLOATS, *_INTEGERS, "float64", "bool")


@dataclass(frozen=True, eq=False)
class DtypeCast(Operator):
    """Convert to another dtype. HiFloat8, FP4 and int4 travel as uint8, two nibbles to a byte.

    Floats round to even, and into HiFloat8 away from zero. A float becomes an integer by
    truncation, and NaN becomes 0. The vendor leaves overflow open: here FP8 and FP4 saturate.
    """

    input: Tensor
    dtype: DType
    input_dtype: DType | None = None

    name = "npu_dtype_cast"
    # ops-math: math/cast, with 950's rounding modes in op_kernel/arch35/cast_struct.h
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.DOCUMENTED, "950": Evidence.KERNEL}
    roles = Roles(rows=("input",))

    @property
    def source(self) -> str:
        return type_name(self.input.dtype if self.input_dtype is None else self.input_dtype)

    @property
    def target(self) -> str:
        return type_name(self.dtype)

    def check(self, chip: Chip) -> None:
        x, source, target = self.input, self.source, self.target
        offered = [name for name in _ORDINARY if name != "bfloat16" or chip.family != "310P"]
        offered += _SMALL if chip.family == "950" else []
        for name in (source, target):
            need(name in offered, f"it cannot cast {name}. Choose from {', '.join(offered)}.")
        as_bytes = source in _SMALL and x.itemsize == 1
        need(
            as_bytes or source == dtype_name(x.dtype),
            f"input_dtype is {source}, but the tensor holds {dtype_name(x.dtype)}. Leave it out.",
        )
        need(_has_route(source, target), f"it cannot cast {source} to {target}. Go by float32.")
        for name in {source, target} & {*FLOAT4, "int4"}:
            need(x.dim() > 0, f"a scalar cannot be packed as {name}. Give it an axis.")
        if target in (*FLOAT4, "int4") and source not in FLOAT4:
            multiple_of("the last axis", x.shape[-1], 2)

    def habits(self, chip: Chip) -> Habits:
        if self.target in _SMALL:
            return Habits(rounding=_SMALL[self.target].rounding)
        return Habits(saturates=chip.saturates)

    def code_formats(self) -> dict[str, Format]:
        names = {"input": self.source, "y": self.target}
        return {key: _SMALL[name] for key, name in names.items() if name in _SMALL}

    def model(self, run: Run) -> Stages:
        x = self.input
        if x.dim() < 2:
            return {"y": self._convert(x, run.habits)}
        return by_rows(lambda rows: {"y": self._convert(x[rows], run.habits)}, x.shape, run.keep)

    def _convert(self, x: Tensor, habits: Habits) -> Tensor:
        if self.source in _SMALL:
            x = code_values(x, _SMALL[self.source])
        if fmt := _SMALL.get(self.target):
            if self.target in FLOAT4:  # the kernel goes by bfloat16, and so rounds twice
                x = x.bfloat16()
            codes = to_codes(x, fmt, habits)
            return pack_nibbles(codes, torch.uint8) if fmt.bits == 4 else codes
        dtype = getattr(torch, self.target)
        if self.target in ("float16", "bfloat16") and x.is_floating_point():
            return to_float(x.float(), dtype, habits).clone()
        if self.target in _INTEGERS and x.is_floating_point():
            x = x.nan_to_num(0.0)
        return x.to(dtype, copy=True)


def _has_route(source: str, target: str) -> bool:
    """The table in aclnnCast.md: the small formats convert only to and from some others."""
    pair = {source, target}
    if "int4" in pair:
        return (source, target) == ("int32", "int4")
    if not pair & set(_SMALL):
        return True
    kinds = [bool(pair & set(kind)) for kind in (_FLOATS, FLOAT8, FLOAT4)]
    return sum(kinds) == 2


OPERATOR = DtypeCast
