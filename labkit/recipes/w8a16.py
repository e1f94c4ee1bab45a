"""int8 weights per channel, and 16-bit activations."""

from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import INT8
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import weight_only
from labkit.recipes.core.layer import Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, INT8, options.dtype)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    return weight_only(backend, weight, bias, options.dtype)


RECIPE = Recipe("w8a16", store, bind)
