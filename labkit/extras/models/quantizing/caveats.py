"""Sentences on what a result left out, and on where an export would differ from it."""

import torch

from labkit.ascend.formats.records import dtype_name
from labkit.extras.models.plans.exportable import adapter_for, export_objection
from labkit.extras.models.quantizing.calibration import Calibration
from labkit.extras.models.quantizing.judging import Trial
from labkit.extras.models.quantizing.quantizer import Setup, Target
from labkit.extras.models.quantizing.sizes import weight_share
from labkit.extras.models.running.attention import CACHE_NOTE
from labkit.extras.models.running.model import Model
from labkit.quant.recipes import recipe_named
from labkit.quant.server_rules import kind_of

_ROUGH = 1.5  # the factor between an estimate and its measurement past which we warn


def unreached_experts(calibration: Calibration) -> list[str]:
    idle = (name for name in calibration.model.layers if name not in calibration.stats)
    names = (name.rpartition(".")[0] for name in idle if kind_of(name) == "routed expert")
    return list(dict.fromkeys(names))


def of_estimate(estimated: float, measured: float) -> list[str]:
    if measured / _ROUGH <= estimated <= measured * _ROUGH:
        return []
    return [
        "The estimates do not add up to a full pass's KL, so the ranking is rough: they assume "
        "small errors, and unchanged routing. The curve comes from full passes."
    ]


def static_objection(model: Model, target: Target) -> str:
    """msModelSlim picks deq_scale's type by the stored dtype, and the server by the served one."""
    if (model.dtype == torch.bfloat16) == (target.dtype == torch.bfloat16):
        return ""
    return (
        f"Static W8A8 exported from a {dtype_name(model.dtype)} model cannot be served in "
        f"{dtype_name(target.dtype)}. Save the model in that dtype first."
    )


def of_export(model: Model, target: Target, setup: Setup) -> list[str]:
    choices = list(dict.fromkeys(setup.choices.values()))
    notes = [export_objection(choice) for choice in choices]
    if any(recipe_named(choice.recipe).scheme.is_static for choice in choices):
        notes.append(static_objection(model, target))
    if setup.rotate:
        notes.append("rotate is not exportable: no server applies this rotation.")
    if setup.smooth and not adapter_for(model.model_type).smooths:
        notes.append(f"msModelSlim may smooth other layers of {model.model_type} than these.")
    return list(filter(None, notes))


def of_trial(calibration: Calibration, target: Target, trial: Trial) -> list[str]:
    model = calibration.model
    notes = [*model.notes, *sorted(trial.notes)]
    if model.dtype != target.dtype:
        stored, served = dtype_name(model.dtype), dtype_name(target.dtype)
        notes.append(f"The model is {stored}, and its quantized layers run in {served}.")
    if beyond := 1 - weight_share(model, model.layers):
        notes.append(
            f"{beyond:.1%} of the weights lie outside the blocks, or in experts of a form that "
            "labkit cannot split. They stay in float."
        )
    if idle := unreached_experts(calibration):
        notes.append(
            f"Calibration never reached {len(idle):,} experts, such as {idle[0]}. Their harm is "
            "not estimated, and they get no smoothing, GPTQ or static scale. Give more text."
        )
    if trial.routings:
        share = trial.rerouted / trial.routings
        notes.append(f"Quantizing changes the chosen experts in {share:.1%} of routings.")
    if trial.setup.kv_cache:
        notes.append(CACHE_NOTE)
    return notes
