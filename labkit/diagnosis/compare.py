"""How two tensors differ, and what each pass rule makes of it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.data.tensors import as_tensor, real_values
from labkit.diagnosis.rules import Verdict, verdicts
from labkit.errors import LabError
from labkit.formats.records import dtype_name
from labkit.metrics import (
    by_piece,
    cosine_from,
    count,
    decibels,
    differs,
    energy,
    pieces,
    products,
    steps_apart,
)

# A float counts as wrong when it is off by more than this share of the golden's RMS and by
# more than this many ULPs. Sums in another order stay inside one or the other.
WRONG_SHARE, WRONG_ULPS = 0.01, 4
_WORST = 20


@dataclass(frozen=True)
class Mismatch:
    index: tuple[int, ...]  # in the observed tensor's shape
    observed: float
    golden: float  # as given, before any rounding to the observed dtype
    distance: float  # in the comparison's unit


@dataclass(frozen=True, eq=False)
class Comparison:
    sqnr_db: float  # NaN, like the cosine, if the two disagree on a NaN or inf
    cosine: float
    mismatches: int
    unit: str  # "codes" or "ULPs"
    steps: Tensor = field(repr=False)  # the distance at each element, in that unit
    verdicts: list[Verdict]
    warning: str  # names the rules that pass a wrong tensor, if any do
    summary: str
    worst: list[Mismatch]  # farthest first

    def __repr__(self) -> str:
        lines = [f"{'pass' if v.passed else 'FAIL'}  {v.rule}: {v.detail}" for v in self.verdicts]
        return "\n".join([self.summary, *lines, self.warning]).strip()


@dataclass(frozen=True)
class _Totals:
    """Sums over the places where both are finite, and counts of the other places."""

    product: float
    observed_energy: float
    golden_energy: float
    noise_energy: float
    unequal: float
    observed_nonzero: float
    golden_nonzero: float
    not_finite: float
    unmatched: float  # of those that are not finite


def compare(observed: Any, golden: Any, *, baseline: Any = None) -> Comparison:
    """Compare a tensor with its golden. Distances and pass rules use the observed dtype.

    CANN's ratio standard needs a baseline at that precision. Without one, it is applied only
    when the golden is wider, and the golden rounded to the observed dtype stands in.
    """
    y = _real(observed, "observed")
    g = _like(y, _real(golden, "golden"), "golden")
    if not y.is_floating_point() and (g.is_floating_point() or g.dtype != y.dtype):
        whole = not count(lambda part: differs(part.to(y.dtype), part), g)
        y, g = (y, g.to(y.dtype)) if whole else (y.double(), g)
    base = None if baseline is None else _like(y, _real(baseline, "baseline"), "baseline")
    steps = torch.empty(y.shape, dtype=torch.float64)
    for y_part, g_part, distances in pieces(y, g, steps):
        distances.copy_(steps_apart(y_part, g_part.to(y.dtype)))
    totals = _Totals(*by_piece(_totals, y, g).sum(1).tolist())
    mismatches = int(steps.count_nonzero())
    rms = math.sqrt(totals.golden_energy / y.numel())
    wrong = count(partial(_is_wrong, rms), y, g, steps) if y.is_floating_point() else mismatches
    results, warning = verdicts(y, g, base), ""
    lenient = [verdict.rule for verdict in results if verdict.passed]
    if wrong and lenient:
        warning = f"Warning: {wrong:,} wrong value(s) still pass: {'; '.join(lenient)}."
    unit = "ULPs" if y.is_floating_point() else "codes"
    sqnr = decibels(totals.golden_energy, totals.noise_energy)
    similarity = cosine_from(totals.product, totals.observed_energy, totals.golden_energy)
    if unmatched := int(totals.unmatched):
        sqnr = similarity = math.nan
        figures = f"No SQNR or cosine: they disagree on NaN or inf at {_places(unmatched)}."
    else:
        figures = _figures(totals, sqnr, similarity)
    failed = sum(not verdict.passed for verdict in results)
    rules = f"{failed or 'none'} of {len(results)} pass rules fail"
    summary = f"{_difference(y, g, steps, unit)}; {rules}. {figures}".strip()
    return Comparison(
        sqnr_db=sqnr,
        cosine=similarity,
        mismatches=mismatches,
        unit=unit,
        steps=steps,
        verdicts=results,
        warning=warning,
        summary=summary,
        worst=_worst(y, g, steps),
    )


def _finite(y: Tensor, g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where both are finite, and both in float64 with zeros elsewhere."""
    y, g = y.double(), g.double()
    finite = y.isfinite() & g.isfinite()
    return finite, y.where(finite, 0), g.where(finite, 0)


def _totals(observed: Tensor, golden: Tensor) -> list[Tensor | float]:
    """One piece's share of each field of _Totals."""
    finite, y, g = _finite(observed, golden)
    counted = [y != g, y, g, ~finite, differs(observed, golden) & ~finite]
    return [*products(y, g), energy(y - g), *(places.count_nonzero() for places in counted)]


def _is_wrong(golden_rms: float, observed: Tensor, golden: Tensor, steps: Tensor) -> Tensor:
    finite, y, g = _finite(observed, golden)
    far = (y - g).abs() > WRONG_SHARE * golden_rms
    return ((steps > WRONG_ULPS) & far) | ((steps > 0) & ~finite)


def _difference(y: Tensor, g: Tensor, steps: Tensor, unit: str) -> str:
    """How many values differ, from what, and how far."""

    def measure(observed: Tensor, golden: Tensor, distances: Tensor) -> list[Tensor]:
        in_range = golden.to(y.dtype).double().isfinite()
        # A count of steps to a NaN or an inf says nothing.
        largest = distances.where(in_range & observed.double().isfinite(), 0).max()
        return [largest, (golden.double().isfinite() & ~in_range).sum()]

    farthest, overflowing = by_piece(measure, y, g, steps)
    dtype = dtype_name(y.dtype)
    if mismatches := int(steps.count_nonzero()):
        text = f"{mismatches:,} of {y.numel():,} values differ"
        if largest := float(farthest.max()):
            text += f", by up to {largest:,.0f} {unit}"
    elif count(differs, y, g):
        text = f"All {y.numel():,} values match the golden only once it is rounded to {dtype}"
    else:
        text = f"All {y.numel():,} values are equal"
    if overflows := int(overflowing.sum()):
        text += f" (the golden overflows {dtype} at {_places(overflows)})"
    return text


def _figures(totals: _Totals, sqnr: float, similarity: float) -> str:
    """SQNR and cosine, or why they say nothing."""
    if not totals.unequal:
        text = ""
    elif not totals.golden_nonzero:
        text = "No SQNR or cosine: the golden is all zeros."
    elif not totals.observed_nonzero:
        text = "The observed values are all zeros."
    elif math.isfinite(sqnr + similarity):
        text = f"SQNR {sqnr:.1f} dB, cosine {similarity:.6f}."
    else:
        text = "No SQNR or cosine: the squares are outside float64's range."
    if shared := int(totals.not_finite):
        text += f" Both hold the same NaN or inf at {_places(shared)}, which SQNR leaves out."
    return text.strip()


def _places(number: int) -> str:
    return "1 place" if number == 1 else f"{number:,} places"


def _worst(y: Tensor, g: Tensor, steps: Tensor) -> list[Mismatch]:
    candidates: list[tuple[float, int]] = []
    offset = 0
    for (part,) in pieces(steps.flatten()):
        distances, places = part.topk(min(_WORST, int(part.count_nonzero())))
        candidates += zip((-distances).tolist(), (places + offset).tolist(), strict=True)
        offset += len(part)
    found = []
    for _, place in sorted(candidates)[:_WORST]:
        index = tuple(map(int, np.unravel_index(place, y.shape)))
        found.append(Mismatch(index, float(y[index]), float(g[index]), float(steps[index])))
    return found


def _real(value: Any, name: str) -> Tensor:
    tensor = real_values(as_tensor(value, name), name)
    wide_unsigned = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return tensor.long() if wide_unsigned else tensor  # torch has no arithmetic on those


def _like(observed: Tensor, other: Tensor, name: str) -> Tensor:
    if other.squeeze().shape == observed.squeeze().shape:
        return other.reshape(observed.shape)
    hint = "Transpose one." if other.shape[::-1] == observed.shape else "Give both one shape."
    raise LabError(f"observed is {list(observed.shape)}, but {name} is {list(other.shape)}. {hint}")
