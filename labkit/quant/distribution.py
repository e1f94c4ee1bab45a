"""A tensor's values, sorted once, so that the error of any grid costs almost nothing."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Distribution:
    ordered: Tensor  # [n] float32, ascending
    running_sum: Tensor  # [n + 1] float64, starting at 0
    running_squares: Tensor  # likewise

    @property
    def energy(self) -> float:
        return float(self.running_squares[-1])

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and highest value, widened to take in zero."""
        return min(float(self.ordered[0]), 0.0), max(float(self.ordered[-1]), 0.0)

    @property
    def peak(self) -> float:
        return max(map(abs, self.extremes))

    def below(self, edges: Tensor) -> Tensor:
        """How many values lie under each edge."""
        return torch.searchsorted(self.ordered, edges.float().contiguous())

    def noise(self, levels: Tensor, edges: Tensor) -> Tensor:
        """The squared error [P] when values between edges [P, L - 1] go to levels [P, L]."""
        bounds = self._with_ends(self.below(edges))
        counts, sums = bounds.diff(), self.running_sum[bounds].diff()
        return (self.energy + (levels * (levels * counts - 2 * sums)).sum(-1)).clamp(min=0)

    def excess(self, low: Tensor, high: Tensor) -> Tensor:
        """The squared error [P] of clipping to each pair of limits."""
        limits = torch.stack([low, high], dim=-1)
        bounds = self._with_ends(self.below(limits))
        counts, sums, squares = (
            running.diff()[:, ::2]
            for running in (bounds, self.running_sum[bounds], self.running_squares[bounds])
        )
        return (squares + limits * (limits * counts - 2 * sums)).sum(-1).clamp(min=0)

    def percentile(self, percent: float) -> float:
        """The magnitude that `percent` of the values do not exceed."""
        beyond = int(len(self.ordered) * (100 - percent) / 100)
        low, high = 0, beyond  # bisect on how many of the largest magnitudes are negative
        ordered = self.ordered.numpy()
        while low < high:
            middle = (low + high) // 2
            if -ordered[middle] > ordered[len(ordered) - (beyond - middle)]:
                low = middle + 1
            else:
                high = middle
        return max(-float(ordered[low]), float(ordered[len(ordered) - 1 - (beyond - low)]))

    def _with_ends(self, positions: Tensor) -> Tensor:
        start = positions.new_zeros(*positions.shape[:-1], 1)
        return torch.cat([start, positions, start + len(self.ordered)], dim=-1)


def distribution(x: Tensor) -> Distribution:
    # NumPy's vectorised sort is ten times faster than torch's.
    ordered = torch.from_numpy(np.sort(x.float().numpy(), axis=None))
    running_sum = torch.zeros(len(ordered) + 1, dtype=torch.float64)
    running_sum[1:] = ordered
    running_squares = running_sum.square().cumsum_(0)
    return Distribution(ordered, running_sum.cumsum_(0), running_squares)
