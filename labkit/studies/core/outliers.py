"""Channels or tokens whose largest magnitude is far above that of the others."""

import numpy as np

OUTLIER_RATIO = 5  # times the median peak; normal values reach about 2


def peak_ratio(peaks: np.ndarray) -> float:
    """Divide the largest peak by the median. Lines of zeros, such as padding, do not count."""
    return float(peaks.max() / median_peak(peaks)) or 1.0


def outliers(peaks: np.ndarray) -> np.ndarray:
    """Return the numbers of the peaks that are outliers, largest first."""
    found = np.flatnonzero(peaks > OUTLIER_RATIO * median_peak(peaks))
    return found[np.argsort(-peaks[found], kind="stable")]


def times_text(ratio: float) -> str:
    """Write a ratio with a times sign, and no more digits than it needs."""
    if ratio < 10:
        return f"{ratio:.1f}×"
    return f"{ratio:,.0f}×" if ratio < 1e6 else f"{ratio:.2g}×"


def median_peak(peaks: np.ndarray) -> np.float64:
    """Return the median of the peaks that are not zero, or 1 if all are."""
    return np.float64(np.median(peaks[peaks > 0]) if peaks.any() else 1)
