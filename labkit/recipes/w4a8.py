"""int4 weights per channel, and int8 activations with a scale found for each token."""

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import INT4, INT8
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import pack_weight, per_token, then_add
from labkit.recipes.core.layer import Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, INT4, torch.float32)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    scale = weight.scale[:, 0].contiguous()
    scale_bias = 8 * weight.codes.sum(1, dtype=torch.int32) * scale
    x2 = pack_weight(weight.codes.T.contiguous(), INT4, "N").contiguous()
    matmul = per_token(backend, INT8, x2, backend.npu_trans_quant_param(scale), offset=scale_bias)
    return then_add(matmul, bias)


RECIPE = Recipe("w4a8", store, bind)
