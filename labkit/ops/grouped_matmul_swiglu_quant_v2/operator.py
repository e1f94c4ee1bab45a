"""The arithmetic of npu_grouped_matmul_swiglu_quant_v2, from ops-transformer's gmm kernels."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch

from labkit.formats.records import INT4, INT8, Format
from labkit.formats.rounding import narrow
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.cube import Matrix
from labkit.ops.core.dtypes import FORMATS
from labkit.ops.core.operator import Evidence, Freedom, Roles, Run, Stages
from labkit.ops.core.swiglu import (
    EXP_ERROR,
    Activation,
    Gating,
    by_groups,
    quantize_tokens,
    swiglu,
)
from labkit.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ops.grouped_matmul_swiglu_quant_v2 import contract
from labkit.ops.grouped_matmul_swiglu_quant_v2.arguments import Arguments
from labkit.ops.grouped_matmul_swiglu_quant_v2.projection import project

# Multiply by 1 / scale, and round to float16 on the way to int8 (CastFp32ToInt8Template).
THROUGH_HALF = Habits(scaling="reciprocal", early=("shifted",))

_EDGES = ({"ulp_error": -1, "sum_error": -1}, {"ulp_error": 1, "sum_error": 1})
_INEXACT_MATMUL = Freedom(f"the matmul's last bits are open, and {EXP_ERROR.reason}", _EDGES)
_FP4_PAIRS = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # torch 2.7 lacks it


@dataclass(frozen=True, eq=False)
class GroupedMatmulSwigluQuantV2(Arguments):
    """Multiply each group of rows by its expert's weight, apply SwiGLU and quantize.

    Returns (codes [M, N/2], scale). A2 takes int8, and int4 packed in int32. 950 takes int8,
    FP8 and HiFloat8 with a scale for each row, or MXFP8 and MXFP4 with both modes set to 2.
    A 5-D weight [E, N/32, K/16, 16, 32] is read as NZ tiles. The chip leaves rows past the last
    group unwritten. The model gives zeros there.
    """

    name = "npu_grouped_matmul_swiglu_quant_v2"
    outputs = ("y", "scale")
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(
        rows=("x", "x_scale"),
        scales=("weight_scale", "x_scale", "scale"),
        weight="weight",
        groups="group_list",
    )

    @property
    def format(self) -> Format:
        return FORMATS[self.out_kind]

    def check(self, chip: Chip) -> None:
        contract.check(self, chip)

    def check_values(self) -> None:
        self.groups()

    def habits(self, chip: Chip) -> Habits:
        if self.left.format is INT4:  # a4w4_post.h
            return replace(THROUGH_HALF, scaling="multiplier")
        if self.weight_format is INT4:  # a8w4_msd_post.h
            return THROUGH_HALF
        # spilit_fusion.h on A2, and block_epilogue_pertoken_quant.h on 950
        return Habits(rounding=self.format.rounding, step_rule="reciprocal")

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [EXP_ERROR if self.weight_format is INT8 else _INEXACT_MATMUL]

    def code_formats(self) -> dict[str, Format]:
        operands = {"x": INT4} if self.left.format is INT4 else {}
        return operands | {"y": self.format}

    def model(self, run: Run) -> Stages:
        height, width, four_bits = len(self.x), self.columns // 2, self.format.bits == 4
        codes = torch.zeros(height, width // 2 if four_bits else width, dtype=self.format.storage)
        scale = torch.zeros(height)
        if self.is_mx:
            scale = torch.zeros(height, math.ceil(width / 64), 2, dtype=torch.uint8)
        weight_of = lru_cache(maxsize=1)(self.right)  # untiling copies it

        def kernel(expert: int, rows: slice) -> Stages:
            return self._rows(expert, weight_of(expert), rows, run)

        blank = {"y": codes, "scale": scale}
        stages = by_groups(kernel, self.groups(), self.columns, blank, run.keep)
        if self.is_mx:
            stages["scale"] = scale.view(torch.float8_e8m0fnu)
        if four_bits:
            stages["y"] = codes.view(_FP4_PAIRS)
        return stages

    def _rows(self, expert: int, weight: Matrix, rows: slice, run: Run) -> Stages:
        habits, matmul = run.habits, partial(project, self, expert, weight, rows)
        wide = matmul(replace(habits, ulp_error=0, sum_error=0))
        doubt = None
        if habits.sum_error:
            low, high = (matmul(replace(habits, ulp_error=e, sum_error=e)) for e in (-1, 1))
            doubt = torch.maximum((low - wide).abs(), (high - wide).abs())
        activation = swiglu(wide, Gating(), habits, doubt)
        if self.is_mx:
            return {"scaled": wide} | self._quantize_blocks(activation, run)
        if self.smooth_scale is not None:
            activation = activation.map(self.smooth_scale[expert].mul)
        if self.held_kind != "float32":  # block_epilogue_dequant_swiglu.h
            held = getattr(torch, self.held_kind)
            activation = activation.map(lambda values: narrow(values, held).float())
        return {"scaled": wide} | quantize_tokens(activation, self.format, habits)

    def _quantize_blocks(self, activation: Activation, run: Run) -> Stages:
        """Through bfloat16, with the floor rule (cgmct_block_epilogue_swiglu_mx_quant.h)."""
        values = activation.values
        quantizer = DynamicMxQuant(values.bfloat16(), dst_type=self.quant_dtype or torch.int8)
        stages = quantizer.compute(run.chip, rounding=run.habits.rounding)
        return {"activated": values, "y": stages["y"], "scale": stages["mxscale"]}
