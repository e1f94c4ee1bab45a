"""npu_grouped_matmul_swiglu_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, need, rank_in, shape_in
from labkit.ascend.formats.records import Format
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.extras.fused.ops.grouped_matmul_swiglu_quant_v2 import (
    THROUGH_HALF,
    GroupedMatmulSwigluQuantV2,
    require_nz,
)


@dataclass(frozen=True, eq=False)
class GroupedMatmulSwigluQuant(Operator):
    """Multiply each group of int8 rows by its expert's NZ weight, apply SwiGLU and quantize.

    Returns (int8 codes [M, N/2], scale [M], an unused scalar). group_list holds running totals.
    An int32 weight holds int4, and bias is then its assist matrix. Otherwise bias is ignored,
    as offset always is. Unlike v2, it rounds to float16 before it rounds to int8.
    """

    x: Tensor
    weight: Tensor
    group_list: Tensor
    weight_scale: Tensor
    x_scale: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    offset: Tensor | None = None

    name = "npu_grouped_matmul_swiglu_quant"
    outputs = ("y", "scale", "output_offset")
    evidence = {"A2": Evidence.KERNEL}  # ops-transformer: gmm/grouped_matmul_swiglu_quant
    roles = Roles(
        rows=("x", "x_scale"),
        scales=("weight_scale", "x_scale", "scale"),
        bias="bias",
        weight="weight",
        groups="group_list",
    )

    @property
    def as_v2(self) -> GroupedMatmulSwigluQuantV2:
        """The call that computes the same, given this one's habits."""
        four_bits = self.weight.dtype == torch.int32
        return GroupedMatmulSwigluQuantV2(
            self.x,
            [self.weight],
            [self.weight_scale],
            self.x_scale,
            self.group_list,
            weight_assist_matrix=[self.bias] if four_bits and self.bias is not None else None,
            dequant_mode=int(four_bits and self.weight_scale.dim() == 3),
        )

    def check(self, chip: Chip) -> None:
        dtype_in("x", self.x, torch.int8)
        rank_in("weight_scale", self.weight_scale, 2, 3)
        if self.weight.dtype == torch.int32:
            need(self.bias is not None, "an int4 weight needs its assist matrix [E, N] as bias.")
            dtype_in("bias", self.bias, torch.float32)
            shape_in("bias", self.bias, [len(self.weight_scale), self.weight_scale.shape[-1]])
        require_nz(self.as_v2)
        self.as_v2.check(chip)

    def check_values(self) -> None:
        self.as_v2.check_values()

    def habits(self, chip: Chip) -> Habits:
        return THROUGH_HALF  # grouped_matmul_swiglu_quant.h

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return self.as_v2.freedoms(chip)

    def code_formats(self) -> dict[str, Format]:
        return self.as_v2.code_formats()

    def model(self, run: Run) -> Stages:
        return self.as_v2.model(run) | {"output_offset": torch.zeros(())}


OPERATOR = GroupedMatmulSwigluQuant
