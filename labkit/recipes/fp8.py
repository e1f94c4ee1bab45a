"""E4M3 weights per channel, and E4M3 activations with a scale found for each token."""

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import E4M3
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import per_token
from labkit.recipes.core.layer import Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, E4M3, torch.float32)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    wide_bias = None if bias is None else bias.float()
    return per_token(backend, E4M3, weight.codes.T, weight.scale[:, 0].contiguous(), bias=wide_bias)


RECIPE = Recipe("fp8", store, bind, home_chip="950")
