"""Gather each layer's input statistics as they stream by, and prepare its quantized twin."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from labkit.backends.base import Backend
from labkit.errors import LabError
from labkit.linear.fusion import fused_groups
from labkit.linear.prepare import choose_transform
from labkit.linear.recipes import Options, Recipe
from labkit.linear.server import kind_of
from labkit.linear.serving import LoadedLinear, run_anyway
from labkit.models.layers import watching, weight_of
from labkit.progress import progress_bar
from labkit.quant.transform import Stats, Transform, channel_stats


def model_type(model: Any) -> str:
    return str(getattr(model.config, "model_type", ""))


def logits_of(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids.to(model.device), use_cache=False).logits[0]


def quantize_layers(
    model: Any,
    modules: Mapping[str, Any],
    windows: list[Tensor],
    recipe: Recipe,
    backend: Backend,
    options: Options,
    smooth: float,
    rotate: bool,
) -> dict[str, LoadedLinear]:
    """A layer that calibration needs but never reaches, such as an idle expert, is left out."""
    needs_stats = bool(smooth) or recipe.scheme.is_static
    plain = dict.fromkeys(modules, Transform())
    before = _gather(model, modules, windows, plain) if needs_stats else {}
    transforms: dict[str, Transform] = {}
    for group in fused_groups(modules, model_type(model)).values():
        reached = [name for name in group if name in before or not needs_stats]
        if reached:
            weights = [weight_of(modules[name]) for name in reached]
            shared = choose_transform(before.get(reached[0]), weights, smooth, rotate)
            transforms |= dict.fromkeys(reached, shared)
    if rotate and recipe.scheme.is_static:
        after = _gather(model, {name: modules[name] for name in transforms}, windows, transforms)
    else:
        after = {name: transforms[name].smoothed(stats) for name, stats in before.items()}
    layers = {}
    for name, transform in progress_bar(transforms.items(), "Quantizing", unit="layer"):
        weight, bias = weight_of(modules[name]), modules[name].bias
        bias = None if bias is None else bias.detach().cpu()
        try:
            stored = recipe.quantize(transform.weight(weight).float(), backend, options)
            layer = recipe.layer(stored, bias, after.get(name), options)
            loaded = run_anyway(layer, backend, options.dtype)
        except LabError as error:
            error.args = (f"{name}: {error}",)
            raise
        placement = replace(loaded.placement, kind=kind_of(name), model_type=model_type(model))
        layers[name] = replace(loaded, transform=transform, placement=placement)
    return layers


def _gather(
    model: Any,
    modules: Mapping[str, Any],
    windows: list[Tensor],
    transforms: Mapping[str, Transform],
) -> dict[str, Stats]:
    stats: dict[str, Stats] = {}

    def watch(name: str, x: Tensor, _: Tensor) -> None:
        stats[name] = channel_stats(transforms[name].activations(x), stats.get(name))

    with watching(modules, watch):
        for ids in progress_bar(windows, "Calibrating", unit="window"):
            logits_of(model, ids)
    return stats
