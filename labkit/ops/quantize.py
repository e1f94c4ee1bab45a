import math
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.formats.records import INT4, INT32, Format
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.contract import dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.ops.core.cube import in_tile
from labkit.ops.core.dtypes import FLOAT8, FORMATS, DType, type_name
from labkit.ops.core.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ops.core.tiling import Index, by_tiles
from labkit.ops.core.vector import division_freedom, factor, packed, shift, to_codes, to_steps


@dataclass(frozen=True, eq=False)
class Quantize(Operator):
    """Quantize with given scales: round(x / scales + zero_points), saturated, in x's shape.

    With div_mode=False it multiplies by `scales`, every axis from -1 up means the last one,
    and torch.quint4x2 or torch.int32 gives int4 codes packed as int32 [..., K/8].
    Ties go to even, except that HiFloat8 (returned as uint8) rounds them away from zero.
    """

    self: Tensor
    scales: Tensor
    zero_points: Tensor | None
    dtype: DType
    axis: int = 1
    div_mode: bool = True

    name = "npu_quantize"
    # ops-nn: quant/quantize and quant/ascend_quant_v2. The former has a kernel for 950 only.
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.DOCUMENTED, "950": Evidence.KERNEL}
    roles = Roles(rows=("self",), scales=("scales",), offsets=("zero_points",))

    @property
    def format(self) -> Format:
        fmt = FORMATS[type_name(self.dtype)]
        return INT4 if fmt is INT32 and not self.div_mode else fmt

    @property
    def scale_axis(self) -> int:
        if self.scales.numel() == 1 or (not self.div_mode and self.axis >= -1):
            return self.self.dim() - 1
        return self.axis % self.self.dim()

    def check(self, chip: Chip) -> None:
        x = self.self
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
        x, zero = self.self, self.zero_points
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
        x = self.self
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

    def habits(self, chip: Chip) -> Habits:
        return Habits(
            rounding=self.format.rounding, scaling="divide" if self.div_mode else "reciprocal"
        )

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [division_freedom(chip)] if self.div_mode else []

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        shape, habits = self.self.shape, run.habits
        inner = math.prod(shape[self.scale_axis + 1 :])
        x = self.self.reshape(-1, inner if inner > 1 else max(shape[self.scale_axis], 1))

        def spread(parameter: Tensor) -> Tensor:
            flat = parameter.float().reshape(-1)
            return flat.repeat(len(x) // len(flat))[:, None] if inner > 1 else flat

        scales = spread(self.scales)
        zero = None if self.zero_points is None else spread(self.zero_points)

        def kernel(index: Index) -> Stages:
            wide, scale = habits.hold("sum", x[index].float()), in_tile(scales, index)
            if self.div_mode:
                ratio = to_steps(wide, scale, habits)
            elif habits.scaling == "divide":
                ratio = to_steps(wide, scale.reciprocal(), habits)
            elif habits.scaling == "inverted":
                ratio = wide / scale
            else:
                ratio = habits.hold("product", wide * factor(scale, habits))
            if zero is not None:
                ratio = shift(ratio, in_tile(zero, index), habits)
            return {"ratio": ratio, "y": to_codes(ratio, self.format, habits)}

        stages = {k: v.reshape(shape) for k, v in by_tiles(kernel, x.shape, run.keep).items()}
        return stages | {"y": packed(stages["y"], self.format)}


OPERATOR = Quantize
