"""One scale for a whole tensor: the grid that a clipping threshold gives, and its error."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.records import Format, Rounding
from labkit.ascend.formats.rounding import grid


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


def levels(fmt: Format, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The real value of each code, [P, L], ascending."""
    return (grid(fmt) - zero_point.double()[:, None]) * scale.double()[:, None]


def rounding_noise(values: Distribution, fmt: Format, real: Tensor, rounding: Rounding) -> Tensor:
    """The squared error [P] of each grid in `real`. Tie rules do not change it."""
    return values.noise(real, _edges(fmt, real, rounding))


def flushed_share(values: Distribution, fmt: Format, real: Tensor, rounding: Rounding) -> float:
    """Return the share of the values that are not zero, but go to zero on the grid `real` [L]."""
    ends = real.new_tensor([torch.inf])
    on_level = values.below(torch.cat([-ends, _edges(fmt, real[None], rounding)[0], ends])).diff()
    zero = torch.zeros(1)
    zeros = values.below(zero.nextafter(zero + 1)) - values.below(zero)
    return float(on_level[real == 0].sum() - zeros) / len(values.ordered)


def predicted_noise(values: Distribution, real: Tensor, rounding: Rounding) -> Tensor:
    """The usual theory: each error is uniform over its step, and clipped values lose their excess.

    That gives step^2 / 12 for rounding to nearest, and step^2 / 3 for truncation.
    """
    divisor = 3 if rounding in ("zero", "floor") else 12
    inside = (values.below(real).diff() * real.diff() ** 2).sum(-1) / divisor
    return inside + values.excess(real[:, 0], real[:, -1])


def _edges(fmt: Format, real: Tensor, rounding: Rounding) -> Tensor:
    """Return the values [P, L - 1] at which each grid passes from one level to the next."""
    below, above = real[:, :-1], real[:, 1:]
    if rounding == "floor":
        return above
    if rounding == "zero":
        # A negative value that sits on a level stays there, so its edge is just past the level.
        just_past = below.float().nextafter(torch.tensor(torch.inf)).double()
        return torch.where(grid(fmt)[1:] > 0, above, just_past)
    return (below + above) / 2
