"""The accumulator of a matmul: the type that holds a running total, and how often it is rounded."""

import math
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

    def sum(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last total [M, N] of x [M, K] @ weight.T, and the largest that each needed.

        All are float64. An integer accumulator is given whole numbers. A float one that overflows
        gives inf.
        """
        if self.type == "exact":
            total = x @ weight.T
            return total, total.abs()
        total, peak, scratch = x.new_zeros(3, len(x), len(weight))
        half = 2 ** (self.bits - 1)
        saturates = self.type == "int" and self.overflow == "saturate"
        saturated = torch.zeros_like(total)
        limits = None if self.type == "int" else torch.finfo(getattr(torch, self.type))
        tiles = zip(x.split(self.k_tile, 1), weight.T.split(self.k_tile), strict=True)
        for x_tile, weight_tile in tiles:
            total.add_(torch.mm(x_tile, weight_tile, out=scratch))
            if saturates:
                saturated.add_(scratch).clamp_(-half, half - 1)
            elif limits:
                _round_float(total, limits, scratch)
            torch.maximum(peak, torch.abs(total, out=scratch), out=peak)
        if limits:
            return total.masked_fill_(peak > limits.max, torch.inf), peak
        # Wrapping after each tile comes to the same as wrapping once.
        return saturated if saturates else total.add_(half).remainder_(2 * half).sub_(half), peak


def _round_float(values: Tensor, limits: torch.finfo, scratch: Tensor) -> None:
    """Round float64 values to a narrower float in place. torch's cast would round them twice."""
    torch.bitwise_and(values.view(torch.int64), _FLOAT64_EXPONENT, out=scratch.view(torch.int64))
    binade = scratch.clamp_(min=limits.tiny)
    # At this multiple of its binade, a float64's last bit is one step of the narrow type.
    shift = 1.5 * 2**52 * limits.eps
    values.add_(binade, alpha=shift).sub_(binade, alpha=shift)
