"""Find one layer of a survey again, with the tokens and scales that the survey had."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, model_validator
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.models.layers import weight_of
from labkit.extras.models.plans.plan import Plan
from labkit.extras.models.quantizing.calibration import layer_inputs
from labkit.extras.models.quantizing.smoothing import block_factors
from labkit.extras.models.running.model import Model
from labkit.extras.models.running.texts import Text, spread_windows, texts_of, windows
from labkit.extras.models.sharing import digest, find_model, model_place
from labkit.files.places import find_place, place_of
from labkit.metrics import energy
from labkit.progress import progress_bar
from labkit.quant.transform import channel_stats
from labkit.quant.weights import needs_hessian

# Nearer to 1 the weight has so little say that no peak in float32 gives shared factors.
_LARGEST_ALPHA = 0.9


class Reading(BaseModel):
    """How a text became windows of tokens. It can stand for them, and gives nothing away."""

    tokens: int
    window: int
    spread: bool = False  # the windows are from all of the text, and not from its start
    bundled: bool = False
    file: str = ""
    sha256: str = ""  # of the windows

    def windows(self, model: Model, text: Text, kind: str) -> list[Tensor]:
        texts = texts_of(text, kind)
        if self.spread:
            return spread_windows(model, texts, self.tokens, self.window)
        return windows(model, texts, self.tokens, self.window, kind)


class Inputs(BaseModel):
    """What a survey was run on. It is far smaller than the activations that it stands for."""

    source: str  # the model's name or folder
    plan: Plan
    judged: list[list[int]]  # the tokens of each window; none if they were left out
    calibration: list[list[int]]
    readings: dict[str, Reading] = {}  # of "judged" and "calibration"

    @model_validator(mode="after")
    def _with_hashes(self) -> "Inputs":
        for part in ("judged", "calibration"):
            if lengths := [len(ids) for ids in getattr(self, part)]:
                from_start = Reading(tokens=sum(lengths), window=max(lengths))
                self.readings.setdefault(part, from_start).sha256 = digest(getattr(self, part))
            elif part not in self.readings:
                raise ValueError(f"it has neither the tokens nor a reading of {part}")
        return self

    def shared(self, folder: Path, inputs: bool) -> "Inputs":
        """Return a copy for a file in `folder`, with the tokens only if `inputs`."""
        copy = self.model_copy(deep=True, update={"source": model_place(self.source, folder)})
        for reading in copy.readings.values():
            reading.file = reading.file and place_of(Path(reading.file), folder)
        if not inputs:
            copy.judged, copy.calibration = [], []
        return copy

    def found_from(self, folder: Path) -> "Inputs":
        """Return a copy in which the places that `shared` wrote are paths again."""
        copy = self.model_copy(deep=True, update={"source": find_model(self.source, folder)})
        for reading in copy.readings.values():
            reading.file = reading.file and str(find_place(reading.file, folder).resolve())
        return copy

    def with_tokens(self, model: Model, text: Text, calibration: Text) -> "Inputs":
        """Return a copy that has its tokens, from the texts given or else from where they were."""
        judged = self.judged or self._read(model, "judged", "text", text)
        seen = self.calibration or self._read(model, "calibration", "calibration", calibration)
        return self.model_copy(update={"judged": judged, "calibration": seen})

    def _read(self, model: Model, part: str, keyword: str, given: Text) -> list[list[int]]:
        reading = self.readings[part]
        if given is None and os.path.isfile(reading.file):
            given = Path(reading.file)
        if given is not None or reading.bundled:
            kind = "evaluation" if part == "judged" else part
            tokens = [ids[0].tolist() for ids in reading.windows(model, given, kind)]
            if digest(tokens) == reading.sha256:
                return tokens
        raise LabError(
            f"This survey holds only a hash of its {part} text, {reading.sha256[:12]}, and no "
            f"text with that hash was found. Pass it as `{keyword}` to the survey's `layer`, or "
            "export the survey with its inputs."
        )


@torch.no_grad()
def open_layer(model: Model, inputs: Inputs, name: str, output_energy: float) -> dict[str, Any]:
    """Return the matmul study's inputs and settings for a layer, as the survey quantized it."""
    changed = LabError(f"{model.name} has changed since the survey. Survey it again.")
    if name not in model.layers:
        raise changed
    plan, stages = inputs.plan, model.stages
    stage = next(stage for stage in stages if name in model.layers_of(stage))
    try:
        flows = [model.enter(torch.tensor([ids])) for ids in inputs.judged + inputs.calibration]
    except IndexError:  # a token that the embeddings lack
        raise changed from None
    for earlier in progress_bar(stages[: stages.index(stage)], "Reaching it", unit="block"):
        with model.loaded(earlier):
            flows = [model.step(earlier, flow) for flow in flows]
    module, count = model.layers[name], len(inputs.judged)
    with model.loaded(stage):
        x = layer_inputs(model, stage, flows[:count], {name: module}).get(name)
        if x is None or abs(energy(module(x)) - output_energy) > 1e-3 * output_energy:
            raise changed
        seen = layer_inputs(model, stage, flows[count:], model.layers_of(stage))
        stats = {key: channel_stats(rows) for key, rows in seen.items()}
        factors = block_factors(model, stage, stats, plan.smooth) if plan.smooth else {}
        tensors = {"x": x, "weight": weight_of(module)}
        if module.bias is not None:
            tensors["bias"] = module.bias.detach().clone()
    if name in seen:
        tensors["calibration"] = seen[name]
    smooth = plan.smooth if name in factors else 0.0
    suffix = ""
    if smooth > _LARGEST_ALPHA:
        suffix, smooth = f", already smoothed at α = {smooth:g}", 0.0
        tensors |= {key: tensors[key] / factors[name] for key in ("x", "calibration")}
        tensors["weight"] = tensors["weight"] * factors[name]
    elif smooth:
        tensors["weight_peak"] = _weight_peak(stats[name].peak, factors[name], smooth)
    for key, tensor in tensors.items():
        vars(tensor)["labkit_label"] = f"{name} {key}{suffix}"
    choice = plan.choices(model.layers, model.model_type)[name]
    if name not in seen and needs_hessian(choice.method):
        choice = replace(choice, method="min-max")  # as the survey had it
    applied = {"asymmetric": choice.has_zero_point, "smooth": smooth, "rotate": plan.rotate}
    return tensors | vars(choice) | applied


def _weight_peak(x_peak: Tensor, factors: Tensor, alpha: float) -> Tensor:
    """Return the peaks from which SmoothQuant's formula gives these factors.

    They are not the weight's own, since fused layers and heads share their factors.
    """
    return ((x_peak.double() ** alpha / factors) ** (1 / (1 - alpha))).float()
