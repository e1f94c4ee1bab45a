"""Smoothing and rotation: changes to x and the weight that leave x @ weight.T as it was."""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from labkit.errors import LabError

MAX_ROTATION_BLOCK = 256


@dataclass(frozen=True, eq=False)
class Stats:
    """The extremes of each input channel over the calibration tokens."""

    low: Tensor  # [K] float32
    high: Tensor  # [K]

    @property
    def peak(self) -> Tensor:
        return torch.maximum(-self.low, self.high)


def channel_stats(x: Tensor, earlier: Stats | None = None) -> Stats:
    """The statistics of x [..., K], merged with any that came before."""
    rows = x.detach().reshape(-1, x.shape[-1])
    low, high = rows.amin(0).float().cpu(), rows.amax(0).float().cpu()
    if earlier is None:
        return Stats(low, high)
    return Stats(low.minimum(earlier.low), high.maximum(earlier.high))


@dataclass(frozen=True, eq=False)
class Transform:
    """Both sides come back in float32, or in float64 if they came so."""

    factors: Tensor | None = None  # [K]; x is divided by them and the weight multiplied
    rotate: bool = False

    def activations(self, x: Tensor) -> Tensor:
        wide = _widen(x)
        return self._turn(wide if self.factors is None else wide / self.factors.to(x.device))

    def weight(self, weight: Tensor) -> Tensor:
        wide = _widen(weight)
        return self._turn(wide if self.factors is None else wide * self.factors)

    def smoothed(self, before: Stats) -> Stats:
        """The statistics after smoothing. Those after a rotation need a fresh look at x."""
        if self.factors is None:
            return before
        return Stats(before.low / self.factors, before.high / self.factors)

    def _turn(self, rows: Tensor) -> Tensor:
        return hadamard(rows) if self.rotate else rows


def smoothing_factors(x_peak: Tensor, weight_peak: Tensor, alpha: float) -> Tensor:
    """SmoothQuant (Xiao et al., 2023): x_peak^alpha / weight_peak^(1 - alpha) for each channel."""
    factors = x_peak.double() ** alpha / weight_peak.double() ** (1 - alpha)
    # A channel that is zero on either side has no range to trade.
    return factors.where((x_peak > 0) & (weight_peak > 0), 1.0).float()


def hadamard(rows: Tensor) -> Tensor:
    """Rotate [..., K] in blocks: the largest power of two that divides K, up to 256."""
    size = math.gcd(rows.shape[-1], MAX_ROTATION_BLOCK)
    if size == 1:
        raise LabError(f"Rotation needs an even K, but K is {rows.shape[-1]}. Turn rotate off.")
    return (rows.reshape(-1, size) @ _rotation(size).to(rows)).reshape(rows.shape)


@cache
def _rotation(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    # Without random signs, a mean common to all channels would pile up in the first one.
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * matrix / math.sqrt(size)


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
