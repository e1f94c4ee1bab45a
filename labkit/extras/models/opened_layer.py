"""Run a model up to one layer, and give the `matmul` study that layer as a plan quantizes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.models.calibration import layer_inputs
from labkit.extras.models.layers import weight_of
from labkit.extras.models.model import Model
from labkit.extras.models.plan import Plan, stored_settings
from labkit.extras.models.quantize import Target, block_factors, uncalibrated
from labkit.metrics import energy, sqnr_db
from labkit.progress import progress_bar
from labkit.quant.layer_config import LayerCalibration, quantize_layer
from labkit.quant.transforms import transform_keywords
from labkit.quant.transforms.base import UNCHANGED, channel_stats
from labkit.quant.transforms.smoothing import scale_channels

# Nearer to 1 the weight has so little say that no peak of its own, in float32, gives the factors.
_LARGEST_ALPHA = 0.9
_LEAST_PEAK = 1e-5


@dataclass(frozen=True, eq=False)
class ReachedStage:
    """What the layers of one block were given. It is of use while that block is loaded."""

    model: Model
    plan: Plan
    judged: Mapping[str, Tensor]  # rows [T, K], by layer
    seen: Mapping[str, Tensor]  # likewise, in calibration
    factors: Mapping[str, Tensor]  # of each layer that is smoothed

    def gives(self, name: str, output_energy: float) -> bool:
        """Say whether a layer's output on the judged rows has this energy."""
        if name not in self.judged:
            return False
        found = energy(self.model.layers[name](self.judged[name]))
        return abs(found - output_energy) <= 1e-3 * output_energy

    def worst_of(self, names: Sequence[str], target: Target) -> str:
        """Return the layer of lowest SQNR on the calibration rows, among those that had any."""
        configs = self.plan.configs_for(self.model)

        def accuracy(name: str) -> float:
            module, x, factors = self.model.layers[name], self.seen[name], self.factors.get(name)
            quantized = quantize_layer(
                weight_of(module),
                LayerCalibration.of(x),
                replace(configs[name], dtype=target.dtype),
                target.backend,
                bias=module.bias,
                transform=UNCHANGED if factors is None else scale_channels(factors),
            )
            return sqnr_db(module(x), quantized(x))

        reached = [name for name in names if name in self.seen]
        if not reached:
            raise LabError(f"No token of the calibration text reaches {names[0]}.")
        return min(reached, key=accuracy) if len(reached) > 1 else reached[0]

    def values_of(self, name: str) -> dict[str, Any]:
        """Return the matmul study's inputs and settings for a layer."""
        model, module = self.model, self.model.layers[name]
        tensors = {"x": self.judged[name], "weight": weight_of(module)}
        if module.bias is not None:
            tensors["bias"] = module.bias.detach().clone()
        config = self.plan.configs_for(model)[name]
        if name in self.seen:
            tensors["calibration"] = self.seen[name].clone()  # each tensor takes its own label
        else:
            config = uncalibrated(config)
        smooth = self.plan.smooth if name in self.factors else 0.0
        if smooth:
            tensors |= _peaks(self.seen[name], tensors["weight"], self.factors[name], smooth)
        for key, tensor in tensors.items():
            vars(tensor)["labkit_label"] = f"{name} {key}"
        applied = {"asymmetric": config.has_zero_point, "smooth": smooth}
        return tensors | stored_settings(config) | transform_keywords(config.transforms) | applied


@contextmanager
def reaching(
    model: Model, plan: Plan, layer: str, calibration: Sequence[Tensor], judged: Sequence[Tensor]
) -> Iterator[ReachedStage]:
    """Run windows of tokens up to a layer's block. With none judged, calibration's stand in."""
    stages = model.stages
    stage = next(stage for stage in stages if layer in model.layers_of(stage))
    with torch.no_grad():
        flows = [model.enter(ids) for ids in (*judged, *calibration)]
        for earlier in progress_bar(stages[: stages.index(stage)], "Reaching it", unit="block"):
            with model.loaded(earlier):
                flows = [model.step(earlier, flow) for flow in flows]
        with model.loaded(stage):
            x = layer_inputs(model, stage, flows[: len(judged)], {layer: model.layers[layer]})
            seen = layer_inputs(model, stage, flows[len(judged) :], model.layers_of(stage))
            stats = {name: channel_stats(rows) for name, rows in seen.items()}
            factors = block_factors(model, stage, stats, plan.smooth) if plan.smooth else {}
            yield ReachedStage(model, plan, x if judged else seen, seen, factors)


def _peaks(seen: Tensor, weight: Tensor, factors: Tensor, alpha: float) -> dict[str, Tensor]:
    """Return peaks from which SmoothQuant's formula gives these factors.

    They are not the layer's own, since fused layers and heads share their factors.
    """
    if alpha <= _LARGEST_ALPHA:
        x_peak = channel_stats(seen).peak.double()
        return {"weight_peak": ((x_peak**alpha / factors) ** (1 / (1 - alpha))).float()}
    weight_peak = channel_stats(weight).peak.clamp(min=_LEAST_PEAK)
    x_peak = (factors * weight_peak.double() ** (1 - alpha)) ** (1 / alpha)
    return {"x_peak": x_peak.float(), "weight_peak": weight_peak}
