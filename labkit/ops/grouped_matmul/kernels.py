"""The arithmetic of one expert, and which kernel a call gets.

For A2 and 310P, from ops-transformer's gmm/grouped_matmul: op_kernel, and for the choice
op_host/op_tiling/grouped_matmul_tiling.cpp. For 950, from the formulas of aclnnGroupedMatmulV5.md.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from labkit.formats.records import INT8
from labkit.formats.rounding import encode
from labkit.formats.scales import is_word, scale_value
from labkit.ops.core.chips import Chip
from labkit.ops.core.cube import in_tile, product, tile_shape
from labkit.ops.core.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ops.core.epilogue import dequantize, fixpipe, fixpipe_offset
from labkit.ops.core.integer import integer_product
from labkit.ops.core.operator import Run, Stages
from labkit.ops.core.tiling import Index, by_tiles
from labkit.ops.core.vector import to_float
from labkit.ops.grouped_matmul.arguments import Arguments
from labkit.ops.grouped_matmul.experts import Expert
from labkit.ops.quant_matmul.operator import QuantMatmul
from labkit.ops.weight_quant_batchmatmul import WeightQuantBatchMatmul

Kernel = Callable[[Expert, Run], Stages]

_BFLOAT16_BITS = ~0xFFFF  # of a float32


def choose(call: Arguments, chip: Chip) -> Kernel:
    form = call.form
    if form == "w4a8":
        return widened_w4a8 if _widens(call) else nibbles_w4a8
    if form == "weight-only":
        return split_w8a16 if chip.family == "A2" and _splits_x(call) else weight_only
    return mx if form == "mx" else plain


def _widens(call: Arguments) -> bool:
    """With one scale for each channel, many rows for each expert pay for unpacking the weight."""
    assert call.scale
    expected = call.tuning_config[0] if call.tuning_config else 0
    rows = expected or len(call.x[0]) // len(call.each(call.weight))
    return call.scale[0].shape[-2] == 1 and rows > 0 and call.sizes[1] // rows <= 4


def _splits_x(call: Arguments) -> bool:
    k, n = call.sizes
    fits = k % 128 == 0 and n % 128 == 0 and k <= 12288 and n >= 1024
    few_rows = call.stacked and len(call.x[0]) <= 64 * len(call.weight[0])
    return fits and few_rows and call.right(call.weight[0]).format is INT8


def plain(expert: Expert, run: Run) -> Stages:
    """A float scale goes to the vector unit (grouped_matmul_quant_mixcore.h), a word does not."""
    out, habits, stored = expert.out, run.habits, expert.scale

    def tile(index: Index) -> Stages:
        total = product(expert.x.rows(index), expert.weight.columns(index), habits)
        bias = None if expert.bias is None else in_tile(expert.bias, index)
        if stored is None or out == torch.int32:
            return fixpipe(total, out, habits, bias=bias)
        part = in_tile(stored, index)
        scale = scale_value(part)
        if is_word(stored):
            offset = fixpipe_offset(part, None)
            return fixpipe(total, out, habits, bias=bias, scale=scale, offset=offset)
        token = None if expert.token is None else expert.token[index[0]].reshape(-1, 1)
        return dequantize(total, out, habits, scale=scale, token_scale=token, bias=bias)

    size = tile_shape(expert.x.shape[1], integer=expert.x.format is INT8)
    return by_tiles(tile, expert.shape, run.keep, size)


def nibbles_w4a8(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a8w4_msd.h has the dense kernel's steps. Its bias is that offset."""
    assert expert.scale is not None
    dense = QuantMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        offset=expert.bias,
        pertoken_scale=expert.token,
        output_dtype=expert.out,
    )
    return dense.model(run)


def widened_w4a8(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a8w4_pre.h makes it a W8A8 call, which needs no bias."""
    assert expert.scale is not None
    scale = scale_value(expert.scale[0])
    if expert.out == torch.bfloat16:
        scale = _floor_to_bfloat16(scale)
    return plain(replace(expert, scale=scale, bias=None), run)


def _floor_to_bfloat16(value: Tensor) -> Tensor:
    bits = value.view(torch.int32)
    outward = torch.where(value < 0, bits + ~_BFLOAT16_BITS, bits)
    return (outward & _BFLOAT16_BITS).view(torch.float32)


def weight_only(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant.h rounds the weight to x's dtype, as the dense kernel does."""
    assert expert.scale is not None
    group = expert.x.shape[1] // len(expert.scale) if expert.scale.dim() > 1 else 0
    dense = WeightQuantBatchMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        expert.offset,
        bias=expert.bias,
        antiquant_group_size=group,
    )
    return dense.model(run)


def split_w8a16(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a16w8_msd.h sends each row of x through as two int8 terms."""

    def tile(index: Index) -> Stages:
        assert expert.scale is not None and expert.offset is not None
        x, codes = expert.x.rows(index), expert.weight.columns(index)
        peak = x.abs().amax(1, keepdim=True)
        # torch would turn 127 / peak into a product with the reciprocal.
        stretched = x * (torch.full_like(peak, 127) / peak)
        first = encode(stretched, INT8, "away")
        second = encode((stretched - first.float()) * 254, INT8, "away")
        coarse, fine = (integer_product(term, codes).float() for term in (first, second))
        total = (coarse + fine * (1 / 254)) * (peak / 127)
        row_sums = product(x, x.new_ones(len(codes), 1), run.habits)
        shifted = total + row_sums * in_tile(expert.offset, index).float()
        scaled = shifted * in_tile(expert.scale, index).float()
        if expert.bias is not None:
            scaled += in_tile(expert.bias, index).float()
        y = to_float(scaled, expert.out, run.habits)
        return {"accumulator": total, "scaled": scaled, "y": y}

    return by_tiles(tile, expert.shape, run.keep, tile_shape(expert.x.shape[1], integer=False))


def mx(expert: Expert, run: Run) -> Stages:
    assert expert.scale is not None
    assert expert.x.format is not None and expert.weight.format is not None
    dense = QuantMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        pertoken_scale=expert.token,
        bias=expert.bias,
        output_dtype=expert.out,
        x1_dtype=REQUESTS[expert.x.format],
        x2_dtype=REQUESTS[expert.weight.format],
        scale_dtype=FLOAT8_E8M0,
    )
    return dense.model(run)
