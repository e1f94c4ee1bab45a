"""npu_grouped_matmul: run each expert's kernel, and put the results in place."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.formats.records import Format
from labkit.formats.scales import is_word
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.cube import SUM_ORDER
from labkit.ops.core.epilogue import FIXPIPE_HABITS, TILING_ORDER, fixpipe_freedom
from labkit.ops.core.operator import Evidence, Freedom, Roles, Run, Stages, Vendor
from labkit.ops.grouped_matmul import contract, forms, kernels
from labkit.ops.grouped_matmul.arguments import ALONG_K, Arguments
from labkit.ops.grouped_matmul.experts import check_groups, experts


@dataclass(frozen=True, eq=False)
class GroupedMatmul(Arguments):
    """Multiply each group of rows of x by its expert's weight [K, N].

    310P takes float16. A2 adds the other floats, W8A8, W4A8 and weight-only int8 or int4; int32
    weights hold eight int4 codes each. 950 takes floats, W8A8, weight-only, FP8 and MX.
    W4A8 needs counts (group_list_type=1), words as scale [E, G, N], and as bias 8 * the column
    sums of the real weight.

    Returns a list: one tensor with split_item 2 or 3, otherwise one for each expert. The chip
    leaves rows past the last group unwritten. The model gives zeros there.
    """

    name = "npu_grouped_matmul"
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.KERNEL, "950": Evidence.DOCUMENTED}
    roles = Roles(
        rows=("x", "per_token_scale"),
        scales=("scale", "per_token_scale", "antiquant_scale"),
        offsets=("antiquant_offset",),
        bias="bias",
        weight="weight",
        groups="group_list",
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        count = 1 if self.joined else len(self.weight)
        return ("y", *(f"y.{index}" for index in range(1, count)))

    def check(self, chip: Chip) -> None:
        contract.check(self, chip)
        forms.check(self, chip)

    def check_values(self) -> None:
        check_groups(self)

    def _scales_in_fixpipe(self, chip: Chip) -> bool:
        words = bool(self.scale and is_word(self.scale[0])) and self.out != torch.int32
        return words and kernels.choose(self, chip) is not kernels.widened_w4a8

    def habits(self, chip: Chip) -> Habits:
        return FIXPIPE_HABITS if self._scales_in_fixpipe(chip) else Habits(saturates=chip.saturates)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        if self.form not in ("w8a8", "w4a8"):
            return [SUM_ORDER]
        if self._scales_in_fixpipe(chip):
            return [fixpipe_freedom(self.out)]
        # A2's kernel has one order: (sum * scale) * token scale.
        return [TILING_ORDER] if self.per_token_scale and chip.family == "950" else []

    def code_formats(self) -> dict[str, Format]:
        operands = {"x": self.left(self.x[0]), "weight": self.right(self.weight[0])}
        return {name: matrix.format for name, matrix in operands.items() if matrix.format}

    def launch(self, vendor: Vendor) -> Any:
        results = super().launch(vendor)
        return results[0] if len(results) == 1 else tuple(results)

    def deliver(self, stages: Stages) -> list[Tensor]:
        return [stages[name] for name in self.outputs]

    def model(self, run: Run) -> Stages:
        kernel = kernels.choose(self, run.chip)
        return self._together(kernel, run) if self.joined else self._apart(kernel, run)

    def _together(self, kernel: kernels.Kernel, run: Run) -> Stages:
        shape = [sum(len(x) for x in self.x), self.sizes[1]]
        if self.group_type == ALONG_K:
            assert self.group_list is not None
            shape.insert(0, len(self.group_list))
        stages = {"y": torch.zeros(shape, dtype=self.out)}
        for expert in experts(self):
            for name, part in kernel(expert, run).items():
                if name not in stages:
                    stages[name] = part.new_zeros(shape)
                stages[name][expert.place] = part
        return stages

    def _apart(self, kernel: kernels.Kernel, run: Run) -> Stages:
        only_y = replace(run, keep={"y"})
        found = {expert.number: kernel(expert, only_y)["y"] for expert in experts(self)}
        stages = {}
        for number, (name, weight) in enumerate(zip(self.outputs, self.weight, strict=True)):
            n = self.right(weight).shape[1]
            y = found.get(number, torch.zeros(0, n, dtype=self.out))
            stages[name] = y if self.shared else y.reshape(*self.x[number].shape[:-1], n)
        return stages
