"""One expert's matmul, up to the float32 values that SwiGLU reads."""

from dataclasses import replace

import torch
from torch import Tensor

from labkit.formats.records import INT4
from labkit.formats.scales import e8m0_value, word_scale
from labkit.ops.core.chips import Habits
from labkit.ops.core.cube import Matrix, product, tile_shape
from labkit.ops.core.epilogue import FIXPIPE_HABITS, dequantize, fixpipe
from labkit.ops.core.operator import Stages
from labkit.ops.core.tiling import Index, by_tiles
from labkit.ops.grouped_matmul_swiglu_quant_v2.arguments import Arguments

_MX_BLOCK = 32


def project(call: Arguments, expert: int, weight: Matrix, rows: slice, habits: Habits) -> Tensor:
    x, scale = call.left.rows((rows, slice(None))), call.scale_of(expert)
    depth, tokens = x.shape[1], call.x_scale[rows]
    if call.is_mx:
        x = x * _mx_factors(tokens, depth)

    def tile(index: Index) -> Stages:
        part, columns = index
        left, right = x[part], weight.columns(index)
        if call.is_mx:
            factors = _mx_factors(scale[:, columns].transpose(0, 1), depth)
            return {"scaled": product(left, right * factors.T, habits)}
        token = tokens[part, None]
        if weight.format is not INT4:
            total, channel = product(left, right, habits), scale[columns].float()
            return dequantize(total, torch.float32, habits, scale=channel, token_scale=token)
        words = torch.atleast_2d(scale)[:, columns]
        if not call.weight_assist_matrix:
            return {"scaled": _int4_product(left, right, words, habits) * token}
        # x = 16 high + low + 8, and the assist matrix is the share of that 8 (a8w4_msd_post.h).
        high = _int4_product(left >> 4, right, words, habits)
        low = _int4_product((left & 15) - 8, right, words, habits)
        assist = call.weight_assist_matrix[0][expert, columns]
        return {"scaled": (high * 16 + low + assist) * token}

    size = tile_shape(depth, integer=not x.is_floating_point())
    return by_tiles(tile, (len(x), call.columns), {"scaled"}, size)["scaled"]


def _mx_factors(scales: Tensor, depth: int) -> Tensor:
    """E8M0 scales [lines, K / 64, 2] as float32 [lines, K]."""
    factors = e8m0_value(scales.view(torch.uint8).flatten(1))
    return factors.repeat_interleave(_MX_BLOCK, 1)[:, :depth]


def _int4_product(left: Tensor, right: Tensor, words: Tensor, habits: Habits) -> Tensor:
    """The fixpipe scales each group along K, and adds it up in float16 (a8w4_msd_mid.h)."""
    total = torch.zeros(len(left), right.shape[1], dtype=torch.float16)
    pipe = replace(FIXPIPE_HABITS, ulp_error=habits.ulp_error)
    for a, b, word in zip(left.chunk(len(words), 1), right.chunk(len(words)), words, strict=True):
        total += fixpipe(product(a, b, habits), torch.float16, pipe, scale=word_scale(word))["y"]
    return total.float()
