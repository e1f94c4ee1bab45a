"""HiFloat8 weights per channel, and HiFloat8 activations with a scale for each token."""

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import HIF8
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import per_token
from labkit.recipes.core.layer import Forward, Options, Recipe

# HiFloat8 has three mantissa bits from 1/8 to 15, and one near its largest value. So peaks go
# to 15, the lowest dst_type_max that the vendor's block quantizer offers.
TOP = 15.0


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, HIF8, torch.float32, top=TOP)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    wide_bias = None if bias is None else bias.float()
    scale = weight.scale[:, 0].contiguous()
    return per_token(backend, HIF8, weight.codes.T, scale, top=TOP, bias=wide_bias)


RECIPE = Recipe("hif8", store, bind, home_chip="950")
