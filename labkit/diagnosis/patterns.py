"""Faults that no rerun can reproduce, but whose mismatches have a telling pattern."""

import math

import torch
from torch import Tensor

from labkit.diagnosis.trial import Trial

# How unlikely a pattern must be, for mismatches scattered at random, before it is named.
_CHANCE = 1e-4


def region(wrong: Tensor) -> str | None:
    """Describe the rows, columns or tile that hold every mismatch, if chance cannot explain it."""
    mask = torch.atleast_2d(wrong).flatten(0, -2)
    height, width = mask.shape
    rows, columns = mask.any(1), mask.any(0)
    every_row, every_column = torch.ones_like(rows), torch.ones_like(columns)
    candidates = [
        (rows[:, None] & every_column, [("rows", rows)]),
        (every_row[:, None] & columns, [("columns", columns)]),
        (rows[:, None] & columns, [("rows", rows), ("columns", columns)]),
        (
            _hull(rows)[:, None] & _hull(columns),
            [("rows", _hull(rows)), ("columns", _hull(columns))],
        ),
    ]
    # Tail tiles along both axes make an L.
    full_rows, full_columns = mask.float().mean(1) > 0.6, mask.float().mean(0) > 0.6
    parts = [("rows", full_rows), ("plus columns", full_columns)]
    candidates.append((full_rows[:, None] | full_columns, parts))
    total, best, story = int(mask.sum()), math.log(_CHANCE), None
    for area, lines in candidates:
        size = int(area.sum())
        largest = (0.75 if len(lines) == 2 and "plus" in lines[1][0] else 0.5) * height * width
        if (mask & ~area).any() or size > largest or total < 0.3 * size:
            continue
        chance = _log_choices(size, total) - _log_choices(height * width, total)
        chance += sum(_log_ways(chosen) for _, chosen in lines)
        if chance < best:
            best = chance
            where = ", ".join(
                f"{word} {_ranges(c)}" for word, c in lines if c.any() and not c.all()
            )
            story = f"all {total:,} mismatches lie in {where} of {height} x {width}"
    return story


def float32_sums(trial: Trial, wrong: Tensor) -> bool:
    """Whether int32 outputs look like float32 sums, taken in some order that was not tried.

    Such sums are wrong only where they can pass 2^24, by little, and are float32 values there.
    """
    call, observed = trial.call, trial.observed.get("y")
    if observed is None or observed.dtype != torch.int32 or call.roles.weight is None:
        return False
    stages = call.compute(trial.chip, ["accumulator"])
    exact = stages["accumulator"][wrong].double()
    seen = observed[wrong].double() - (stages["y"][wrong] - exact)
    depth = max(getattr(call, call.roles.rows[0]).shape[-2:])
    plausible = (exact.abs() > 2**24) & ((seen - exact).abs() <= depth * 2**-24 * exact.abs())
    # One even number proves nothing, so ask for enough to rule out chance.
    enough = len(seen) >= -math.log2(_CHANCE)
    return enough and bool((plausible & (seen.float().double() == seen)).all())


def _hull(chosen: Tensor) -> Tensor:
    return (chosen.cumsum(0) > 0) & (chosen.flip(0).cumsum(0) > 0).flip(0)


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


def _ranges(chosen: Tensor) -> str:
    edges = torch.nn.functional.pad(chosen.int(), (1, 1)).diff().nonzero()[:, 0].tolist()
    runs = [
        f"{a}..{b - 1}" if b - a > 1 else str(a)
        for a, b in zip(edges[::2], edges[1::2], strict=True)
    ]
    return " ".join(runs[:6]) + (" ..." if len(runs) > 6 else "")
