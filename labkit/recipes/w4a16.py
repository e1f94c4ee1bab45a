"""int4 weights in groups along K, and 16-bit activations."""

from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import INT4
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import weight_only
from labkit.recipes.core.layer import Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, INT4, options.dtype, options.group_size)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    return weight_only(backend, weight, bias, options.dtype)


RECIPE = Recipe("w4a16", store, bind)
