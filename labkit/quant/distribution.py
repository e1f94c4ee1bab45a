"""One scale for a whole tensor: the grid that a clipping threshold gives, and its error."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import Format, RoundingRule
from labkit.ascend.formats.rounding import grid
from labkit.metrics import PIECE

# Running sums take 16 bytes each, so a large tensor keeps one for each run of several values.
_MOST_SUMS = 2**22


@dataclass(frozen=True, eq=False)
class Distribution:
    """A tensor's values in order, from which any grid's error follows without a pass over them."""

    ordered: Tensor  # [n] float32, ascending
    running: Tensor  # [2, n // stride + 1] float64: the sums of values and of squares, from 0
    stride: int  # values from one running sum to the next

    @cached_property
    def energy(self) -> float:
        return float(self._sums_before(torch.tensor([len(self.ordered)]))[1])

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and highest value, widened to take in zero."""
        return min(float(self.ordered[0]), 0.0), max(float(self.ordered[-1]), 0.0)

    @property
    def peak(self) -> float:
        return max(map(abs, self.extremes))

    def below(self, edges: Tensor) -> Tensor:
        """Count the values that lie under each edge."""
        return torch.searchsorted(self.ordered, edges.float().contiguous())

    def noise(self, levels: Tensor, edges: Tensor) -> Tensor:
        """Sum the squared error [P] when values between edges [P, L - 1] go to levels [P, L]."""
        bounds = self._with_ends(self.below(edges))
        counts, sums = bounds.diff(), self._sums_before(bounds)[0].diff()
        return (self.energy + (levels * (levels * counts - 2 * sums)).sum(-1)).clamp(min=0)

    def stochastic_noise(self, levels: Tensor) -> Tensor:
        """Sum the expected squared error [P] of rounding stochastically to levels [P, L].

        Between the levels a and b, a value x expects (x - a) * (b - x).
        """
        counts, sums, squares = self.between(levels)
        low, high = levels[:, :-1], levels[:, 1:]
        inside = ((low + high) * sums - squares - low * high * counts).sum(-1).clamp(min=0)
        return inside + self.excess(levels[:, 0], levels[:, -1])

    def between(self, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the count, sum and sum of squares of the values from each edge to the next."""
        bounds = self.below(edges)
        sums, squares = self._sums_before(bounds).diff()
        return bounds.diff(), sums, squares

    def excess(self, low: Tensor, high: Tensor) -> Tensor:
        """Sum the squared error [P] of clipping to each pair of limits."""
        limits = torch.stack([low, high], dim=-1)
        bounds = self._with_ends(self.below(limits))
        counts, sums, squares = (
            running.diff()[:, ::2] for running in (bounds, *self._sums_before(bounds))
        )
        return (squares + limits * (limits * counts - 2 * sums)).sum(-1).clamp(min=0)

    def percentile(self, percent: float) -> float:
        """Find the magnitude that `percent` of the values do not exceed."""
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

    def _sums_before(self, positions: Tensor) -> Tensor:
        """Sum the values before each position, and their squares: float64 [2, *positions.shape]."""
        if self.stride == 1:
            return self.running[:, positions]
        runs = positions // self.stride
        places = runs[..., None] * self.stride + torch.arange(self.stride)
        rest = self.ordered[places.clamp(max=len(self.ordered) - 1)].double()
        rest = rest.where(places < positions[..., None], 0.0)
        return self.running[:, runs] + torch.stack([rest.sum(-1), rest.square().sum(-1)])

    def _with_ends(self, positions: Tensor) -> Tensor:
        start = positions.new_zeros(*positions.shape[:-1], 1)
        return torch.cat([start, positions, start + len(self.ordered)], dim=-1)


def distribution(x: Tensor) -> Distribution:
    """Sort a float32 copy of x's values. Little else takes memory."""
    ordered = x.flatten().to(torch.float32, copy=True)
    ordered.numpy().sort()  # NumPy's vectorised sort is ten times faster than torch's
    stride = ceil_div(len(ordered), _MOST_SUMS)
    runs = ordered[: len(ordered) - len(ordered) % stride].view(-1, stride)
    running, step = torch.zeros(2, len(runs) + 1, dtype=torch.float64), ceil_div(PIECE, stride)
    for piece, sums in zip(runs.split(step), running[:, 1:].split(step, 1), strict=True):
        wide = piece.double()
        sums[0] = wide.sum(1)
        sums[1] = wide.square_().sum(1)
    return Distribution(ordered, running.cumsum_(1), stride)


def levels(fmt: Format, scale: Tensor, zero_point: Tensor) -> Tensor:
    """Return the real value of each code, [P, L], ascending."""
    return (grid(fmt) - zero_point.double()[:, None]) * scale.double()[:, None]


def rounding_noise(
    values: Distribution, fmt: Format, real: Tensor, rounding: RoundingRule
) -> Tensor:
    """Sum the squared error [P] of each grid in `real`. Tie rules do not change it."""
    parts = real.split(ceil_div(_MOST_SUMS // 16, real.shape[1] * values.stride))  # bounds memory
    if rounding == "stochastic":
        return torch.cat([values.stochastic_noise(part) for part in parts])
    return torch.cat([values.noise(part, _edges(fmt, part, rounding)) for part in parts])


def flushed_share(values: Distribution, fmt: Format, real: Tensor, rounding: RoundingRule) -> float:
    """Return the share of the values that are not zero, but go to zero on the grid `real` [L]."""
    if not (real == 0).any():
        return 0.0
    ends, zero = real.new_tensor([torch.inf]), torch.zeros(1)
    zeros = values.below(zero.nextafter(zero + 1)) - values.below(zero)
    if rounding == "stochastic":  # the chance falls evenly from 1 at zero to 0 at the next level
        padded = torch.cat([-ends, real, ends])
        place = int((padded == 0).nonzero()[0])
        around = padded[place - 1 : place + 2]
        counts, sums, _ = values.between(around)
        on_zero = (counts - sums / around[::2]).sum()
    else:
        edges = torch.cat([-ends, _edges(fmt, real[None], rounding)[0], ends])
        on_zero = values.below(edges).diff()[real == 0].sum()
    return float(on_zero - zeros) / len(values.ordered)


def predicted_noise(values: Distribution, real: Tensor, rounding: RoundingRule) -> Tensor:
    """Predict the squared error [P] of each grid in `real`, by the usual theory.

    Clipped values lose their excess, and every other error is uniform over its step. That gives
    step^2 / 12 for rounding to nearest, step^2 / 6 for stochastic, and step^2 / 3 for truncation.
    """
    divisor = {"zero": 3, "floor": 3, "stochastic": 6}.get(rounding, 12)
    inside = (values.below(real).diff() * real.diff() ** 2).sum(-1) / divisor
    return inside + values.excess(real[:, 0], real[:, -1])


def _edges(fmt: Format, real: Tensor, rounding: RoundingRule) -> Tensor:
    """Return the values [P, L - 1] at which each grid passes from one level to the next."""
    below, above = real[:, :-1], real[:, 1:]
    if rounding == "floor":
        return above
    if rounding == "zero":
        # A negative value that sits on a level stays there, so its edge is just past the level.
        just_past = below.float().nextafter(torch.tensor(torch.inf)).double()
        return torch.where(grid(fmt)[1:] > 0, above, just_past)
    return (below + above) / 2
