"""npu_quantize: its contract and its model."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import (
    dtype_in,
    is_nz,
    multiple_of,
    nd_only,
    need,
    one_of,
    rank_in,
    shape_in,
)
from labkit.ascend.cube import in_tile
from labkit.ascend.dtypes import FLOAT8, FORMATS, DType, type_name
from labkit.ascend.formats.records import INT4, INT8, INT32, UINT8, Format
from labkit.ascend.layouts import NZ, tagged
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages, Vendor
from labkit.ascend.tiling import Index, by_tiles
from labkit.ascend.vector import division_freedom, factor, packed, shift, to_codes, to_steps
from labkit.errors import NotModelledError

_Q_TYPES = {INT8: torch.qint8, UINT8: torch.quint8, INT32: torch.qint32, INT4: torch.quint4x2}
_OTHER_NZ = "NZ layout, other than to pack a float32 [E, K, N] as int4 with scales of 1,"


@dataclass(frozen=True, eq=False)
class Quantize(Operator):
    """Quantize with given scales: round(x / scales + zero_points), saturated, in x's shape.

    With div_mode=False it multiplies by `scales`, every axis from -1 up means the last one,
    and torch.quint4x2 or torch.int32 gives int4 codes packed as int32 [..., K/8].
    Ties go to even, except that HiFloat8 (returned as uint8) rounds them away from zero.
    """

    input: Tensor
    scales: Tensor
    zero_points: Tensor | None
    dtype: DType
    axis: int = 1
    div_mode: bool = True

    name = "npu_quantize"
    # ops-nn: quant/quantize and quant/ascend_quant_v2. The former has a kernel for 950 only.
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.DOCUMENTED, "950": Evidence.KERNEL}
    roles = Roles(rows=("input",), scales=("scales",), offsets=("zero_points",))

    @property
    def format(self) -> Format:
        fmt = FORMATS[type_name(self.dtype)]
        return INT4 if fmt is INT32 and not self.div_mode else fmt

    @property
    def scale_axis(self) -> int:
        if self.scales.numel() == 1 or (not self.div_mode and self.axis >= -1):
            return self.input.dim() - 1
        return self.axis % self.input.dim()

    @property
    def gives_tiles(self) -> bool:
        return is_nz(self.input)

    def check(self, chip: Chip) -> None:
        x = self.input
        rank_in("x", x, 1, 8, no_rows=True)
        dtype_in("x", x, torch.float32, *chip.floats)
        dtype_in("scales", self.scales, torch.float32, *chip.floats)
        floats = list(FLOAT8) if chip.family == "950" else []
        if self.div_mode:
            integers = ["qint8", "int8", "quint8", "uint8", "qint32", "int32"]
            one_of("with div_mode=True, dtype", type_name(self.dtype), integers + floats)
            self._check_divide(chip)
        else:
            integers = ["qint8", "int8"]
            if chip.family != "310P":
                integers += ["quint4x2", "int32"]
            one_of("with div_mode=False, dtype", type_name(self.dtype), integers + floats)
            self._check_multiply(chip)

    def _check_divide(self, chip: Chip) -> None:
        x, zero = self.input, self.zero_points
        nd_only(self.tensors())
        floats = {"310P": [], "A2": [torch.bfloat16], "950": [torch.bfloat16, torch.float32]}
        dtype_in("zero_points", zero, torch.int8, torch.uint8, torch.int32, *floats[chip.family])
        if torch.bfloat16 in (self.scales.dtype, None if zero is None else zero.dtype):
            for name, tensor in (("x", x), ("scales", self.scales), ("zero_points", zero)):
                dtype_in(name, tensor, torch.bfloat16, when="once scales or zero_points is")
        if self.scales.numel() > 1:
            one_of("axis", self.axis, range(-x.dim(), x.dim()))
        shape_in(f"scales (for axis {self.axis})", self.scales, [1], [x.shape[self.scale_axis]])
        shape_in("zero_points", zero, self.scales.shape)

    def _check_multiply(self, chip: Chip) -> None:
        x = self.input
        lowest = -1 if chip.family == "310P" or x.dim() == 1 else -2
        need(self.axis >= lowest, f"axis is {self.axis}, but the lowest it takes is {lowest}.")
        if x.dtype != torch.float32:
            dtype_in("scales", self.scales, x.dtype, when="like x")
        dtype_in("zero_points", self.zero_points, self.scales.dtype, when="like scales")
        spread = [size if axis == self.scale_axis else 1 for axis, size in enumerate(x.shape)]
        shape_in("scales", self.scales, [1], [x.shape[self.scale_axis]], [1] * x.dim(), spread)
        shape_in("zero_points", self.zero_points, self.scales.shape)
        if self.format is INT4:
            multiple_of("for int4 the last size of x", x.shape[-1], 8)
        if any(map(is_nz, self.tensors().values())) and not self._packs_nz_weight(chip):
            raise NotModelledError(_OTHER_NZ)

    def check_values(self) -> None:
        if self.gives_tiles and not (self.scales == 1).all():
            raise NotModelledError(_OTHER_NZ)

    def _packs_nz_weight(self, chip: Chip) -> bool:
        """The one form with an NZ input that torch_npu's page describes."""
        x = self.input
        weight = is_nz(x) and x.dtype == torch.float32 and x.dim() == 3 and x.shape[1] % 256 == 0
        return chip.family == "A2" and self.format is INT4 and weight and self.zero_points is None

    def check_older_release(self) -> None:
        """Refuse a verified call that torch_npu 2.7.1, 2.8.0 and 2.9.0 cannot make.

        Until their late post releases they divide in op-plugin's aclops/QuantizeKernelNpu.cpp,
        which asks the kernel for int8 and allocates int32 unless the dtype is a q-type.
        """
        if not self.div_mode:
            return
        x, older = self.input, "in older releases of torch_npu,"
        one_of(f"{older} dtype", type_name(self.dtype), ["qint8", "quint8", "qint32"])
        one_of(f"{older} axis", self.axis, range(-x.dim(), x.dim()))
        size = x.shape[self.axis]
        need(
            len(self.scales) == size,
            f"{older} scales needs one value for each of the {size} indices of axis {self.axis}, "
            f"but has {len(self.scales)}. Repeat it, and zero_points too.",
        )

    def launch(self, vendor: Vendor) -> Any:
        """Send the same call in a form that older releases take too."""
        call = replace(self, dtype=_Q_TYPES.get(self.format, self.dtype))
        if self.div_mode and self.scales.numel() == 1:
            size, zero = self.input.shape[-1], self.zero_points
            zeros = None if zero is None else zero.repeat(size)
            call = replace(
                call, scales=self.scales.repeat(size), zero_points=zeros, axis=self.scale_axis
            )
        return Operator.launch(call, vendor)

    def habits(self, chip: Chip) -> Habits:
        return Habits(
            rounding=self.format.rounding, scaling="divide" if self.div_mode else "reciprocal"
        )

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [division_freedom(chip)] if self.div_mode else []

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        shape, habits = self.input.shape, run.habits
        inner = math.prod(shape[self.scale_axis + 1 :])
        x = self.input.reshape(-1, inner if inner > 1 else max(shape[self.scale_axis], 1))

        def spread(parameter: Tensor) -> Tensor:
            flat = parameter.float().reshape(-1)
            return flat.repeat(len(x) // len(flat))[:, None] if inner > 1 else flat

        scales = spread(self.scales)
        zero = None if self.zero_points is None else spread(self.zero_points)

        def kernel(index: Index) -> Stages:
            # The piece's one float32 buffer, which each step overwrites.
            wide = habits.hold("sum", x[index].to(torch.float32, copy=True))
            scale = in_tile(scales, index)
            if self.div_mode:
                ratio = to_steps(wide, scale, habits, out=wide)
            elif habits.scaling == "divide":
                ratio = to_steps(wide, scale.reciprocal(), habits, out=wide)
            elif habits.scaling == "inverted":
                ratio = wide.div_(scale)
            else:
                ratio = habits.hold("product", wide.mul_(factor(scale, habits)))
            if zero is not None:
                ratio = shift(ratio, in_tile(zero, index), habits)
            codes = to_codes(ratio, self.format, habits, overwrite="ratio" not in run.keep)
            return {"ratio": ratio, "y": codes}

        stages = {k: v.reshape(shape) for k, v in by_tiles(kernel, x.shape, run.keep).items()}
        y = packed(stages["y"], self.format)
        return stages | {"y": tagged(y, NZ) if self.gives_tiles else y}


OPERATOR = Quantize
