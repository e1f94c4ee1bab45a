"""How two tensors differ, and what each of the vendors' pass rules makes of it."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.files.digits import Digits, digits_of
from labkit.files.tensors import as_tensor, real_values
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
from labkit.torch_defaults import standard_defaults

# A float counts as wrong when it is off by more than this share of the golden's size and by
# more than this many ULPs. Sums in another order stay inside one or the other.
WRONG_SHARE, WRONG_ULPS = 0.01, 4
_WORST = 20
_EXPONENTS = range(-1073, 1025)  # that frexp gives for a float64


@dataclass(frozen=True)
class _Precision:
    """One dtype's row of CANN's standard (opbase: ops_precision_standard)."""

    small_value: float  # goldens below this are judged by their absolute error
    small_error: float  # the error allowed there
    tolerance: float  # of the mixed rule


_CANN = {
    torch.float16: _Precision(small_value=2**-11, small_error=2**-16, tolerance=2**-10),
    torch.bfloat16: _Precision(small_value=2**-8, small_error=2**-16, tolerance=2**-7),
    torch.float32: _Precision(small_value=2**-14, small_error=2**-30, tolerance=2**-13),
}


class _Errors(NamedTuple):
    """The three errors that CANN's ratio standard holds against a baseline's."""

    largest_relative: float
    mean_relative: float
    rms: float


_RATIO_LEVELS = {
    "L0": _Errors(largest_relative=10, mean_relative=2, rms=2),
    "L1": _Errors(largest_relative=5, mean_relative=1.5, rms=1.5),
    "L2": _Errors(largest_relative=2, mean_relative=1.2, rms=1.2),
}


@dataclass(frozen=True)
class Verdict:
    rule: str
    passed: bool
    detail: str


def _verdicts(observed: Tensor, golden: Tensor, baseline: Tensor | None) -> list[Verdict]:
    """Apply every rule for the observed tensor's dtype, as the vendor's source states it."""
    found = [_assert_rtol_equal(golden, observed)]
    if not observed.is_floating_point():
        worst = _largest_error(observed, golden)
        found.append(Verdict("CANN, integer operators", worst == 0, f"off by up to {worst:g}"))
        found.append(Verdict("CANN, quantizers", worst <= 1, "allows 1 code"))
    elif observed.dtype in _CANN:
        found.append(_mixed_tolerance(observed, golden))
        if baseline is None and golden.itemsize > observed.itemsize and golden.is_floating_point():
            baseline = golden.to(observed.dtype)
        if baseline is not None:
            found += _ratio_standard(observed, golden, baseline)
    return found + _msprobe_limits(observed, golden)


def _assert_rtol_equal(golden: Tensor, observed: Tensor) -> Verdict:
    """Apply torch_npu/testing/testcase.py, at its default tolerances, in the observed dtype."""
    rule, dtype = "torch_npu assertRtolEqual", observed.dtype
    if dtype == torch.bfloat16:
        misses = count(_bfloat16_misses, golden, observed)
        return Verdict(rule, misses == 0, f"{misses:,} outside 0.001")
    if dtype == torch.bool:
        return Verdict(rule, count(torch.ne, golden, observed) == 0, "needs equality")
    tolerance, floor = (1e-3, 6e-8) if dtype == torch.float16 else (1e-4, 1e-9)

    def measure(x: Tensor, y: Tensor) -> list[Tensor]:
        x = x.to(dtype)
        if x.is_floating_point() and x.itemsize == 1:
            x, y = x.float(), y.float()
        # The difference is taken in the tensors' own dtype, so in int8 it wraps.
        gap = (y - x).abs().masked_fill(x.isnan(), 0)
        relative = gap / (torch.maximum(x.abs(), y.abs()).nan_to_num(0.0, torch.inf) + floor)
        missed = [(~(error <= tolerance)).sum() for error in (gap, relative)]
        return [(x.isnan() != y.isnan()).sum(), *missed]

    lone_nans, absolute, relative = by_piece(measure, golden, observed).sum(1).tolist()
    if lone_nans:
        return Verdict(rule, False, "NaN in different places")
    misses, allowed = int(min(absolute, relative)), observed.numel() * tolerance
    return Verdict(rule, misses <= allowed, f"{misses:,} misses, {int(allowed):,} allowed")


def _bfloat16_misses(x: Tensor, y: Tensor) -> Tensor:
    return ~torch.isclose(x.bfloat16().float(), y.float(), rtol=1e-3, atol=1e-3)


def _mixed_tolerance(observed: Tensor, golden: Tensor) -> Verdict:
    """Apply CANN's mixed rule. It caps errors at a constant "or" 32 ulp; either passes here."""

    def measure(y: Tensor, g: Tensor) -> list[Tensor]:
        y, g = _settled(y, g)
        error = (y - g).abs()
        inside = error <= _CANN[observed.dtype].tolerance * (1 + g.abs())
        ulp = torch.finfo(observed.dtype).eps * torch.exp2(g.abs().log2().floor())
        cap = (32 * ulp).clamp(min=0.01 if observed.dtype == torch.float32 else 0.1)
        return [inside.sum(), ((error <= cap) & error.isfinite()).sum()]

    inside, under_cap = by_piece(measure, observed, golden).sum(1).tolist()
    within, capped = inside / observed.numel(), under_cap == observed.numel()
    detail = f"{within:.1%} within, 99% needed" if capped else "largest error over the cap"
    return Verdict("CANN mixed tolerance", within >= 0.99 and capped, detail)


def _ratio_standard(observed: Tensor, golden: Tensor, baseline: Tensor) -> list[Verdict]:
    """Judge errors against a wider golden, as multiples of a baseline's at the same width."""
    precision = _CANN[observed.dtype]

    def measure(y: Tensor, g: Tensor) -> list[Tensor]:
        y, g = _settled(y, g)
        error, small = (y - g).abs(), g.abs() < precision.small_value
        relative = (error / (g.abs() + 1e-7)).masked_fill(small, 0)
        small_misses = small & ~(error <= precision.small_error)
        return [relative.max(), relative.sum(), error.square().sum(), small_misses.sum()]

    def measures(tensor: Tensor) -> tuple[_Errors, int]:
        largest, relative, squares, small_misses = by_piece(measure, tensor, golden)
        size = golden.numel()
        figures = [largest.max(), relative.sum() / size, (squares.sum() / size).sqrt()]
        return _Errors(*map(float, figures)), int(small_misses.sum())

    (ours, our_small), (theirs, their_small) = measures(observed), measures(baseline)
    ratios = [mine / max(base, 1e-7) for mine, base in zip(ours, theirs, strict=True)]
    small_passes = our_small / max(their_small, 1) <= 2
    detail = "ratios " + ", ".join(f"{r:.3g}" for r in ratios) if small_passes else "small values"
    return [
        Verdict(
            f"CANN ratios, {level}",
            small_passes and all(r <= limit for r, limit in zip(ratios, limits, strict=True)),
            detail,
        )
        for level, limits in _RATIO_LEVELS.items()
    ]


def _msprobe_limits(observed: Tensor, golden: Tensor) -> list[Verdict]:
    worst = _largest_error(observed, golden)
    found = [Verdict("msprobe MaxAbsErr", worst < 0.001, f"{worst:.3g}, limit 0.001")]
    if observed.numel() > 1:
        sums = by_piece(lambda y, g: products(*_settled(y, g)), observed, golden).sum(1)
        similarity = cosine_from(*sums.tolist())
        passed = not math.isnan(similarity) and similarity > 0.99
        found.append(Verdict("msprobe Cosine", passed, f"{similarity:.6f}, limit 0.99"))
    return found


def _largest_error(observed: Tensor, golden: Tensor) -> float:
    largest = by_piece(lambda y, g: [torch.sub(*_settled(y, g)).abs().max()], observed, golden)
    return float(largest.max())


def _settled(observed: Tensor, golden: Tensor) -> tuple[Tensor, Tensor]:
    """Both in float64, with zeros where they hold the same inf or NaN."""
    y, g = observed.double(), golden.double()
    same = ~g.isfinite() & ((y == g) | (y.isnan() & g.isnan()))
    return y.masked_fill(same, 0), g.masked_fill(same, 0)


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


@standard_defaults()
def compare(observed: Any, golden: Any, *, baseline: Any = None) -> Comparison:
    """Compare a tensor with its golden. Distances and pass rules use the observed dtype.

    CANN's ratio standard needs a baseline at that precision. Without one, it is applied only
    when the golden is wider, and the golden rounded to the observed dtype stands in. A tensor
    that `load` read from text is compared only as far as its digits go.
    """
    y = _real(observed, "observed")
    g = _like(y, _real(golden, "golden"), "golden")
    printed = {"observed": digits_of(observed), "golden": digits_of(golden)}
    if any(printed.values()) and y.is_floating_point():
        y, g = _as_far_as_printed(y, g, *printed.values())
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
    wrong = mismatches
    if mismatches and y.is_floating_point():
        wrong = count(partial(_is_wrong, min(_median_size(g), rms), rms), y, g, steps)
    results, warning = _verdicts(y, g, base), ""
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
    for name, digits in printed.items():
        if digits and y.is_floating_point():
            summary += f" The {name} tensor is a print, so what agrees to {digits} counts as equal."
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


def _as_far_as_printed(
    y: Tensor, g: Tensor, y_digits: Digits | None, g_digits: Digits | None
) -> tuple[Tensor, Tensor]:
    """Return both tensors, made equal wherever their printed digits allow that they are."""
    low, high = g_digits.bounds(g) if g_digits else (g.double(), g.double())
    # A print that names no dtype is read as float64. The other tensor's dtype is likelier.
    is_untyped = y_digits and y.dtype == torch.float64 and g.is_floating_point()
    dtype = g.dtype if is_untyped else y.dtype
    own = y.to(dtype).double()
    low, high = low.to(dtype).double(), high.to(dtype).double()
    nearest = own.clamp(low, high)
    agrees = own == nearest
    if y_digits:
        agrees |= y_digits.covers(y, nearest)
    y = nearest.where(agrees, own).to(dtype)
    if g_digits:
        g = nearest.where(agrees, g.double()).to(dtype)
    return y, g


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


def _median_size(golden: Tensor) -> float:
    """Return the power of two above the median size of the finite values that are not zero."""
    counts = torch.zeros(len(_EXPONENTS), dtype=torch.int64)
    for (part,) in pieces(golden):
        values = part.double()
        exponents = values[values.isfinite() & (values != 0)].frexp().exponent
        counts += (exponents - _EXPONENTS.start).bincount(minlength=len(counts))
    middle = int(torch.searchsorted(2 * counts.cumsum(0), counts.sum()))
    return 2 * 2.0 ** (_EXPONENTS[middle] - 1)


def _is_wrong(usual: float, rms: float, observed: Tensor, golden: Tensor, steps: Tensor) -> Tensor:
    finite, y, g = _finite(observed, golden)
    # One huge value lifts the RMS, and must not excuse the errors of ordinary values.
    far = (y - g).abs() > WRONG_SHARE * g.abs().clamp(usual, rms)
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
            text += f", by up to {largest:{',.0f' if largest < 1e12 else '.3g'}} {unit}"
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
