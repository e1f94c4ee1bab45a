"""Put an interval on a mean over tokens, by resampling the windows that they came in.

Tokens of one window are alike, so the window is the unit. The method is the symmetric bootstrap-t
with jackknife standard errors; scripts/interval_coverage.py measures it against simpler ones.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
RISK = 0.05  # that an interval misses the truth


def difference_interval(gaps, weights, risk=RISK):
    return None


def growth_needed(gaps, weights, risk=RISK):
    return None
