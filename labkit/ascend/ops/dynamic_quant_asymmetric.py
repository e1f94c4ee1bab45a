"""npu_dynamic_quant_asymmetric: its contract and its model."""

from dataclasses import dataclass

from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.operator import Evidence, Roles, Run, Stages
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.vector import peak_step, shift, to_codes, to_steps


@dataclass(frozen=True, eq=False)
class DynamicQuantAsymmetric(DynamicQuant):
    """Spread each row's range over all the codes; return (codes, scale [...], offset [...]).

    Rebuild a row as (codes - offset) * scale. The offset is not rounded, and zero is not forced
    into the range. A row of zeros gives codes 127 on A2, and codes 0 with a NaN offset on 950.
    """

    name = "npu_dynamic_quant_asymmetric"
    outputs = ("y", "scale", "offset")
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(
        rows=("input",),
        scales=("scale", "smooth_scales"),
        groups="group_index",
        offsets=("offset",),
    )

    def habits(self, chip: Chip) -> Habits:
        if chip.family == "950":
            return Habits(rounding=self.format.rounding, step_rule="reciprocal")
        return Habits(scaling="reciprocal")

    def quantize_rows(self, values: Tensor, run: Run, shared: Tensor | None) -> Stages:
        wide = values.float()
        if shared is None:
            low, high = wide.amin(-1, keepdim=True), wide.amax(-1, keepdim=True)
        else:
            low, high = shared
        # An integer format has one more code below zero than above.
        steps = 2 * self.top + 1 if self.format.is_integer else 2 * self.top
        scale = peak_step(high - low, steps, run.habits)
        if run.chip.family == "A2":
            scale = scale.clamp(min=1e-12)
        offset = self.top - high / scale
        ratio = shift(to_steps(wide, scale, run.habits), offset, run.habits)
        return {
            "ratio": ratio,
            "y": to_codes(ratio, self.format, run.habits),
            "scale": scale.expand(len(wide), 1),
            "offset": offset.expand(len(wide), 1),
        }


OPERATOR = DynamicQuantAsymmetric
