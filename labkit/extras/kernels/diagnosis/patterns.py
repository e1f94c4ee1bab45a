"""Faults that no rerun can reproduce, but whose mismatches have a telling pattern."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.extras.kernels.diagnosis.causes import activations, held
from labkit.extras.kernels.diagnosis.trial import Trial

# How unlikely a pattern must be, for mismatches scattered at random, before it is named.
_CHANCE = 1e-4
_LISTED_RUNS = 6


@dataclass(frozen=True)
class _Area:
    """Where some rows cross some columns. None stands for all of them."""

    rows: Tensor | None
    columns: Tensor | None
    is_union: bool = False  # the rows and the columns whole, not only where they cross

    def cells(self, mask: Tensor) -> Tensor:
        rows = mask.new_ones(mask.shape[0]) if self.rows is None else self.rows
        columns = mask.new_ones(mask.shape[1]) if self.columns is None else self.columns
        return rows[:, None] | columns if self.is_union else rows[:, None] & columns

    def describe(self, row_numbers: Tensor, column_numbers: Tensor) -> str:
        axes = ("rows", self.rows, row_numbers), ("columns", self.columns, column_numbers)
        parts = [
            f"{word} {_ranges(numbers[chosen])}"
            for word, chosen, numbers in axes
            if chosen is not None and chosen.any() and not chosen.all()
        ]
        return (", plus " if self.is_union else ", ").join(parts)


def region(wrong: Tensor, kept: Tensor | None = None, *, blank: bool = False) -> str | None:
    """Describe the rows, columns or tile that hold every mismatch, if chance cannot explain it.

    For an output that was cut, `kept` numbers its first axis as the whole call does.
    `blank` says that every mismatch is a zero. Only then may the region be most of the output.
    """
    mask = torch.atleast_2d(wrong).flatten(0, -2)
    if (area := _least_likely(mask, blank)) is None:
        return None
    height, width = mask.shape
    rows, columns = torch.arange(height), torch.arange(width)
    whole = f"{height} x {width}"
    if kept is not None:
        whole = f"a case that holds the call's rows {_ranges(kept)}"
        if wrong.dim() == 1:
            columns = kept
        else:
            lines = height // len(kept)  # more than one if the output has a third axis
            rows = kept[rows // lines] * lines + rows % lines
    return f"all {int(mask.sum()):,} mismatches lie in {area.describe(rows, columns)} of {whole}"


def _least_likely(mask: Tensor, blank: bool) -> _Area | None:
    rows, columns = mask.any(1), mask.any(0)
    candidates = [
        _Area(rows, None),
        _Area(None, columns),
        _Area(rows, columns),
        _Area(_hull(rows), _hull(columns)),
        # Tail tiles along both axes make an L.
        _Area(mask.float().mean(1) > 0.6, mask.float().mean(0) > 0.6, is_union=True),
    ]
    total, best, found = int(mask.sum()), math.log(_CHANCE), None
    for area in candidates:
        cells = area.cells(mask)
        size = int(cells.sum())
        largest = (0.75 if area.is_union else 0.5) * mask.numel()
        is_unwritten = blank and total >= 0.9 * size
        if (mask & ~cells).any() or (size > largest and not is_unwritten) or total < 0.3 * size:
            continue
        chance = _log_choices(size, total) - _log_choices(mask.numel(), total)
        chance += sum(_log_ways(lines) for lines in (area.rows, area.columns) if lines is not None)
        if chance < best:
            best, found = chance, area
    return found


def float32_sums(trial: Trial, wrong: Tensor) -> bool:
    """Whether int32 outputs look like float32 sums, taken in some order that was not tried.

    Such sums are wrong only where they can pass 2^24, by little, and are float32 values there.
    """
    call, observed = trial.call, trial.observed.get("y")
    if observed is None or observed.dtype != torch.int32 or call.roles.weight is None:
        return False
    stages = call.compute(trial.chip, ["accumulator"])
    if "accumulator" not in stages or stages["y"].dtype != torch.int32:
        return False
    exact = stages["accumulator"][wrong].double()
    seen = observed[wrong].double() - (stages["y"][wrong] - exact)
    depth = max(held(call, activations(call))[0].shape[-2:])
    plausible = (exact.abs() > 2**24) & ((seen - exact).abs() <= depth * 2**-24 * exact.abs())
    # One even number proves nothing, so ask for enough to rule out chance.
    enough = len(seen) >= -math.log2(_CHANCE)
    return enough and bool((plausible & (seen.float().double() == seen)).all())


def _hull(chosen: Tensor) -> Tensor:
    """Every line from the first chosen one to the last."""
    from_first = chosen.cumsum(0) > 0
    up_to_last = (chosen.flip(0).cumsum(0) > 0).flip(0)
    return from_first & up_to_last


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _log_ways(chosen: Tensor) -> float:
    """The log of how many other choices of lines would have looked as special."""
    size, taken = len(chosen), int(chosen.sum())
    if taken in (0, size):
        return 0.0
    if chosen.equal(_hull(chosen)):
        return math.log(size) * (1 if chosen[-1] or taken == 1 else 2)
    return math.log(size) + _log_choices(size, taken)


def _ranges(numbers: Tensor) -> str:
    starts = (numbers.diff() != 1).nonzero()[:, 0] + 1
    groups = numbers.tensor_split(starts[:_LISTED_RUNS])  # the last group holds all the rest
    runs = [f"{int(g[0])}..{int(g[-1])}" if len(g) > 1 else str(int(g[0])) for g in groups]
    return " ".join(runs[:_LISTED_RUNS]) + (" ..." if len(runs) > _LISTED_RUNS else "")
