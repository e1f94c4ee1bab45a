"""Each fused group's part of the KL, from one backward pass.

Draw labels from the float model's own predictions, and let g be the gradient of their summed loss
at a layer's output. The mean of g g^T is then the Fisher matrix, the KL's second derivative. So an
error e in that output costs half the mean over tokens of (g . e)^2.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration
from labkit.extras.models.model import Flow, Model
from labkit.extras.models.quantize import Setup, StageQuantizer, Target
from labkit.extras.models.ranks import check_same, gathered
from labkit.extras.models.serving import changing_cache
from labkit.extras.models.sharing import digest
from labkit.progress import progress_bar

KV_CACHE = "the KV cache"
DRAWS = 2  # of labels. A few tokens can carry most of a layer's error, so one draw is noisy.
# The square overstates a large error: on SmolLM2-135M, 150 nats for a token that loses 21. So a
# token's term q counts as KNEE * log(1 + q / KNEE). It was fitted to ten groups of that model.
KNEE = 6.0


@dataclass(frozen=True, eq=False)
class _Seen:
    x: Tensor
    y: Tensor  # a node of the graph, which may be on the device


def estimate_sensitivity(
    calibration: Calibration, target: Target, setups: Sequence[Setup]
) -> list[dict[str, float]]:
    """Return each setup's KL by layer, and for KV_CACHE. Fused layers share theirs equally."""
    model = calibration.model
    estimates: list[dict[str, float]] = [defaultdict(float) for _ in setups]
    predictions = sum(flow.ids.shape[1] - 1 for flow in calibration.outputs)
    check_same("their options", [_described(setup, target) for setup in setups])
    gradients = _last_gradients(calibration)
    for stage in progress_bar(model.stages[::-1], "Weighing errors", unit="block"):
        with model.loaded(stage):
            quantizer = StageQuantizer(calibration, stage, target, setups)
            flows, has_cache = calibration.inputs(stage), stage in calibration.cache_stats
            for at, later in gradients.items():
                seen, slopes, gradients[at] = _backward(model, stage, flows[at], later, has_cache)
                for setup, kl in zip(setups, estimates, strict=True):
                    for name, nats in _layer_kls(quantizer, setup, seen, slopes):
                        kl[name] += nats / predictions
    return [_summed(by_rank) for by_rank in zip(*gathered(estimates), strict=True)]


def _described(setup: Setup, target: Target) -> tuple[object, ...]:
    backend = target.backend.chip.name, target.backend.measured
    return digest(repr(setup.configs)), setup.kv_cache, target.dtype, backend


def _summed(parts: Sequence[dict[str, float]]) -> dict[str, float]:
    names = sorted(set().union(*parts))
    return {name: sum(part.get(name, 0.0) for part in parts) for name in names}


def _last_gradients(calibration: Calibration) -> dict[int, list[Tensor]]:
    """Return `_loss_gradients` for this rank's windows, with the labels that one rank draws."""
    generator, gradients = torch.Generator().manual_seed(0), {}
    for at, flow in enumerate(calibration.outputs):
        if at in calibration.own:
            gradients[at] = _loss_gradients(calibration.model, flow, generator)
        elif count := flow.ids.shape[1] - 1:  # this takes as many random numbers
            torch.ones(count, 1).multinomial(DRAWS, replacement=True, generator=generator)
    return gradients


def _loss_gradients(model: Model, flow: Flow, generator: torch.Generator) -> list[Tensor]:
    """Return the loss's gradient [1, T, hidden] at the last stage's output, for each draw."""
    hidden = flow.hidden.detach().requires_grad_()
    found = [torch.zeros_like(hidden) for _ in range(DRAWS)]
    for rows in model.pieces(flow):
        with torch.enable_grad():
            logits = model.logits(replace(flow, hidden=hidden), rows)[:-1]
        chances = logits.detach().softmax(-1)
        if chances.isnan().any():
            raise LabError(
                "The float model gives NaN or inf in its final norm or output head. Check their "
                "weights."
            )
        draws = chances.multinomial(DRAWS, replacement=True, generator=generator).T
        for total, labels in zip(found, draws, strict=True):
            slope = chances.clone()  # the loss's gradient at the logits
            slope[torch.arange(len(labels)), labels] -= 1
            total += torch.autograd.grad(logits, hidden, slope, retain_graph=True)[0]
    return found


def _backward(
    model: Model, stage: str, flow: Flow, gradients: list[Tensor], has_cache: bool
) -> tuple[dict[str, _Seen], dict[str, Tensor], list[Tensor]]:
    """Return what each layer saw, the gradients [DRAWS, ...] at its output, and the stage's."""
    seen: dict[str, _Seen] = {}

    def keep(name: str, x: Tensor, y: Tensor) -> Tensor:
        seen[name] = _Seen(x.detach().cpu(), y.requires_grad_())
        return y.clone()  # the block may change its copy in place

    def hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> Tensor:
        return keep(name, inputs[0], y) if y.numel() else y

    hidden = flow.hidden.clone().requires_grad_()
    with ExitStack() as stack, torch.enable_grad():
        for name, module in model.layers_of(stage).items():
            stack.enter_context(module.register_forward_hook(partial(hook, name)))
        if has_cache:
            stack.enter_context(changing_cache(model, stage, lambda kind, x: keep(kind, x, x)))
        output = model.step(stage, replace(flow, hidden=hidden)).hidden
    nodes = [hidden, *(each.y for each in seen.values())]
    draws = [
        torch.autograd.grad(output, nodes, gradient, retain_graph=True, materialize_grads=True)
        for gradient in gradients
    ]
    earlier, *slopes = zip(*draws, strict=True)
    stacked = (torch.stack(of_layer).cpu() for of_layer in slopes)
    return seen, dict(zip(seen, stacked, strict=True)), list(earlier)


def _layer_kls(
    quantizer: StageQuantizer, setup: Setup, seen: dict[str, _Seen], slopes: dict[str, Tensor]
) -> Iterator[tuple[str, float]]:
    """Yield each layer's KL, summed over tokens. Fused parts' g . e add up before squaring."""
    layers = {name: layer for name, layer in quantizer.layers(setup).items() if name in seen}
    architecture = quantizer.calibration.model.architecture
    for group in architecture.fused_groups(layers).values():
        errors = {name: layers[name](seen[name].x) - seen[name].y.cpu() for name in group}
        total = _nats(sum((slopes[name] * error).sum(-1) for name, error in errors.items()))
        yield from ((name, total / len(group)) for name in group)
    if cache := quantizer.cache(setup):
        errors = {kind: cache(kind, seen[kind].x) - seen[kind].x for kind in "kv"}
        yield KV_CACHE, _nats(sum((slopes[k] * e).sum((2, 4)) for k, e in errors.items()))


def _nats(products: Tensor | int) -> float:
    """Return the damped sum of (g . e)^2 / 2, from g . e [DRAWS, ...]. An overflow ranks worst."""
    terms = torch.as_tensor(products).double().square().mean(0) / 2
    return float(KNEE * (terms / KNEE).log1p().sum().nan_to_num(torch.inf, torch.inf))
