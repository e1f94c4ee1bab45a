"""Make the quantized layers of one loaded stage, smoothed as msModelSlim smooths them."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import INT8
from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration, layer_inputs
from labkit.extras.models.layers import bias_of, weight_of
from labkit.extras.models.model import Model, weight_count
from labkit.extras.models.ranks import gathered, shared
from labkit.extras.models.serving import Int8Cache
from labkit.quant.layer_config import FLOAT_BITS, LayerCalibration, LayerConfig, quantize_layer
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.scales import symmetric_scale
from labkit.quant.transforms import Transforms, fit_transforms
from labkit.quant.transforms.base import UNCHANGED, FittedTransform, Stats, channel_stats
from labkit.quant.transforms.smoothing import Smoothing, scale_channels, smoothing_factors
from labkit.quant.weights import needs_hessian

Job = tuple[str, LayerConfig]  # a layer, and how to quantize it
Steps = dict[str, Any]  # what `quantize_layer` lets its caller keep, by slot
_LEAST_PEAK = 1e-5
# About what a weight takes one thread, by scripts/time_estimates.py, and its code takes over gloo.
_MIN_MAX_NS, _SEARCH_NS, _SENDING_NS = 3.3, 260.0, 1.1


@dataclass(frozen=True, eq=False)
class Setup:
    """A plan, worked out for one model."""

    configs: Mapping[str, LayerConfig]  # by layer; the others stay in float
    kv_cache: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    backend: Backend
    dtype: torch.dtype


class StageQuantizer:
    """Makes the layers that some setups need, each once.

    The ranks share those that are slower to make than to send. With many threads, min-max is not.
    """

    def __init__(
        self, calibration: Calibration, stage: str, target: Target, setups: Sequence[Setup]
    ) -> None:
        self.calibration, self.stage, self.target = calibration, stage, target
        self._factors: dict[float, dict[str, Tensor]] = {}  # by alpha
        self._layers: dict[Job, LoadedLinear] = {}
        jobs = list(dict.fromkeys(job for setup in setups for job in self._jobs(setup)))
        threads = min(gathered(torch.get_num_threads()))
        slow = [job for job in jobs if _nanoseconds(job[1]) / threads > _SENDING_NS]
        costs = [weight_count(calibration.model, [name]) * _nanoseconds(c) for name, c in slow]
        sent = dict(zip(slow, shared(self._quantize, slow, costs), strict=True))
        for job in jobs:
            if job not in self._layers:
                steps = _with_own_format(sent[job], job[1]) if job in sent else {}
                self._layers[job] = self._make(*job, steps)

    def layers(self, setup: Setup) -> dict[str, LoadedLinear]:
        """Return the stage's quantized layers under a setup, of those `can_quantize` allows."""
        return {name: self._layers[name, config] for name, config in self._jobs(setup)}

    def cache(self, setup: Setup) -> Int8Cache | None:
        """Return the stage's int8 cache, with dynamic_cache's symmetric scale for each channel."""
        seen = self.calibration.cache_stats.get(self.stage)
        if not (setup.kv_cache and seen):
            return None
        least = torch.finfo(torch.float32).eps
        scales = {kind: symmetric_scale(s.peak, INT8).clamp(min=least) for kind, s in seen.items()}
        return Int8Cache(scales, dict.fromkeys(scales, torch.zeros(1)), self.target.dtype)

    def _jobs(self, setup: Setup) -> Iterator[Job]:
        for name in self.calibration.model.layers_of(self.stage):
            config = setup.configs.get(name)
            if config and can_quantize(self.calibration, name, config):
                yield name, config

    def _quantize(self, job: Job) -> Steps:
        steps: Steps = {}
        self._layers[job] = self._make(*job, steps)
        return steps

    def _make(self, name: str, config: LayerConfig, steps: Steps) -> LoadedLinear:
        """Make a layer. The slow steps are taken from `steps`, or else done and added to it."""

        def cached(slot: str, _: Hashable, make: Callable[[], Any]) -> Any:
            if slot not in steps:
                steps[slot] = make()
            return steps[slot]

        model, backend = self.calibration.model, self.target.backend
        weight, bias = weight_of(model.layers[name]), bias_of(model.layers[name])
        config, seen = replace(config, dtype=self.target.dtype), None
        if name in self.calibration.stats:
            seen = LayerCalibration(self.calibration.stats[name], lambda: self._rows[name])
        else:
            config = uncalibrated(config)
        try:
            transform = self._fit(name, config.transforms)
            loaded = quantize_layer(
                weight, seen, config, backend, bias=bias, transform=transform, cached=cached
            )
        except LabError as error:
            error.args = (f"{name}: {error}",)
            raise
        kind = model.architecture.kind_of(name)
        placement = replace(loaded.placement, kind=kind, model_type=model.model_type)
        return replace(loaded, placement=placement)

    def _fit(self, name: str, transforms: Transforms) -> FittedTransform:
        """Work out a layer's transforms: smoothing for its whole block, and others for itself."""
        model, stats = self.calibration.model, self.calibration.stats
        of_block, x_peak, weight_peak = {}, None, None
        for transform in transforms:
            if isinstance(transform, Smoothing):
                factors = self._smoothing(transform.value).get(name)
                fitted = UNCHANGED if factors is None else scale_channels(factors)
                of_block[transform.keyword] = fitted
            elif transform.needs_peaks:
                x_peak = stats[name].peak
                weight_peak = channel_stats(weight_of(model.layers[name])).peak
        return fit_transforms(transforms, x_peak, weight_peak, of_block)

    def _smoothing(self, alpha: float) -> dict[str, Tensor]:
        if alpha not in self._factors:
            model, stats = self.calibration.model, self.calibration.stats
            self._factors[alpha] = block_factors(model, self.stage, stats, alpha)
        return self._factors[alpha]

    @cached_property
    def _rows(self) -> dict[str, Tensor]:
        model, flows = self.calibration.model, self.calibration.inputs(self.stage)
        return layer_inputs(model, self.stage, flows, model.layers_of(self.stage))


def _nanoseconds(config: LayerConfig) -> float:
    return _MIN_MAX_NS if config.method == "min-max" else _SEARCH_NS


def _with_own_format(steps: Steps, config: LayerConfig) -> Steps:
    """Replace the copy of a format that another rank sent, as formats are compared by identity."""
    own = config.definition.scheme.weight_format
    return steps | {"weight": replace(steps["weight"], format=own)}


def uncalibrated(config: LayerConfig) -> LayerConfig:
    """Return the config less what needs activations, for an expert that calibration missed."""
    method = "min-max" if needs_hessian(config.method) else config.method
    transforms = tuple(transform for transform in config.transforms if not transform.needs_peaks)
    return replace(config, method=method, transforms=transforms)


def can_quantize(calibration: Calibration, name: str, config: LayerConfig) -> bool:
    """Return whether calibration left enough to quantize a layer this way.

    An idle expert has no static scale. Any other idle layer is one that is never called.
    """
    if name in calibration.stats:
        return True
    is_expert = calibration.model.architecture.kind_of(name) == "routed expert"
    return is_expert and not config.definition.scheme.is_static


def is_weight_only(config: LayerConfig) -> bool:
    """Return whether the scheme multiplies in 16 bits, and so gives up the quantized matmul."""
    return config.definition.scheme.activations == "float"


def size_bytes(model: Model, configs: Mapping[str, LayerConfig]) -> int:
    """Return the size of the whole model with these layers quantized, and all else in 16 bits."""
    saved = sum(weight_count(model, [n]) * (FLOAT_BITS - c.bits) for n, c in configs.items())
    return round((model.parameter_count * FLOAT_BITS - saved) / 8)


def untied_bytes(model: Model) -> int:
    """Return what an export adds for an output head that the model ties to its embeddings."""
    each = sum(p.numel() for _, p in model.module.named_parameters(remove_duplicate=False))
    return (each - model.parameter_count) * FLOAT_BITS // 8


def block_factors(
    model: Model, stage: str, stats: Mapping[str, Stats], alpha: float
) -> dict[str, Tensor]:
    """Return iter_smooth's factors [K] for each smoothed layer of a loaded stage.

    The parts of a fused layer share theirs. msModelSlim folds them into what comes before
    each layer. Here each layer divides its own input, which gives the same codes, since a weight's
    rows have a scale each.
    """
    layers, architecture = model.layers_of(stage), model.architecture
    factors: dict[str, Tensor] = {}
    row_divisors: dict[str, Tensor] = {}
    groups = [g for g in architecture.fused_groups(layers).values() if g[0] in stats]
    # A layer's factors shrink the rows of the one that feeds it, before that one's are found.
    for group in sorted(groups, key=lambda group: not architecture.producer_of(group[0])):
        producer = architecture.producer_of(group[0])
        if architecture.kind_of(group[0]) != "dense" and not producer:
            continue  # the router reads the same norm, so nothing can be folded into that
        weights = (weight_of(layers[name]) / row_divisors.get(name, 1.0) for name in group)
        # Behind another linear layer, iter_smooth takes the weight's maximum with its sign.
        tops = [seen.high if producer else seen.peak for seen in map(channel_stats, weights)]
        weight_peak = torch.stack(tops).amax(0).clamp(min=_LEAST_PEAK)
        found = smoothing_factors(stats[group[0]].peak, weight_peak, alpha)
        if producer and producer in layers:
            found, of_rows = _shared_by_heads(found, len(weight_of(layers[producer])), model)
            row_divisors[producer] = of_rows[:, None]
        factors |= dict.fromkeys(group, found)
    return factors


def _shared_by_heads(factors: Tensor, rows: int, model: Model) -> tuple[Tensor, Tensor]:
    """Average the factors of query heads that share a value head. Return them for both layers."""
    if rows == len(factors):
        return factors, factors
    size = len(factors) // model.config.num_attention_heads
    heads = factors.reshape(rows // size, -1, size)
    mean = heads.mean(1, keepdim=True)
    return mean.expand_as(heads).flatten(), mean.flatten()
