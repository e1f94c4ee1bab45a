"""_npu_quantize_per_tensor: its contract and its model."""

import os
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, multiple_of, nd_only, rank_in, shape_in
from labkit.ascend.cube import in_tile
from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.scales import ScaleType
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages, Vendor
from labkit.ascend.tiling import Index, by_tiles
from labkit.ascend.vector import division_freedom, shift, to_codes, to_steps


@dataclass(frozen=True, eq=False)
class QuantizePerTensor(Operator):
    """Write round(x / scale + zero_point) into int8 `y`, and return None.

    This is ATB's per-channel quantizer: `scale` has one element or x's trailing shape. Before
    950 the quotient and the sum are each rounded to float16. On 950 the scale is inverted in
    x's dtype. ASDOPS_QUANT_MIN_NEG_127=1 in the environment raises the lowest code to -127.
    """

    x: Tensor
    scale: Tensor
    zero_point: Tensor
    y: Tensor

    name = "_npu_quantize_per_tensor"
    # ascend-transformer-boost: kernels/elewise/simple_broadcast, aclnn_ascend_quant_runner.cpp
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(rows=("x", "y"), scales=("scale",), offsets=("zero_point",))
    written = ("y",)

    def check(self, chip: Chip) -> None:
        x, count = self.x, self.scale.numel()
        nd_only(self.tensors())
        rank_in("x", x, 1, 8, no_rows=True)
        dtype_in("x", x, *chip.floats)
        dtype_in("scale", self.scale, x.dtype, when="like x")
        rank_in("scale", self.scale, 0, 8)
        if count != 1:
            shape_in("scale", self.scale, [1], *(x.shape[axis:] for axis in range(x.dim())))
        if self.zero_point.numel():
            dtype_in("zero_point", self.zero_point, torch.int8)
            shape_in("zero_point", self.zero_point, self.scale.shape)
        dtype_in("y", self.y, torch.int8)
        shape_in("y", self.y, x.shape)
        if chip.family == "310P":
            what, size = ("x", x.numel()) if count == 1 else ("scale", count)
            multiple_of(f"the element count of {what}", size, 32)

    def habits(self, chip: Chip) -> Habits:
        own: ScaleType = "fp16" if self.x.dtype == torch.float16 else "bf16"
        if chip.family == "950":
            return Habits(scaling="reciprocal", scale_type=own)
        single = self.scale.numel() == 1
        return Habits(
            narrow_range=os.environ.get("ASDOPS_QUANT_MIN_NEG_127") == "1",
            saturates=chip.saturates,
            scaling="reciprocal" if single else "divide",
            scale_type="fp16" if own == "fp16" else "fp32",
            early=("product", "shifted"),
        )

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [division_freedom(chip)] if self.habits(chip).scaling == "divide" else []

    def model(self, run: Run) -> Stages:
        scale, zero = self.scale.float().reshape(-1), self.zero_point.float().reshape(-1)
        x = self.x.reshape(-1, len(scale) if len(scale) > 1 else self.x.shape[-1])

        def kernel(index: Index) -> Stages:
            ratio = to_steps(x[index].float(), in_tile(scale, index), run.habits)
            if len(zero):
                ratio = shift(ratio, in_tile(zero, index), run.habits)
            return {"ratio": ratio, "y": to_codes(ratio, INT8, run.habits)}

        return {k: v.reshape(self.x.shape) for k, v in by_tiles(kernel, x.shape, run.keep).items()}

    def launch(self, vendor: Vendor) -> Tensor:
        super().launch(vendor)
        return self.y

    def deliver(self, stages: Stages) -> None:
        if stages["y"] is not self.y:
            self.y.copy_(stages["y"])


OPERATOR = QuantizePerTensor
