"""Measure several setups against the float model in one pass, and say what that left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from labkit.ascend.formats.records import dtype_name
from labkit.extras.models.calibration import Calibration
from labkit.extras.models.devices import device_words
from labkit.extras.models.layers import experts_of, watching
from labkit.extras.models.model import CPU, Flows, Model, weight_share
from labkit.extras.models.quantize import Setup, StageQuantizer, Target
from labkit.extras.models.ranks import check_same, gathered, own_part
from labkit.extras.models.score import Score, score_windows
from labkit.extras.models.serving import CACHE_NOTE, serving
from labkit.metrics import decibels
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import LoadedLinear, serving_fault

Routes = dict[int, list[Tensor]]  # by window, the sorted experts [T, k] of each MoE layer
Energies = dict[str, list[Tensor]]  # by layer, each token's signal and error [2, T] in each window


@dataclass(frozen=True)
class LayerError:
    sqnr_db: float
    median_token_sqnr_db: float
    output_energy: float


@dataclass(eq=False)
class PlanTrial:
    """A setup to run on some of the windows. `measure` fills in the rest."""

    setup: Setup
    windows: range
    by_layer: bool = False  # also measure each layer alone
    score: Score = field(default_factory=Score)
    layers: dict[str, LayerError] = field(default_factory=dict)
    routings: int = 0  # of one token in one block
    rerouted: int = 0
    unservable: str = ""
    notes: set[str] = field(default_factory=set)


def measure(
    calibration: Calibration,
    target: Target,
    windows: Sequence[Tensor],
    trials: Sequence[PlanTrial],
    original: Model | None = None,
) -> None:
    """Run each trial on its windows beside the float model, and fill in its results.

    If the calibrated model is a transformed one, `original` is what it was made from. The KL and
    the routing are then against that, and each layer's own error against the transformed layer.
    """
    model = calibration.model
    original = original or model
    check_same("their tokens", [ids.tolist() for ids in windows])
    costs = [ids.numel() * _passes(trials, at) for at, ids in enumerate(windows)]
    own = {at: windows[at] for at in own_part(costs)}
    floats = model.enter_all(own)
    exact = floats if original is model else original.enter_all(own)
    flows = [{at: floats[at] for at in trial.windows if at in own} for trial in trials]
    by_layer = next((trial for trial in trials if trial.by_layer), None)
    for stage in progress_bar(model.stages, "Measuring", unit="block"):
        if original is not model:
            with original.loaded(stage):
                exact, routes = _routed_step(original, stage, exact)
        with model.loaded(stage):
            quantizer = StageQuantizer(calibration, stage, target, [t.setup for t in trials])
            energies: Energies = defaultdict(list)
            if original is model:
                exact, routes = _layer_step(quantizer, exact, by_layer, energies)
            elif by_layer:
                floats, _ = _layer_step(quantizer, floats, by_layer, energies)
            for trial, of_trial in zip(trials, flows, strict=True):
                _quantized_step(quantizer, trial, of_trial, routes)
            if by_layer:
                _add_layers(by_layer, quantizer.layers(by_layer.setup), gathered(energies))
    scores = score_windows(original, exact, [(model, of_trial) for of_trial in flows])
    for trial, score in zip(trials, scores, strict=True):
        trial.score = score
        trial.routings = sum(gathered(trial.routings))
        trial.rerouted = sum(gathered(trial.rerouted))


def float_kl(original: Calibration, transformed: Calibration) -> float:
    """Return the KL that transforming cost by itself, on the windows that both were run on."""
    exact, flows = ({at: c.outputs[at] for at in original.own} for c in (original, transformed))
    (score,) = score_windows(original.model, exact, [(transformed.model, flows)])
    return max(score.kl, 0.0)  # rounding can take a KL of nothing below zero


def _passes(trials: Sequence[PlanTrial], window: int) -> int:
    """Count how often a window goes through the model, in float and quantized."""
    return 1 + sum(1 + trial.by_layer for trial in trials if window in trial.windows)


def _routed_step(model: Model, stage: str, flows: Flows) -> tuple[Flows, Routes]:
    """Return a loaded stage's outputs and routes for each window."""
    outputs, routes = {}, {}
    for at, flow in flows.items():
        with _routing(model, stage) as routes[at]:
            outputs[at] = model.step(stage, flow)
    return outputs, routes


def _layer_step(
    quantizer: StageQuantizer, flows: Flows, trial: PlanTrial | None, energies: Energies
) -> tuple[Flows, Routes]:
    """Take a float step, and on the way add each of the trial's layers alone to `energies`."""
    model, stage = quantizer.calibration.model, quantizer.stage
    if trial is None:
        return _routed_step(model, stage, flows)
    layers = quantizer.layers(trial.setup)

    def watch(name: str, x: Tensor, y: Tensor) -> None:
        parts = (part.square().sum(-1, dtype=torch.float64) for part in (y, layers[name](x) - y))
        energies[name].append(torch.stack(list(parts)).flatten(1))

    outputs: Flows = {}
    routes: Routes = {}
    for at, flow in flows.items():
        watched = layers if at in trial.windows else {}
        with watching({name: model.layers[name] for name in watched}, watch):
            output, route = _routed_step(model, stage, {at: flow})
        outputs |= output
        routes |= route
    return outputs, routes


def _add_layers(
    trial: PlanTrial, layers: Mapping[str, LoadedLinear], by_rank: Sequence[Energies]
) -> None:
    for name in layers:
        if parts := [part for energies in by_rank for part in energies[name]]:
            trial.layers[name] = _error(*torch.cat(parts, 1))
    trial.unservable = trial.unservable or _unservable(layers)


def _quantized_step(
    quantizer: StageQuantizer, trial: PlanTrial, flows: Flows, routes: Routes
) -> None:
    model, stage, setup = quantizer.calibration.model, quantizer.stage, trial.setup
    with serving(model, stage, quantizer.layers(setup), quantizer.cache(setup)) as notes:
        trial.notes.update(notes)
        outputs, chosen = _routed_step(model, stage, flows)
    flows |= outputs
    for at in flows:
        for ours, theirs in zip(chosen[at], routes[at], strict=True):
            trial.routings += len(ours)
            trial.rerouted += int((ours != theirs).any(-1).sum())


@contextmanager
def _routing(model: Model, stage: str) -> Iterator[list[Tensor]]:
    """Yield a list that gets the sorted experts [T, k] of each MoE layer."""
    chosen: list[Tensor] = []

    def hook(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        chosen.append((args[1] if len(args) > 1 else kwargs["top_k_index"]).cpu().sort().values)

    with ExitStack() as stack:
        for experts in experts_of(model.module, stage).values():
            stack.enter_context(experts.register_forward_pre_hook(hook, with_kwargs=True))
        yield chosen


def _error(signal: Tensor, noise: Tensor) -> LayerError:
    """Return a layer's SQNRs, from each token's signal and error energy [T]."""
    noise = noise.nan_to_num(torch.inf, torch.inf)  # an overflow ranks worst
    middle = (signal / noise).where(noise > 0, torch.inf).median()
    total = float(signal.sum())
    return LayerError(decibels(total, float(noise.sum())), decibels(float(middle), 1), total)


def _unservable(layers: Mapping[str, LoadedLinear]) -> str:
    """Return the first reason why the server could not serve a layer, asking one of each kind."""
    kinds = {
        (each.layer.scheme, each.layer.shape, each.layer.bias is None, each.placement): each
        for each in layers.values()
    }
    routed = (each for each in kinds.values() if each.placement.kind == "routed expert")
    tag = next((each.layer.scheme.tag for each in routed), "")
    faults = (
        serving_fault(each.layer, replace(each.placement, routed_tag=tag))
        for each in kinds.values()
    )
    return next(filter(None, faults), "")


def trial_notes(calibration: Calibration, target: Target, trial: PlanTrial) -> list[str]:
    """Return sentences on what a measured trial left out."""
    model = calibration.model
    notes = [*model.notes, *sorted(trial.notes)]
    if model.device != CPU:
        notes.append(f"Float passes and gradients ran in float32 on {device_words(model.device)}.")
    if model.dtype != target.dtype:
        stored, served = dtype_name(model.dtype), dtype_name(target.dtype)
        notes.append(f"The model is {stored}, and its quantized layers run in {served}.")
    if beyond := 1 - weight_share(model, model.layers):
        notes.append(f"{beyond:.1%} of the weights cannot be quantized, and stay in float.")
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


def unreached_experts(calibration: Calibration) -> list[str]:
    """Return the routed experts to which calibration sent no token."""
    model = calibration.model
    idle = (name for name in model.layers if name not in calibration.stats)
    routed = (name for name in idle if model.architecture.kind_of(name) == "routed expert")
    return list(dict.fromkeys(name.rpartition(".")[0] for name in routed))
