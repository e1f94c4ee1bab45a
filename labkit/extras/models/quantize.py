"""Make the quantized layers of one loaded stage, smoothed as msModelSlim smooths them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import INT8
from labkit.errors import LabError
from labkit.extras.checkpoints.fusion import fused_groups
from labkit.extras.models.calibration import Calibration, layer_inputs
from labkit.extras.models.layers import weight_of
from labkit.extras.models.model import Model, weight_count
from labkit.extras.models.plan import FLOAT_BITS, Choice
from labkit.extras.models.serving import Int8Cache
from labkit.quant.loaded_linear import LoadedLinear, run_anyway
from labkit.quant.recipes import recipe_named
from labkit.quant.scales import symmetric_scale
from labkit.quant.server_rules import kind_of
from labkit.quant.transform import Stats, Transform, channel_stats, smoothing_factors
from labkit.quant.weights import hessian_of, needs_hessian

_PRODUCERS = {"o_proj": "v_proj", "down_proj": "up_proj"}
_LEAST_PEAK = 1e-5


@dataclass(frozen=True, eq=False)
class Setup:
    """A plan, worked out for one model."""

    choices: Mapping[str, Choice]  # by layer; the others stay in float
    smooth: float = 0.0
    rotate: bool = False
    kv_cache: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    backend: Backend
    dtype: torch.dtype


@dataclass(eq=False)
class StageQuantizer:
    """Makes each layer once, however many setups share it."""

    calibration: Calibration
    stage: str
    target: Target
    _layers: dict[tuple[object, ...], LoadedLinear] = field(default_factory=dict)
    _factors: dict[float, dict[str, Tensor]] = field(default_factory=lambda: {0.0: {}})

    def layers(self, setup: Setup) -> dict[str, LoadedLinear]:
        """Return the stage's quantized layers under a setup, of those `can_quantize` allows."""
        model, stats = self.calibration.model, self.calibration.stats
        if setup.smooth not in self._factors:
            self._factors[setup.smooth] = block_factors(model, self.stage, stats, setup.smooth)
        found = {}
        for name in model.layers_of(self.stage):
            if (choice := setup.choices.get(name)) and can_quantize(self.calibration, name, choice):
                key = name, choice, setup.smooth, setup.rotate
                if key not in self._layers:
                    transform = Transform(self._factors[setup.smooth].get(name), setup.rotate)
                    self._layers[key] = self._make(name, choice, transform)
                found[name] = self._layers[key]
        return found

    def cache(self, setup: Setup) -> Int8Cache | None:
        """Return the stage's int8 cache, with dynamic_cache's symmetric scale for each channel."""
        seen = self.calibration.cache_stats.get(self.stage)
        if not (setup.kv_cache and seen):
            return None
        least = torch.finfo(torch.float32).eps
        scales = {kind: symmetric_scale(s.peak, INT8).clamp(min=least) for kind, s in seen.items()}
        return Int8Cache(scales, dict.fromkeys(scales, torch.zeros(1)), self.target.dtype)

    @cached_property
    def _rows(self) -> dict[str, Tensor]:
        model, flows = self.calibration.model, self.calibration.inputs(self.stage)
        return layer_inputs(model, self.stage, flows, model.layers_of(self.stage))

    def _make(self, name: str, choice: Choice, transform: Transform) -> LoadedLinear:
        model, recipe = self.calibration.model, recipe_named(choice.recipe)
        backend, module = self.target.backend, model.layers[name]
        stats, hessian = self.calibration.stats.get(name), None
        if stats is not None:
            stats = transform.smoothed(stats)
            if transform.rotate and recipe.scheme.is_static:
                stats = channel_stats(transform.activations(self._rows[name]))
            if needs_hessian(choice.method):
                hessian = hessian_of(transform.activations(self._rows[name]))
        elif needs_hessian(choice.method):
            choice = replace(choice, method="min-max")
        options = choice.options(self.target.dtype)
        try:
            stored = recipe.quantize(transform.weight(weight_of(module)), backend, options, hessian)
            layer = recipe.layer(stored, module.bias, stats, options)
            loaded = run_anyway(layer, backend, options.dtype)
        except LabError as error:
            error.args = (f"{name}: {error}",)
            raise
        placement = replace(loaded.placement, kind=kind_of(name), model_type=model.model_type)
        return replace(loaded, transform=transform, placement=placement)


def can_quantize(calibration: Calibration, name: str, choice: Choice) -> bool:
    """Return whether calibration left enough to quantize a layer this way.

    An idle expert has no static scale. Any other idle layer is one that is never called.
    """
    if name in calibration.stats:
        return True
    return kind_of(name) == "routed expert" and not recipe_named(choice.recipe).scheme.is_static


def size_bytes(model: Model, choices: Mapping[str, Choice]) -> int:
    """Return the size of the whole model with these layers quantized, and all else in 16 bits."""
    saved = sum(weight_count(model, [n]) * (FLOAT_BITS - c.bits) for n, c in choices.items())
    return round((model.parameter_count * FLOAT_BITS - saved) / 8)


def block_factors(
    model: Model, stage: str, stats: Mapping[str, Stats], alpha: float
) -> dict[str, Tensor]:
    """Return iter_smooth's factors [K] for each smoothed layer of a loaded stage.

    The parts of a fused layer share theirs. msModelSlim folds them into what comes before
    each layer. Here each layer divides its own input, which gives the same codes, since a weight's
    rows have a scale each.
    """
    layers = model.layers_of(stage)
    factors: dict[str, Tensor] = {}
    row_divisors: dict[str, Tensor] = {}
    groups = [g for g in fused_groups(layers, model.model_type).values() if g[0] in stats]
    # A layer's factors shrink the rows of the one that feeds it, before that one's are found.
    for group in sorted(groups, key=lambda group: not _producer(group[0])):
        producer = _producer(group[0])
        if kind_of(group[0]) != "dense" and not producer:
            continue  # the router reads the same norm, so nothing can be folded into that
        weights = (weight_of(layers[name]) / row_divisors.get(name, 1.0) for name in group)
        # Behind another linear layer, iter_smooth takes the weight's maximum with its sign.
        tops = [seen.high if producer else seen.peak for seen in map(channel_stats, weights)]
        weight_peak = torch.stack(tops).amax(0).clamp(min=_LEAST_PEAK)
        found = smoothing_factors(stats[group[0]].peak, weight_peak, alpha)
        if producer in layers:
            found, of_rows = _shared_by_heads(found, len(weight_of(layers[producer])), model)
            row_divisors[producer] = of_rows[:, None]
        factors |= dict.fromkeys(group, found)
    return factors


def _producer(name: str) -> str:
    parent, _, last = name.rpartition(".")
    return f"{parent}.{_PRODUCERS[last]}" if last in _PRODUCERS else ""


def _shared_by_heads(factors: Tensor, rows: int, model: Model) -> tuple[Tensor, Tensor]:
    """Average the factors of query heads that share a value head. Return them for both layers."""
    if rows == len(factors):
        return factors, factors
    size = len(factors) // model.module.config.num_attention_heads
    heads = factors.reshape(rows // size, -1, size)
    mean = heads.mean(1, keepdim=True)
    return mean.expand_as(heads).flatten(), mean.flatten()
