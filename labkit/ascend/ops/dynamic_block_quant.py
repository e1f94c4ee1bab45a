"""npu_dynamic_block_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import dtype_in, nd_only, need, one_of, rank_in
from labkit.ascend.dtypes import FLOAT8, FORMATS, TORCH_INT8, DType, type_name
from labkit.ascend.formats.packing import ceil_div, round_up
from labkit.ascend.formats.records import HIF8, Format
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import Index, block_tile, by_tiles
from labkit.ascend.vector import division_freedom, quantize_by_peak, top_value


@dataclass(frozen=True, eq=False)
class DynamicBlockQuant(Operator):
    """Quantize blocks of x [(B,) M, N]; return (codes, float32 scale with one entry per block).

    Edge blocks are smaller. min_scale is a floor on the multiplier, so it caps the returned
    scale at 1 / min_scale and clips large values. A2 has int8 in blocks of 1 x 128 only.
    """

    x: Tensor
    _: KW_ONLY
    min_scale: float = 0.0
    round_mode: str = "rint"
    dst_type: DType = TORCH_INT8
    row_block_size: int = 1
    col_block_size: int = 128
    dst_type_max: float = 0.0

    name = "npu_dynamic_block_quant"
    outputs = ("y", "scale")
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}  # ops-nn: quant/dynamic_block_quant
    roles = Roles(rows=("x",), scales=("scale",))

    @property
    def format(self) -> Format:
        return FORMATS[type_name(self.dst_type)]

    def check(self, chip: Chip) -> None:
        newest = chip.family == "950"
        nd_only(self.tensors())
        rank_in("x", self.x, 2, 3)
        dtype_in("x", self.x, *chip.floats, *([torch.float32] if newest else []))
        one_of("dst_type", type_name(self.dst_type), ["int8", *(FLOAT8 if newest else [])])
        one_of("round_mode", self.round_mode, ["round" if self.format is HIF8 else "rint"])
        one_of("row_block_size", self.row_block_size, [1, 64, 128, 256, 512] if newest else [1])
        one_of("col_block_size", self.col_block_size, [64, 128, 192, 256] if newest else [128])
        one_of("dst_type_max", self.dst_type_max, [0, 15, 56, 224, 32768] if newest else [0])
        need(self.min_scale >= 0, f"min_scale is {self.min_scale}, but must be 0 or more.")

    def habits(self, chip: Chip) -> Habits:
        if chip.family == "950":
            return Habits(rounding=self.format.rounding, caps_infinite_scale=False)
        return Habits(scaling="peak-reciprocal", step_rule="reciprocal")

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [division_freedom(chip)] if chip.family == "950" else []

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        tall, wide = self.row_block_size, self.col_block_size
        *batch, height, width = self.x.shape
        scales = torch.empty(
            *batch, ceil_div(height, tall), ceil_div(width, wide), dtype=torch.float32
        )

        def kernel(index: Index) -> Stages:
            values = self.x[index]
            m, n = values.shape
            if m % tall or n % wide:
                values = pad(values, (0, round_up(n, wide) - n, 0, round_up(m, tall) - m))
            # [down, across, tall, wide], and then a row for each block
            blocks = values.unflatten(1, (-1, wide)).unflatten(0, (-1, tall)).transpose(1, 2)
            codes, scale, ratio = quantize_by_peak(
                blocks.flatten(2),
                self.format,
                run.habits,
                top=top_value(self.format, self.dst_type_max),
                min_multiplier=self.min_scale,
                keep_ratio="ratio" in run.keep,
            )
            top, left = index[-2].start // tall, index[-1].start // wide
            place = slice(top, top + scale.shape[0]), slice(left, left + scale.shape[1])
            scales[index[:-2] + place] = scale[..., 0]
            return {
                name: stage.reshape(blocks.shape).transpose(1, 2).reshape(values.shape)[:m, :n]
                for name, stage in {"ratio": ratio, "y": codes}.items()
                if name in run.keep
            }

        tile = block_tile(width, tall, wide)
        return by_tiles(kernel, self.x.shape, run.keep, tile) | {"scale": scales}


OPERATOR = DynamicBlockQuant
