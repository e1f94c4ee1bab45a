"""Put an interval on a mean over tokens, by resampling the windows that they came in.

The tokens of a window are alike, so the window is the unit. With a few windows a percentile
bootstrap is far too narrow, so this is the bootstrap-t, with jackknife standard errors, and on
neither side narrower than Student's t. scripts/interval_coverage.py measures all three.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Interval = tuple[float, float]

RISK = 0.05  # that an interval misses the truth
_RESAMPLES = 4000
_MOST_UNITS = 64  # past this, neighbouring windows are pooled, which also bounds time and memory
_POWER = 0.84  # standard errors to spare, with which a real gap shows four times in five
_MOST_GROWTH = 1e6
_ROUNDING = 1e-9  # a relative spread that counts as none


def mean_interval(
    values: Sequence[float], weights: Sequence[int], risk: float = RISK
) -> Interval | None:
    """Return the interval of the weighted mean of a value for each window.

    If each is the gap between two exports on that window, the resampling is paired. One window,
    copies of one value other than zero, or a value that is not finite, gives None.
    """
    if not _has_interval(values):
        return None
    means, sizes = _units(values, weights)
    mean, error = map(float, _jackknife(means, sizes))
    least = student_t(risk, len(means) - 1)
    low, high = np.quantile(_resampled_t(means, sizes, mean), [risk / 2, 1 - risk / 2]).tolist()
    return mean - error * max(high, least), mean + error * max(-low, least)


def kl_interval(kls: Sequence[float], weights: Sequence[int]) -> Interval | None:
    """Return the `mean_interval` of each window's KL, without what lies under zero."""
    found = mean_interval(kls, weights)
    return found and (max(found[0], 0.0), max(found[1], 0.0))


def growth_needed(gaps: Sequence[float], weights: Sequence[int], risk: float) -> float | None:
    """Return roughly how many times the text would show this mean gap, if it is the true one.

    That is at least 2. It is None without an interval, or for a gap of next to nothing.
    """
    if not _has_interval(gaps):
        return None
    values, sizes = _units(gaps, weights)
    mean, error = map(float, _jackknife(values, sizes))
    growth = 2.0
    while growth < _MOST_GROWTH:
        units = min(round(len(values) * growth), _MOST_UNITS)
        if abs(mean) > (student_t(risk, units - 1) + _POWER) * error / math.sqrt(growth):
            return growth
        growth *= 1.1
    return None


@cache
def student_t(risk: float, freedom: int) -> float:
    """Return the value that Student's |t| exceeds with probability `risk`.

    The angle whose tangent is t / sqrt(freedom) has a density of cos ** (freedom - 1).
    """
    edges = np.linspace(0, np.pi / 2, 10_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(1 - risk, mass / mass[-1], edges[1:]))


def _has_interval(values: Sequence[float]) -> bool:
    if len(values) < 2 or not np.isfinite(values).all():
        return False
    return bool(np.ptp(values) >= _ROUNDING * np.abs(values).max())


def _units(values: Sequence[float], weights: Sequence[int]) -> tuple[Floats, Floats]:
    """Return the mean and weight of each window, or of each run of them if there are many."""
    count = min(len(values), _MOST_UNITS)
    starts = np.arange(count) * len(values) // count
    sizes = np.add.reduceat(np.asarray(weights, dtype=np.float64), starts)
    return np.add.reduceat(np.multiply(values, weights), starts) / sizes, sizes


def _resampled_t(values: Floats, sizes: Floats, mean: float) -> Floats:
    """Return how far each resample's mean is above `mean`, in its own standard errors."""
    drawn = _draws(len(values))
    # A resample of one value over and over has no spread, but for rounding.
    drawn = drawn[np.ptp(values[drawn], axis=1) > _ROUNDING * np.ptp(values)]
    means, errors = _jackknife(values[drawn], sizes[drawn])
    found = (means - mean)[errors > 0] / errors[errors > 0]
    return found if len(found) else np.zeros(1)


@cache
def _draws(count: int) -> NDArray[np.int64]:
    """Return the windows of each resample. NumPy keeps RandomState's stream fixed for good."""
    return np.random.RandomState(0).randint(count, size=(_RESAMPLES, count))


def _jackknife(values: Floats, sizes: Floats) -> tuple[Floats, Floats]:
    """Return the weighted mean along the last axis, and its standard error."""
    total = sizes.sum(-1, keepdims=True)
    mean = (values * sizes).sum(-1, keepdims=True) / total
    shifts = sizes * (mean - values) / (total - sizes)  # of the mean, without each window
    return mean[..., 0], shifts.std(-1) * math.sqrt(values.shape[-1] - 1)
