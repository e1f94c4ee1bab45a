"""The arithmetic of npu_grouped_matmul, from op-plugin's test_npu_grouped_matmul.py."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.formats.scales import scale_value
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.contract import need
from labkit.ops.core.cube import SUM_ORDER, product, tile_shape
from labkit.ops.core.epilogue import (
    FIXPIPE_HABITS,
    TILING_ORDER,
    dequantize,
    fixpipe,
    fixpipe_freedom,
    fixpipe_offset,
)
from labkit.ops.core.operator import Evidence, Freedom, Roles, Run, Stages, Vendor
from labkit.ops.core.tiling import Index, by_tiles
from labkit.ops.grouped_matmul import contract
from labkit.ops.grouped_matmul.arguments import Arguments


@dataclass(frozen=True, eq=False)
class GroupedMatmul(Arguments):
    """Multiply each group of rows of x by its expert's weight [K, N], in floats or in int8.

    Returns a list: one tensor with split_item 2 or 3, otherwise one for each expert. The chip
    leaves rows past the last group unwritten. The model gives zeros there.
    """

    name = "npu_grouped_matmul"
    evidence = {"A2": Evidence.VENDOR_TEST}
    roles = Roles(
        rows=("x", "per_token_scale"),
        scales=("scale", "per_token_scale"),
        bias="bias",
        weight="weight",
        groups="group_list",
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        count = 1 if self.joined else len(self.each(self.weight))
        return ("y", *(f"y.{index}" for index in range(1, count)))

    def check(self, chip: Chip) -> None:
        contract.check(self)

    def habits(self, chip: Chip) -> Habits:
        return FIXPIPE_HABITS if self.out == torch.int8 else Habits(saturates=chip.saturates)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        if self.x[0].is_floating_point():
            return [SUM_ORDER]
        if self.out == torch.int8:
            return [fixpipe_freedom(self.out)]
        return [TILING_ORDER] if self.per_token_scale else []

    def launch(self, vendor: Vendor) -> Any:
        results = super().launch(vendor)
        return results[0] if len(results) == 1 else tuple(results)

    def deliver(self, stages: Stages) -> list[Tensor]:
        return [stages[name] for name in self.outputs]

    def model(self, run: Run) -> Stages:
        weights, biases, scales = map(self.each, (self.weight, self.bias, self.scale))
        stages = self._blank_outputs(weights)
        height = sum(len(x) for x in self.x)
        for expert, x, rows in self.groups():
            need(0 <= expert < len(weights), f"group_list names expert {expert}, with no weight.")
            kernel = partial(
                self._tile,
                x=x,
                weight=weights[expert],
                bias=biases[expert] if biases else None,
                scale=scales[expert] if scales else None,
                token=self.per_token_scale[0][rows] if self.per_token_scale else None,
                habits=run.habits,
            )
            shape = len(x), weights[expert].shape[1]
            tile = tile_shape(x.shape[1], integer=x.dtype == torch.int8)
            parts = by_tiles(kernel, shape, run.keep if self.joined else {"y"}, tile)
            if self.joined:
                for name, part in parts.items():
                    if name not in stages:
                        stages[name] = part.new_zeros(height, shape[1])
                    stages[name][rows] = part
            else:
                whole = len(self.x) > 1 or self.group_list is None
                leading = self.x[expert].shape[:-1] if whole else (len(x),)
                stages[self.outputs[expert]] = parts["y"].reshape(*leading, -1)
        return stages

    def _blank_outputs(self, weights: list[Tensor]) -> Stages:
        if self.joined:
            height = sum(len(x) for x in self.x)
            return {"y": torch.zeros(height, weights[0].shape[1], dtype=self.out)}
        pairs = zip(self.outputs, weights, strict=True)
        return {name: torch.zeros(0, weight.shape[1], dtype=self.out) for name, weight in pairs}

    def _tile(
        self,
        index: Index,
        *,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: Tensor | None,
        token: Tensor | None,
        habits: Habits,
    ) -> Stages:
        rows, columns = index
        left, right = x[rows], weight[:, columns]
        if x.is_floating_point():
            left, right = left.float(), right.float()
        total = product(left, right, habits)
        bias = None if bias is None else bias[columns]
        if scale is None or self.out == torch.int32:
            return fixpipe(total, self.out, habits, bias=bias)
        factor = scale_value(scale[columns])
        if self.out == torch.int8:
            offset = fixpipe_offset(scale[columns], None)
            return fixpipe(total, self.out, habits, bias=bias, scale=factor, offset=offset)
        token = None if token is None else token[rows, None]
        return dequantize(total, self.out, habits, scale=factor, token_scale=token, bias=bias)
