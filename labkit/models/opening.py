"""Find one layer of a survey again, with the tokens and scales that the survey had."""

from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel

from labkit.errors import LabError
from labkit.metrics import energy
from labkit.models.layers import weight_of
from labkit.models.plans.plan import Plan
from labkit.models.quantizing.calibration import layer_inputs
from labkit.models.quantizing.smoothing import block_factors
from labkit.models.running.model import Model
from labkit.progress import progress_bar
from labkit.quant.transform import channel_stats
from labkit.quant.weights import needs_hessian


class Inputs(BaseModel):
    """What a survey was run on. It is far smaller than the activations that it stands for."""

    source: str  # the model's name or folder
    plan: Plan
    judged: list[list[int]]  # the tokens of each window
    calibration: list[list[int]]


@torch.no_grad()
def open_layer(model: Model, inputs: Inputs, name: str, output_energy: float) -> dict[str, Any]:
    """x, weight and calibration as the export would hold them, so already smoothed."""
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
        divisor = factors.get(name, 1.0)
        tensors = {"x": x / divisor, "weight": weight_of(module) * divisor}
        if module.bias is not None:
            tensors["bias"] = module.bias.detach().clone()
    if name in seen:
        tensors["calibration"] = seen[name] / divisor
    for key, tensor in tensors.items():
        vars(tensor)["labkit_label"] = f"{name} {key}{', smoothed' if name in factors else ''}"
    choice = plan.choices(model.layers, model.model_type)[name]
    if name not in seen and needs_hessian(choice.method):
        choice = replace(choice, method="min-max")  # as the survey had it
    return tensors | vars(choice) | {"rotate": plan.rotate}
