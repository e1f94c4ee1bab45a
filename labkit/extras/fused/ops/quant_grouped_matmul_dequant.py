"""npu_quant_grouped_matmul_dequant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, is_nz, need, rank_in, shape_in
from labkit.ascend.operator import Evidence, Operator, Run, Stages
from labkit.ascend.ops.quant_matmul_dequant import QuantMatmulDequant
from labkit.errors import NotModelledError
from labkit.extras.fused.groups import TOTALS, group_rows


@dataclass(frozen=True, eq=False)
class QuantGroupedMatmulDequant(Operator):
    """Run npu_quant_matmul_dequant on each group of x [M, K], with its expert's int8 weight.

    310P only. The weights are [E, N, K], ND or NZ, and their scales [E, N]. group_list holds
    running totals. Returns float16 [M, N], with zeros in the rows past the last group.
    """

    x: Tensor
    quantized_weight: Tensor
    weight_scale: Tensor
    group_list: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    x_scale: Tensor | None = None
    x_offset: Tensor | None = None
    smooth_scale: Tensor | None = None
    quant_mode: str | None = "pertoken"

    name = "npu_quant_grouped_matmul_dequant"
    evidence = {"310P": Evidence.KERNEL}  # ops-transformer: gmm/quant_grouped_matmul_dequant
    roles = replace(QuantMatmulDequant.roles, groups="group_list")

    def of_expert(self, expert: int, rows: slice | None = None) -> QuantMatmulDequant:
        """Return the call that takes these rows, or all, through one expert."""
        x, x_scale = self.x, self.x_scale
        if rows is not None:
            x = x[rows]
            if x_scale is not None and self.quant_mode != "pertensor":
                x_scale = x_scale[rows]
        return QuantMatmulDequant(
            x,
            self.quantized_weight[expert],
            self.weight_scale[expert],
            bias=self.bias,
            x_scale=x_scale,
            x_offset=self.x_offset,
            smooth_scale=self.smooth_scale,
            quant_mode=self.quant_mode,
        )

    def check(self, chip: Chip) -> None:
        weight = self.quantized_weight
        if weight.dim() == 5:
            raise NotModelledError("A quantized_weight of five axes, laid out in tiles,")
        rank_in("quantized_weight, which is [E, N, K],", weight, 3, 3)
        need(weight.is_contiguous(), "quantized_weight must be contiguous. Call .contiguous().")
        shape_in("weight_scale", self.weight_scale, weight.shape[:2])
        dtype_in("group_list", self.group_list, torch.int64)
        shape_in("group_list", self.group_list, [len(weight)])
        first = self.of_expert(0)
        if is_nz(weight):  # which only the grouped operator takes; a copy has no tag
            first = replace(first, quantized_weight=weight[0].clone())
        first.check(chip)

    def check_values(self) -> None:
        group_rows(self.group_list, TOTALS, len(self.x))

    def habits(self, chip: Chip) -> Habits:
        return self.of_expert(0).habits(chip)

    def model(self, run: Run) -> Stages:
        stages = {"y": self.x.new_zeros(len(self.x), self.weight_scale.shape[1])}
        for expert, rows in group_rows(self.group_list, TOTALS, len(self.x)):
            for name, part in self.of_expert(expert, rows).model(run).items():
                if name not in stages:
                    stages[name] = part.new_zeros(len(self.x), *part.shape[1:])
                stages[name][rows] = part
        return stages


OPERATOR = QuantGroupedMatmulDequant
