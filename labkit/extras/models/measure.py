"""Measure several setups against the float model in one pass, and say what that left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from labkit.ascend.formats.records import dtype_name
from labkit.extras.models.calibration import Calibration
from labkit.extras.models.layers import experts_of, watching
from labkit.extras.models.model import Flow, Model, weight_share
from labkit.extras.models.quantize import Setup, StageQuantizer, Target
from labkit.extras.models.serving import CACHE_NOTE, serving
from labkit.metrics import decibels
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import LoadedLinear, serving_fault


@dataclass
class Score:
    """Sums over the windows that were added."""

    totals: Tensor = field(default_factory=lambda: torch.zeros(3, dtype=torch.float64))
    predictions: int = 0

    def add(self, exact: Tensor, quantized: Tensor, ids: Tensor) -> None:
        """Add a window, from the two models' logits [T, vocabulary] for ids [1, T]."""
        pieces = (tensor.split(8) for tensor in (exact[:-1], quantized[:-1], ids[0, 1:, None]))
        for first, second, targets in zip(*pieces, strict=True):
            p, q = first.log_softmax(-1), second.log_softmax(-1)
            kl = (p.exp() * (p - q)).masked_fill(p.isinf(), 0).sum()
            losses = -p.gather(1, targets).sum(), -q.gather(1, targets).sum()
            self.totals += torch.stack([*losses, kl])
        self.predictions += ids.shape[1] - 1

    @property
    def perplexity(self) -> dict[str, float]:
        exact, quantized = (self.totals[:2] / self.predictions).exp().tolist()
        return {"float": exact, "quantized": quantized}

    @property
    def kl(self) -> float:
        """In nats per token. A model that overflows is infinitely far."""
        return float((self.totals[2] / self.predictions).nan_to_num(torch.inf, torch.inf))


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
    floats = [model.enter(ids) for ids in windows]
    exact = floats if original is model else [original.enter(ids) for ids in windows]
    flows = [{at: floats[at] for at in trial.windows} for trial in trials]
    by_layer = next((trial for trial in trials if trial.by_layer), None)
    for stage in progress_bar(model.stages, "Measuring", unit="block"):
        if original is not model:
            with original.loaded(stage):
                exact, routes = _float_step(original, stage, exact)
        with model.loaded(stage):
            quantizer = StageQuantizer(calibration, stage, target)
            if original is model:
                exact, routes = _layer_step(quantizer, exact, by_layer)
            elif by_layer:
                floats, _ = _layer_step(quantizer, floats, by_layer)
            for trial, own in zip(trials, flows, strict=True):
                _quantized_step(quantizer, trial, own, routes)
    for at, flow in enumerate(progress_bar(exact, "Scoring", unit="window")):
        for rows in original.pieces(flow):
            logits = original.logits(flow, rows)
            for trial, own in zip(trials, flows, strict=True):
                if at in own:
                    trial.score.add(logits, model.logits(own[at], rows), flow.ids[:, rows])


def float_kl(original: Calibration, transformed: Calibration) -> float:
    """Return the KL that transforming cost by itself, on the windows that both were run on."""
    score = Score()
    for exact, flow in zip(original.outputs, transformed.outputs, strict=True):
        for rows in original.model.pieces(exact):
            logits = original.model.logits(exact, rows), transformed.model.logits(flow, rows)
            score.add(*logits, flow.ids[:, rows])
    return max(score.kl, 0.0)  # rounding can take a KL of nothing below zero


def _float_step(
    model: Model, stage: str, flows: Sequence[Flow]
) -> tuple[list[Flow], list[list[Tensor]]]:
    """Return a loaded stage's outputs and routes for each window."""
    outputs, routes = [], []
    for flow in flows:
        with _routing(model, stage) as chosen:
            outputs.append(model.step(stage, flow))
        routes.append(chosen)
    return outputs, routes


def _layer_step(
    quantizer: StageQuantizer, flows: Sequence[Flow], trial: PlanTrial | None
) -> tuple[list[Flow], list[list[Tensor]]]:
    """Take a float step, and on the way measure each of the trial's layers alone."""
    model, stage = quantizer.calibration.model, quantizer.stage
    if trial is None:
        return _float_step(model, stage, flows)
    layers = quantizer.layers(trial.setup)
    energies: dict[str, list[Tensor]] = defaultdict(list)

    def watch(name: str, x: Tensor, y: Tensor) -> None:
        parts = (part.square().sum(-1, dtype=torch.float64) for part in (y, layers[name](x) - y))
        energies[name].append(torch.stack(list(parts)).flatten(1))

    outputs, routes = [], []
    for at, flow in enumerate(flows):
        watched = layers if at in trial.windows else {}
        with watching({name: model.layers[name] for name in watched}, watch):
            output, route = _float_step(model, stage, [flow])
        outputs += output
        routes += route
    trial.layers |= {name: _error(*torch.cat(parts, 1)) for name, parts in energies.items()}
    trial.unservable = trial.unservable or _unservable(layers)
    return outputs, routes


def _quantized_step(
    quantizer: StageQuantizer, trial: PlanTrial, flows: dict[int, Flow], routes: list[list[Tensor]]
) -> None:
    model, stage, setup = quantizer.calibration.model, quantizer.stage, trial.setup
    with serving(model, stage, quantizer.layers(setup), quantizer.cache(setup)) as notes:
        trial.notes.update(notes)
        for at, flow in flows.items():
            with _routing(model, stage) as chosen:
                flows[at] = model.step(stage, flow)
            for ours, theirs in zip(chosen, routes[at], strict=True):
                trial.routings += len(ours)
                trial.rerouted += int((ours != theirs).any(-1).sum())


@contextmanager
def _routing(model: Model, stage: str) -> Iterator[list[Tensor]]:
    """Yield a list that gets the sorted experts [T, k] of each MoE layer."""
    chosen: list[Tensor] = []

    def hook(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        chosen.append((args[1] if len(args) > 1 else kwargs["top_k_index"]).sort().values)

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
