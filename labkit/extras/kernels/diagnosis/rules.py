"""The vendors' pass rules, as their sources state them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.metrics import by_piece, cosine_from, count, products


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
# Limits on the largest relative error, the mean relative error, and the RMS error.
_RATIO_LEVELS = {"L0": (10, 2, 2), "L1": (5, 1.5, 1.5), "L2": (2, 1.2, 1.2)}


@dataclass(frozen=True)
class Verdict:
    rule: str
    passed: bool
    detail: str


def verdicts(observed: Tensor, golden: Tensor, baseline: Tensor | None) -> list[Verdict]:
    """Every rule that applies to the observed tensor's dtype."""
    found = [assert_rtol_equal(golden, observed)]
    if not observed.is_floating_point():
        worst = _largest_error(observed, golden)
        found.append(Verdict("CANN, integer operators", worst == 0, f"off by up to {worst:g}"))
        found.append(Verdict("CANN, quantizers", worst <= 1, "allows 1 code"))
    elif observed.dtype in _CANN:
        found.append(mixed_tolerance(observed, golden))
        if baseline is None and golden.itemsize > observed.itemsize and golden.is_floating_point():
            baseline = golden.to(observed.dtype)
        if baseline is not None:
            found += ratio_standard(observed, golden, baseline)
    return found + msprobe_limits(observed, golden)


def assert_rtol_equal(golden: Tensor, observed: Tensor) -> Verdict:
    """torch_npu/testing/testcase.py, at its default tolerances, in the observed dtype."""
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


def mixed_tolerance(observed: Tensor, golden: Tensor) -> Verdict:
    """The standard caps the largest error at a constant "or" 32 ulp; either one passes here."""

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


def ratio_standard(observed: Tensor, golden: Tensor, baseline: Tensor) -> list[Verdict]:
    """Errors against a wider golden, as multiples of those of a baseline at the same width."""
    precision = _CANN[observed.dtype]

    def measure(y: Tensor, g: Tensor) -> list[Tensor]:
        y, g = _settled(y, g)
        error, small = (y - g).abs(), g.abs() < precision.small_value
        relative = (error / (g.abs() + 1e-7)).masked_fill(small, 0)
        small_misses = small & ~(error <= precision.small_error)
        return [relative.max(), relative.sum(), error.square().sum(), small_misses.sum()]

    def measures(tensor: Tensor) -> tuple[list[float], int]:
        largest, relative, squares, small_misses = by_piece(measure, tensor, golden)
        size = golden.numel()
        figures = [largest.max(), relative.sum() / size, (squares.sum() / size).sqrt()]
        return [float(f) for f in figures], int(small_misses.sum())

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


def msprobe_limits(observed: Tensor, golden: Tensor) -> list[Verdict]:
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
