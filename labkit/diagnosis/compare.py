"""How two tensors differ, and what each pass rule makes of it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.data.tensors import as_tensor
from labkit.diagnosis.rules import Verdict, verdicts
from labkit.errors import LabError
from labkit.formats.records import dtype_name
from labkit.metrics import cosine, differs, sqnr_db, steps_apart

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


def compare(observed: Any, golden: Any, *, baseline: Any = None) -> Comparison:
    """Compare a tensor with its golden. Distances and pass rules use the observed dtype.

    CANN's ratio standard needs a baseline at that precision. Without one, it is applied only
    when the golden is wider, and the golden rounded to the observed dtype stands in.
    """
    y = _real(observed, "observed")
    g = _like(y, _real(golden, "golden"), "golden")
    if not y.is_floating_point() and (g.is_floating_point() or g.dtype != y.dtype):
        whole = not differs(g.to(y.dtype), g).any()
        y, g = (y, g.to(y.dtype)) if whole else (y.double(), g.double())
    base = None if baseline is None else _like(y, _real(baseline, "baseline"), "baseline")
    steps = steps_apart(y, g.to(y.dtype))
    wide_y, wide_g = y.double(), g.double()
    finite = wide_y.isfinite() & wide_g.isfinite()
    unmatched = int((differs(wide_y, wide_g) & ~finite).sum())
    wide_y, wide_g = wide_y.where(finite, 0), wide_g.where(finite, 0)
    if y.is_floating_point():
        far = (wide_y - wide_g).abs() > WRONG_SHARE * wide_g.square().mean().sqrt()
        wrong = int((((steps > WRONG_ULPS) & far) | ((steps > 0) & ~finite)).sum())
    else:
        wrong = int((steps > 0).sum())
    results, warning = verdicts(y, g, base), ""
    lenient = [verdict.rule for verdict in results if verdict.passed]
    if wrong and lenient:
        warning = f"Warning: {wrong:,} wrong value(s) still pass: {'; '.join(lenient)}."
    unit = "ULPs" if y.is_floating_point() else "codes"
    sqnr, similarity = sqnr_db(wide_g, wide_y), cosine(wide_y, wide_g)
    if unmatched:
        sqnr = similarity = math.nan
        figures = f"No SQNR or cosine: they disagree on NaN or inf at {_places(unmatched)}."
    else:
        figures = _figures(wide_y, wide_g, sqnr, similarity, int((~finite).sum()))
    failed = sum(not verdict.passed for verdict in results)
    rules = f"{failed or 'none'} of {len(results)} pass rules fail"
    summary = f"{_difference(y, g, steps, unit)}; {rules}. {figures}".strip()
    return Comparison(
        sqnr_db=sqnr,
        cosine=similarity,
        mismatches=int((steps > 0).sum()),
        unit=unit,
        steps=steps,
        verdicts=results,
        warning=warning,
        summary=summary,
        worst=_worst(y, g, steps),
    )


def _difference(y: Tensor, g: Tensor, steps: Tensor, unit: str) -> str:
    """How many values differ, from what, and how far."""
    rounded, dtype = g.to(y.dtype), dtype_name(y.dtype)
    in_range = rounded.double().isfinite()
    if mismatches := int((steps > 0).sum()):
        text = f"{mismatches:,} of {y.numel():,} values differ"
        # A count of steps to a NaN or an inf says nothing.
        if largest := float(steps.where(in_range & y.double().isfinite(), 0).max()):
            text += f", by up to {largest:,.0f} {unit}"
    elif differs(y, g).any():
        text = f"All {y.numel():,} values match the golden only once it is rounded to {dtype}"
    else:
        text = f"All {y.numel():,} values are equal"
    if overflows := int((g.double().isfinite() & ~in_range).sum()):
        text += f" (the golden overflows {dtype} at {_places(overflows)})"
    return text


def _figures(y: Tensor, g: Tensor, sqnr: float, similarity: float, shared: int) -> str:
    """SQNR and cosine, or why they say nothing. The `shared` NaNs and infs come as zeros."""
    if y.equal(g):
        text = ""
    elif not g.any():
        text = "No SQNR or cosine: the golden is all zeros."
    elif not y.any():
        text = "The observed values are all zeros."
    elif math.isfinite(sqnr + similarity):
        text = f"SQNR {sqnr:.1f} dB, cosine {similarity:.6f}."
    else:
        text = "No SQNR or cosine: the squares are outside float64's range."
    if shared:
        text += f" Both hold the same NaN or inf at {_places(shared)}, which SQNR leaves out."
    return text.strip()


def _places(count: int) -> str:
    return "1 place" if count == 1 else f"{count:,} places"


def _worst(y: Tensor, g: Tensor, steps: Tensor) -> list[Mismatch]:
    found = []
    for place in steps.flatten().topk(min(_WORST, int((steps > 0).sum()))).indices.tolist():
        index = tuple(map(int, np.unravel_index(place, y.shape)))
        found.append(Mismatch(index, float(y[index]), float(g[index]), float(steps[index])))
    return sorted(found, key=lambda mismatch: (-mismatch.distance, mismatch.index))


def _real(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.numel() == 0 or tensor.is_complex():
        raise LabError(f"{name} is empty or complex. Pass real values.")
    wide_unsigned = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return tensor.long() if wide_unsigned else tensor  # torch has no arithmetic on those


def _like(observed: Tensor, other: Tensor, name: str) -> Tensor:
    if other.squeeze().shape == observed.squeeze().shape:
        return other.reshape(observed.shape)
    hint = "Transpose one." if other.shape[::-1] == observed.shape else "Give both one shape."
    raise LabError(f"observed is {list(observed.shape)}, but {name} is {list(other.shape)}. {hint}")
