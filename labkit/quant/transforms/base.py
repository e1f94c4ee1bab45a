"""What a transform is: a change to x and the weight that leaves x @ weight.T as it was.

Each one has a file of its own, and an entry in `TRANSFORMS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from labkit.errors import LabError


@dataclass(frozen=True, eq=False)
class Stats:
    """The extremes of each input channel over the calibration tokens."""

    low: Tensor  # [K] float32
    high: Tensor  # [K]

    @property
    def peak(self) -> Tensor:
        """Return each channel's largest magnitude [K]."""
        return self.high.maximum(-self.low)


def channel_stats(x: Tensor, earlier: Stats | None = None) -> Stats:
    """Find the extremes of each channel of x [..., K], merged with any that came before."""
    rows = x.detach().reshape(-1, x.shape[-1])
    low, high = rows.amin(0).float().cpu(), rows.amax(0).float().cpu()
    if earlier is None:
        return Stats(low, high)
    return Stats(low.minimum(earlier.low), high.maximum(earlier.high))


@dataclass(frozen=True, eq=False)
class FittedTransform:
    """A transform, worked out for one layer. Its functions map rows [..., K] to new rows."""

    activations: Callable[[Tensor], Tensor]
    weight: Callable[[Tensor], Tensor]
    # Gives x's extremes after it from those before. Without it, they take a fresh look at x.
    stats: Callable[[Stats], Stats] | None = None


UNCHANGED = FittedTransform(lambda x: x, lambda weight: weight, lambda stats: stats)


def chained(steps: Sequence[FittedTransform]) -> FittedTransform:
    """Join steps into one. Each is given float32 rows, or float64 ones if they came so."""
    if not steps:
        return UNCHANGED

    def activations(x: Tensor) -> Tensor:
        for step in steps:
            x = step.activations(_widen(x))
        return x

    def weight(rows: Tensor) -> Tensor:
        for step in steps:
            rows = step.weight(_widen(rows))
        return rows

    def stats(found: Stats) -> Stats:
        for step in steps:
            assert step.stats is not None
            found = step.stats(found)
        return found

    return FittedTransform(activations, weight, stats if all(s.stats for s in steps) else None)


@dataclass(frozen=True)
class LayerTransform(ABC):
    """A transform at one setting. Keywords, controls, flags and remedies are made from these."""

    value: float = True  # a switch is True; an amount lies `between` its limits; 0 is off

    keyword: ClassVar[str]  # names the keyword, the setting and the flag, as in "smooth"
    noun: ClassVar[str]  # as in "smoothing"
    participle: ClassVar[str]  # as in "smoothed"
    help: ClassVar[str]
    needs_peaks: ClassVar[bool] = False  # or else `fit` may be given None for them
    exportable: ClassVar[bool] = False
    # These are for a transform that has an amount. Without `between`, it is a switch.
    between: ClassVar[tuple[float, float] | None] = None
    symbol: ClassVar[str] = "amount"
    usual: ClassVar[float] = True

    def __post_init__(self) -> None:
        if self.between and not self.between[0] <= self.value <= self.between[1]:
            low, high = self.between
            raise LabError(f"{self.keyword} is {self.value}, but must lie in {low:g}..{high:g}.")

    @abstractmethod
    def fit(self, x_peak: Tensor | None, weight_peak: Tensor | None) -> FittedTransform:
        """Work it out for a layer, from the peak of each input channel [K] as it was given."""

    @classmethod
    def off(cls) -> float:
        """Return the value of the keyword that turns it off."""
        return 0.0 if cls.between else False

    @classmethod
    def amounts(cls, steps: int) -> list[float]:
        """List values from one limit to the other, in equal steps. A switch has its two."""
        if cls.between is None:
            return [False, True]
        low, high = cls.between
        return [low + (high - low) * step / steps for step in range(steps + 1)]

    @property
    def amount_text(self) -> str:
        """Return the words that follow its name and give its amount. A switch has none."""
        return f" at {self.symbol} = {self.value:g}" if self.between else ""


def _widen(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
