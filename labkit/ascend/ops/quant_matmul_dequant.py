"""npu_quant_matmul_dequant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass, replace

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import (
    absent,
    dtype_in,
    multiple_of,
    nd_only,
    need,
    one_of,
    rank_in,
    shape_in,
)
from labkit.ascend.cube import in_tile, product, tile_shape
from labkit.ascend.fixpipe import dequantize
from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.rounding import narrow
from labkit.ascend.formats.scales import is_word, scale_value
from labkit.ascend.operator import Evidence, Operator, Roles, Run, Stages
from labkit.ascend.tiling import Index, by_rows, by_tiles
from labkit.ascend.vector import peak_step, to_codes, to_steps


@dataclass(frozen=True, eq=False)
class QuantMatmulDequant(Operator):
    """Quantize float16 x [M, K], multiply by an int8 weight [N, K], return float16 [M, N].

    310P only. Without x_scale each token gets its own scale. x is multiplied by smooth_scale
    and by the reciprocal of its scale, and rounded to even. The output saturates. An int64
    weight_scale holds float32 bits that already include x_scale.
    """

    x: Tensor
    quantized_weight: Tensor
    weight_scale: Tensor
    _: KW_ONLY
    bias: Tensor | None = None
    x_scale: Tensor | None = None
    x_offset: Tensor | None = None
    smooth_scale: Tensor | None = None
    quant_mode: str | None = "pertoken"

    name = "npu_quant_matmul_dequant"
    # Checks from ops-nn: matmul/quant_matmul_dequant. That has no kernel, so the arithmetic is
    # from its grouped twin in ops-transformer: gmm/quant_grouped_matmul_dequant.
    evidence = {"310P": Evidence.KERNEL}
    roles = Roles(
        rows=("x", "x_scale"),
        scales=("weight_scale", "x_scale", "smooth_scale"),
        weight="quantized_weight",
    )

    def check(self, chip: Chip) -> None:
        weight, per_tensor = self.quantized_weight, self.quant_mode == "pertensor"
        absent("here: the operator does not implement it", bias=self.bias, x_offset=self.x_offset)
        one_of("quant_mode", self.quant_mode or "pertoken", ["pertoken", "pertensor"])
        nd_only(self.tensors())
        rank_in("x", self.x, 2, 2)
        rank_in("quantized_weight", weight, 2, 2)
        dtype_in("x", self.x, torch.float16)
        dtype_in("quantized_weight", weight, torch.int8)
        (m, k), n = self.x.shape, len(weight)
        shape_in("quantized_weight, which is [N, K],", weight, [n, k])
        need(weight.is_contiguous(), "quantized_weight must be contiguous. Call .contiguous().")
        multiple_of("K", k, 16)
        multiple_of("N", n, 16)
        dtype_in("smooth_scale", self.smooth_scale, torch.float16)
        shape_in("smooth_scale", self.smooth_scale, [k])
        dtype_in("weight_scale", self.weight_scale, torch.float32, torch.int64)
        shape_in("weight_scale", self.weight_scale, [n])
        words = is_word(self.weight_scale)
        need(per_tensor or not words, "an int64 weight_scale needs quant_mode='pertensor'.")
        need(self.x_scale is not None or not per_tensor, "quant_mode='pertensor' needs x_scale.")
        dtype_in("x_scale", self.x_scale, torch.float16 if words else torch.float32)
        shape_in("x_scale", self.x_scale, [1 if per_tensor else m])

    def habits(self, chip: Chip) -> Habits:
        return Habits(saturates=True, scaling="reciprocal")

    def model(self, run: Run) -> Stages:
        # The habits of the scale and the sum belong to the matmul, those of rounding to x's codes.
        quantizer = replace(run.habits, scale_type="fp32", early=())
        epilogue = replace(run.habits, rounding="even")
        inner = by_rows(lambda r: self._quantize(r, quantizer), self.x.shape, ("codes", "x_scale"))
        scale, words = scale_value(self.weight_scale), is_word(self.weight_scale)

        def kernel(index: Index) -> Stages:
            rows, columns = index
            return dequantize(
                product(inner["codes"][rows], self.quantized_weight[columns].T, run.habits),
                torch.float16,
                epilogue,
                scale=in_tile(scale, index),
                token_scale=None if words else inner["x_scale"][rows],
            )

        shape, tile = (len(self.x), len(scale)), tile_shape(self.x.shape[1], integer=True)
        return inner | by_tiles(kernel, shape, run.keep, tile)

    def _quantize(self, rows: slice, habits: Habits) -> Stages:
        wide = self.x[rows].float()
        if self.smooth_scale is not None:
            wide = wide * self.smooth_scale.float()
        if self.x_scale is None:
            # The kernel finds the peak from a float16 product, but quantizes the float32 one.
            peak = narrow(wide.abs().amax(-1, keepdim=True), torch.float16, saturate=True)
            scale = step = peak_step(peak.float(), INT8.max, habits)
        else:
            scale = step = self.x_scale.float().expand(len(self.x))[rows, None]
            if self.quant_mode == "pertensor" and not is_word(self.weight_scale):
                step = scale.where(scale != 0, 1.0)
        return {"codes": to_codes(to_steps(wide, step, habits), INT8, habits), "x_scale": scale}


OPERATOR = QuantMatmulDequant
