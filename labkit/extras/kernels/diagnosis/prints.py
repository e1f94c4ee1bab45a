"""Allow for a call's inputs that were read from a print, and so are not known to the last bit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from labkit.ascend.operator import Operator, Stages, is_tensor_list
from labkit.extras.kernels.diagnosis.causes import FAITHFUL
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.files.digits import Digits

_DRAWS = 32


def vague_inputs(trial: Trial) -> dict[str, Digits]:
    """Return the printed inputs whose digits fit more than one value of their dtype."""
    found = {}
    for name, tensor in trial.call.tensors().items():
        digits = trial.printed.get(name)
        if digits and any(
            (edge != tensor)[tensor.isfinite()].any() for edge in _edges(digits, tensor)
        ):
            found[name] = digits
    return found


def beyond_inputs(trial: Trial, expected: Stages, wrong: Stages) -> Stages:
    """Return those mismatches that no inputs with the same printed digits seem to give."""
    model = {name: trial.values(name, expected[name]).double() for name in wrong}
    reach = {name: torch.zeros_like(value) for name, value in model.items()}
    for call in _neighbours(trial):
        result = FAITHFUL.compute(call, trial.chip)
        for name, value in model.items():
            reach[name] = reach[name].fmax((trial.values(name, result[name]) - value).abs())
    left = {}
    for name, value in model.items():
        seen = trial.values(name, trial.observed[name]).double()
        # Random draws seldom reach the worst case of a long sum, which a float output shows.
        slack = reach[name] * (2 if expected[name].is_floating_point() else 1)
        left[name] = wrong[name] & trial.unlike(
            name, seen, seen.clamp(value - slack, value + slack)
        )
    return left


def _neighbours(trial: Trial) -> Iterator[Operator]:
    """Yield the call with each printed value at its low edge, its high edge, then either."""
    tensors, generator = trial.call.tensors(), torch.Generator().manual_seed(0)
    edges = {name: _edges(digits, tensors[name]) for name, digits in vague_inputs(trial).items()}
    for share in (0, 1, *[0.5] * _DRAWS) if edges else ():
        moved = dict(tensors)
        for name, (low, high) in edges.items():
            is_high = torch.rand(low.shape, generator=generator) < share
            moved[name] = torch.empty_like(tensors[name]).copy_(high.where(is_high, low))
        yield _with_tensors(trial.call, moved.__getitem__)


def _edges(digits: Digits, tensor: Tensor) -> list[Tensor]:
    """Return the least and the greatest value of its dtype that would be printed alike."""
    edges = [bound.to(tensor.dtype) for bound in digits.bounds(tensor)]
    return [edge.where(digits.covers(tensor, edge), edge.nextafter(tensor)) for edge in edges]


def _with_tensors(call: Operator, named: Callable[[str], Tensor]) -> Operator:
    changes: dict[str, object] = {}
    for name, value in call.arguments().items():
        if isinstance(value, Tensor):
            changes[name] = named(name)
        elif is_tensor_list(value):
            changes[name] = [named(f"{name}.{index}") for index in range(len(value))]
    return replace(call, **changes)
