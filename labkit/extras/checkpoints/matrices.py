"""Whether a stored matrix is an expected one, but for rounding; and if not, how it differs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.quant.quantized_linear import QuantizedLinear

# A row or column may be off by a share of its length, and by some steps in RMS. Rounding to the
# nearest code leaves 0.29 steps. GPTQ leaves more, most of all in a few columns.
_ROW_SLACK, _ROW_STEPS = 0.15, 1.0
_COLUMN_SLACK, _COLUMN_STEPS = 0.5, 6.0
_LEAST_COSINE = 0.4  # where steps are as large as the weights, any codes lie within one
_SCALE_SLACK = 1.25  # clipping, and a search for the best scale, shrink a weight by less
_SAME_SIGNS = 0.8  # a correlation; unrelated matrices have 0
REARRANGED: dict[str, Callable[[Tensor], Tensor]] = {
    "Its columns are reversed.": lambda w: w.flip(1),
    "Its rows are reversed.": lambda w: w.flip(0),
    "It is transposed.": lambda w: w.T.reshape(w.shape),
    "Its rows are swapped in pairs, as by a wrong order of nibbles.": lambda w: _in_pairs(w),
    "Its columns are swapped in pairs, as by a wrong order of nibbles.": lambda w: _in_pairs(w.T).T,
    "Its signs are flipped.": lambda w: -w,
}


@dataclass(frozen=True, eq=False)
class Stored:
    values: Tensor  # [N, K]
    step: Tensor  # between codes; it broadcasts to the values, and is 0 for a float matrix

    @staticmethod
    def of(layer: QuantizedLinear) -> "Stored":
        return Stored(layer.meant_weight().float(), layer.weight.spread(layer.weight.scale).abs())

    def wrong_rows(self, expected: Tensor) -> Tensor:
        lengths, steps = expected.norm(dim=1), self.step.expand_as(expected).norm(dim=1)
        # A scale that is too large makes large steps too, which must not excuse it.
        allowed = _ROW_SLACK * lengths + torch.minimum(_ROW_STEPS * steps, 2 * lengths)
        return ~((self.values - expected).norm(dim=1) <= allowed)

    def wrong_columns(self, expected: Tensor) -> Tensor:
        lengths, steps = expected.norm(dim=0), self.step.expand(len(expected), -1).norm(dim=0)
        rounding = (30 * lengths).clamp(steps, _COLUMN_STEPS * steps)
        return ~((self.values - expected).norm(dim=0) <= _COLUMN_SLACK * lengths + rounding)

    def fits(self, expected: Tensor) -> bool:
        least = _LEAST_COSINE * self.values.norm() * expected.norm()
        return bool((self.values * expected).sum() >= least) and not (
            self.wrong_rows(expected).any()
            or self.wrong_columns(expected).any()
            or self._is_rescaled(expected)
        )

    def _is_rescaled(self, expected: Tensor) -> bool:
        """Find a wrong scale that coarse steps would hide.

        Regressing each matrix on the other gives two factors, and the true one lies between them.
        """
        products = (self.values * expected).sum(1)
        least = (products / expected.square().sum(1)).nanmedian()
        most = (self.values.square().sum(1) / products).nanmedian()
        return bool(least > _SCALE_SLACK or most < 1 / _SCALE_SLACK)

    def row_factors(self, expected: Tensor) -> Tensor:
        """[N], by least squares, and without their signs. A row of zeros gets 1."""
        energies = expected.square().sum(1)
        return ((self.values * expected).sum(1).abs() / energies).where(energies > 0, 1.0)

    def column_factors(self, expected: Tensor) -> Tensor:
        return Stored(self.values.T, self.step.T).row_factors(expected.T)

    def has_signs_of(self, other: Tensor) -> bool:
        """No positive factor on a row or a column changes this."""
        if other.shape != self.values.shape:
            return False
        products = self.values.sign() * other.sign()
        return bool(products.sum() > _SAME_SIGNS * products.count_nonzero())


def common_factor(factors: Tensor) -> float | None:
    """Their median, if nearly all lie within a fifth of it."""
    middle = factors.median()
    return (
        float(middle) if ((factors - middle).abs() <= 0.2 * middle).float().mean() > 0.9 else None
    )


def is_near_one(factor: float) -> bool:
    return abs(factor - 1) < 0.1


def explains(factor: float, ratio: float) -> bool:
    """Whether a ratio that should be 1 comes nearer to that without the factor."""
    return factor > 0 and ratio > 0 and abs(math.log(ratio / factor)) < abs(math.log(ratio))


def relative_error(values: Tensor, expected: Tensor) -> float:
    error = (values - expected).norm()
    return float((error / expected.norm()).nan_to_num(torch.inf, torch.inf)) if error else 0.0


def times(factor: float) -> str:
    if factor < 1e-5:
        return "zero, or nearly"
    size, way = (factor, "large") if factor > 1 else (1 / factor, "small")
    return f"about {size:,.{0 if size >= 10 else 1}f} times too {way}"


def _in_pairs(rows: Tensor) -> Tensor:
    return rows[(torch.arange(len(rows)) ^ 1).clamp(max=len(rows) - 1)]
