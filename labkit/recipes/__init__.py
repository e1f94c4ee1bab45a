"""Quantization schemes: a module each, holding a chain of operator calls."""

import importlib
import pkgutil
from functools import cache
from typing import Any

import torch

from labkit.backends import choose_backend
from labkit.data.tensors import as_tensor, read_dtype
from labkit.errors import LabError
from labkit.quant.transform import channel_stats
from labkit.recipes.core.layer import Layer, Options, Recipe, choose_transform, default_dtype


@cache
def recipes() -> dict[str, Recipe]:
    """Every recipe in this package by name, those that most chips run first."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "core"]
    found = [importlib.import_module(f"{__name__}.{name}").RECIPE for name in names]
    found.sort(key=lambda recipe: (recipe.home_chip != "A2", not recipe.name.startswith("w8a8")))
    return {recipe.name: recipe for recipe in found}


def recipe_named(name: str) -> Recipe:
    if name not in recipes():
        raise LabError(f"Unknown recipe {name!r}. Choose from {', '.join(recipes())}.")
    return recipes()[name]


def prepare(
    weight: Any,
    recipe: str = "w8a8-dynamic",
    *,
    bias: Any = None,
    calibration: Any = None,
    smooth: float = 0.0,
    rotate: bool = False,
    asymmetric: bool = False,
    group_size: int = 128,
    dtype: Any = None,
    chip: str | None = None,
) -> Layer:
    """Quantize weight [N, K]; return a layer that maps x [..., K] to [..., N] in x's dtype.

    `calibration` holds activations [..., K]; w8a8-static and smoothing need it. `smooth` is
    SmoothQuant's alpha, and 0 turns it off. `dtype` is the 16-bit type that the layer runs in.
    """
    scheme = recipe_named(recipe)
    backend = choose_backend(chip, scheme.home_chip)
    weight = _finite(weight, "weight", None)
    if weight.dim() != 2:
        raise LabError(f"weight has shape {list(weight.shape)}, but must be [N, K].")
    bias = None if bias is None else _finite(bias, "bias", len(weight)).reshape(-1)
    x = None if calibration is None else _finite(calibration, "calibration", weight.shape[1])
    if x is None and (smooth or scheme.is_static):
        raise LabError("Smoothing and w8a8-static need calibration=, some activations [..., K].")
    transform = choose_transform(None if x is None else channel_stats(x), weight, smooth, rotate)
    stats = None if x is None else channel_stats(transform.activations(x))
    runs_in = default_dtype(weight.dtype, backend) if dtype is None else read_dtype(dtype)
    options = Options(runs_in, asymmetric=asymmetric, group_size=group_size)
    return scheme.prepare(weight, stats, backend, options, transform, bias)


def _finite(value: Any, name: str, width: int | None) -> torch.Tensor:
    tensor = as_tensor(value, name)
    if tensor.numel() == 0 or not tensor.isfinite().all():
        raise LabError(f"{name} is empty, or holds NaN or inf. Pass finite values.")
    if width is not None and tensor.shape[-1:] != (width,):
        raise LabError(f"{name} has shape {list(tensor.shape)}, but its last size must be {width}.")
    return tensor
