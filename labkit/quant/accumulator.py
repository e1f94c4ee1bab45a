"""The accumulator of a matmul: the type that holds a running total, and how often it is rounded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

AccumulatorType = Literal["exact", "float32", "float16", "bfloat16", "int"]
Overflow = Literal["wrap", "saturate"]
_FLOAT64_EXPONENT = 0x7FF << 52


@dataclass(frozen=True)
class Accumulator:
    """Each tile of K is summed exactly, and the running total is rounded after each tile."""

    type: AccumulatorType = "exact"
    k_tile: int = 16
    bits: int = 32  # of an integer
    overflow: Overflow = "wrap"  # of an integer; a float overflows to inf

    @property
    def name(self) -> str:
        return f"int{self.bits}" if self.type == "int" else self.type

    @property
    def limit_bits(self) -> float:
        """Return log2 of the power of two that is just past its largest value."""
        if self.type == "int":
            return self.bits - 1
        if self.type == "exact":
            return math.inf
        return 16 if self.type == "float16" else 128

    def running_totals(self, x: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the exact total of x [M, K] @ weight.T after each tile, and the total that is held.

        All are float64. An integer accumulator is given whole numbers.
        """
        size = x.shape[1] if self.type == "exact" else self.k_tile
        exact = held = x.new_zeros(len(x), len(weight))
        for x_tile, weight_tile in zip(x.split(size, 1), weight.split(size, 1), strict=True):
            tile = x_tile @ weight_tile.T
            exact = exact + tile
            held = self._hold(tile.add_(held))
            yield exact, held

    def sum(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last total that is held [M, N], and the largest that each had to hold."""
        if self.type == "exact":
            total = x @ weight.T
            return total, total.abs()
        peak = total = x.new_zeros(len(x), len(weight))
        for exact, held in self.running_totals(x, weight):
            peak, total = torch.maximum(peak, exact.abs()), held
        return total, peak

    def _hold(self, total: Tensor) -> Tensor:
        """Round float64 totals to the accumulator's type, in place."""
        if self.type == "exact":
            return total
        if self.type != "int":
            return _round_float(total, torch.finfo(getattr(torch, self.type)))
        half = 2 ** (self.bits - 1)
        if self.overflow == "saturate":
            return total.clamp_(-half, half - 1)
        return total.add_(half).remainder_(2 * half).sub_(half)


def _round_float(values: Tensor, limits: torch.finfo) -> Tensor:
    """Round float64 values to a narrower float in place. torch's cast would round them twice."""
    binade = (values.view(torch.int64) & _FLOAT64_EXPONENT).view(torch.float64)
    # The last bit of this number is worth one step of the narrow type, so adding it rounds.
    shifter = binade.clamp_(limits.tiny, limits.max).mul_(1.5 * 2**52 * limits.eps)
    values.add_(shifter).sub_(shifter)
    low, high = values.aminmax()
    if not -limits.max <= low <= high <= limits.max:
        values.copy_(values.where(values.abs() <= limits.max, values * torch.inf))
    return values
