"""FP4 weights and activations, with a power-of-two scale for every 32 values."""

from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import E2M1
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight
from labkit.recipes.core.chains import microscaled, store_mx
from labkit.recipes.core.layer import Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return store_mx(weight, E2M1, backend)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    return microscaled(backend, weight, bias, round_mode="round")


RECIPE = Recipe("mxfp4", store, bind, home_chip="950")
