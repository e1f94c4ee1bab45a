"""Whether a stored tensor is an expected one but for rounding, and if not, what is wrong."""

import math
from collections.abc import Callable, Iterable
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
_REARRANGED: dict[str, Callable[[Tensor], Tensor]] = {
    "Its columns are reversed.": lambda w: w.flip(1),
    "Its rows are reversed.": lambda w: w.flip(0),
    "It is transposed.": lambda w: w.T.reshape(w.shape),
    "Its rows are swapped in pairs, as by a wrong order of nibbles.": lambda w: _in_pairs(w),
    "Its columns are swapped in pairs, as by a wrong order of nibbles.": lambda w: _in_pairs(w.T).T,
    "Its signs are flipped.": lambda w: -w,
}

# The least and most that a scale may be, over what this text needs; it was calibrated on another.
# Between prose and code, SmolLM2-135M's peaks differ by up to 2.1 times for an input, and by 1.2
# for the median channel of a cache.
_INPUT_LEEWAY, _CACHE_LEEWAY = (1 / 4, 8), (1 / 2.5, 4)
# A few tokens, which may be all that an expert gets, show little of its range.
_FEW_TOKENS, _FEW_TOKENS_LEEWAY = 32, 4
_TOP_CODE = 127


@dataclass(frozen=True, eq=False)
class CheckedMatrix:
    """A weight as a checkpoint holds it, and how far rounding may have moved it."""

    values: Tensor  # [N, K]
    step: Tensor  # between codes; it broadcasts to the values, and is 0 for a float matrix

    @staticmethod
    def of(layer: QuantizedLinear) -> "CheckedMatrix":
        """Return the float32 weight that a quantized layer stands for."""
        return CheckedMatrix(
            layer.meant_weight().float(), layer.weight.spread(layer.weight.scale).abs()
        )

    def wrong_rows(self, expected: Tensor) -> Tensor:
        """Mark the rows [N] that are further from `expected` than rounding explains."""
        lengths, steps = expected.norm(dim=1), self.step.expand_as(expected).norm(dim=1)
        # A scale that is too large makes large steps too, which must not excuse it.
        allowed = _ROW_SLACK * lengths + torch.minimum(_ROW_STEPS * steps, 2 * lengths)
        return ~((self.values - expected).norm(dim=1) <= allowed)

    def wrong_columns(self, expected: Tensor) -> Tensor:
        """Mark the columns [K] that are further from `expected` than rounding explains."""
        lengths, steps = expected.norm(dim=0), self.step.expand(len(expected), -1).norm(dim=0)
        rounding = (30 * lengths).clamp(steps, _COLUMN_STEPS * steps)
        return ~((self.values - expected).norm(dim=0) <= _COLUMN_SLACK * lengths + rounding)

    def fits(self, expected: Tensor) -> bool:
        """Say whether it is `expected` [N, K], but for rounding."""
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
        """Fit an unsigned factor [N] to each row by least squares. A row of zeros gets 1."""
        energies = expected.square().sum(1)
        return ((self.values * expected).sum(1).abs() / energies).where(energies > 0, 1.0)

    def column_factors(self, expected: Tensor) -> Tensor:
        """Fit an unsigned factor [K] to each column in the same way."""
        return CheckedMatrix(self.values.T, self.step.T).row_factors(expected.T)

    def has_signs_of(self, other: Tensor) -> bool:
        """Say whether their signs agree, which no factor on a row or a column changes."""
        if other.shape != self.values.shape:
            return False
        products = self.values.sign() * other.sign()
        return bool(products.sum() > _SAME_SIGNS * products.count_nonzero())


def common_factor(factors: Tensor) -> float | None:
    """Return the median of the factors, if nearly all lie within a fifth of it."""
    middle = factors.median()
    return (
        float(middle) if ((factors - middle).abs() <= 0.2 * middle).float().mean() > 0.9 else None
    )


def is_near_one(factor: float) -> bool:
    """Say whether a factor is too near 1 to be named as a fault."""
    return abs(factor - 1) < 0.1


def explains(factor: float, ratio: float) -> bool:
    """Say whether a ratio that should be 1 comes nearer to that without the factor."""
    return factor > 0 and ratio > 0 and abs(math.log(ratio / factor)) < abs(math.log(ratio))


def relative_error(values: Tensor, expected: Tensor) -> float:
    """Return the error's norm over that of `expected`, and inf for NaN."""
    error = (values - expected).norm()
    return float((error / expected.norm()).nan_to_num(torch.inf, torch.inf)) if error else 0.0


def times(factor: float) -> str:
    """Put a factor into words, such as "about 30 times too small"."""
    if factor < 1e-5:
        return "zero, or nearly"
    size, way = (factor, "large") if factor > 1 else (1 / factor, "small")
    return f"about {size:,.{0 if size >= 10 else 1}f} times too {way}"


def _in_pairs(rows: Tensor) -> Tensor:
    return rows[(torch.arange(len(rows)) ^ 1).clamp(max=len(rows) - 1)]


@dataclass(frozen=True)
class Fault:
    """What is wrong with one tensor, and how badly."""

    message: str
    error: float  # roughly, as a share of the tensor's own size
    unexplained: bool = False  # the weight has nothing in common with the float one


def of_weight(
    stored: CheckedMatrix, expected: Tensor, lookalikes: Callable[[], Iterable[tuple[str, Tensor]]]
) -> Fault:
    """Name the fault of a matrix that is not the expected one with other scales."""
    error = relative_error(stored.values, expected)
    if not stored.values.isfinite().all():
        return Fault("Its weight or scales hold NaN or inf.", math.inf)
    if not stored.values.any():
        return Fault("Its weight is all zeros.", error)
    if stored.has_signs_of(expected):
        rows, columns = stored.wrong_rows(expected), stored.wrong_columns(expected)
        by_column = columns.any() and not 0 < rows.float().mean() < columns.float().mean()
        wrong, kind = (columns, "columns") if by_column else (rows, "rows")
        return Fault(f"Its weight is wrong in {_some(wrong, kind)}.", error)
    for message, rearrange in _REARRANGED.items():
        if stored.has_signs_of(rearrange(expected)):
            return Fault(message, error)
    for name, weight in lookalikes():
        if stored.has_signs_of(weight):
            return Fault(f"It holds the weight of {name}.", error)
    return Fault("Its weight is not the float layer's, at any scale.", error, unexplained=True)


def of_scale(layer: QuantizedLinear | None, factors: Tensor, fill: float | None) -> Fault:
    """Name the fault of a layer whose rows are the expected ones times `factors` [N]."""
    is_folded = bool(layer and layer.static and layer.static.deq_scale is not None)
    part = "deq_scale" if is_folded else "weight_scale" if layer else "weight"
    error = float((factors - 1).square().mean().sqrt())
    factor = common_factor(factors)
    if factor is None or is_near_one(factor):
        logs = factors.log().abs()
        rows, worst = (
            _some(logs >= logs.max().clamp(max=0.2), "rows"),
            float(factors[logs.argmax()]),
        )
        return Fault(f"Its {part} is wrong in {rows}; the worst is {times(worst)}.", error)
    # The weight that a static layer stands for goes as deq_scale over input_scale.
    if is_folded and fill and explains(factor, fill):
        return Fault(f"Its input_scale is {times(1 / factor)}.", error)
    return Fault(f"Its {part} is {times(factor)}.", error)


def input_fill(layer: QuantizedLinear | None, peaks: Tensor) -> float | None:
    """Return the share of a static layer's range that an input with `peaks` [K] takes."""
    if layer is None or layer.static is None:
        return None
    reach = layer.static.input_scale * (_TOP_CODE + layer.static.input_offset.abs())
    return float(peaks.max() / reach.abs())


def of_input_scale(fill: float | None, tokens: int) -> Fault | None:
    """Find an input_scale that does not suit an input with this `fill` of its range."""
    return _of_range("input_scale", 1 / fill, _INPUT_LEEWAY, tokens) if fill else None


def of_bias(bias: Tensor, expected: Tensor, output_rms: Tensor) -> Fault | None:
    """Find a bias [N] that is wrong by much, for the size of the layer's output."""
    difference = (bias - expected).abs()
    wrong = ~(difference <= 0.25 * output_rms + 0.05 * expected.abs())
    if not wrong.any():
        return None
    error = float((difference / output_rms).square().mean().sqrt().nan_to_num(math.inf, math.inf))
    return Fault(f"The bias that it adds is wrong in {_some(wrong, 'outputs')}.", error)


def of_cache(scale: Tensor, peaks: Tensor, tokens: int) -> Fault | None:
    """Find a KV cache's scale that does not suit the peak of each channel."""
    if not (scale.isfinite() & (scale > 0)).all():
        return Fault("Its kv_cache_scale is not all positive and finite.", math.inf)
    needed = (peaks.max() if scale.numel() == 1 else peaks) / _TOP_CODE
    return _of_range("kv_cache_scale", float((scale / needed).median()), _CACHE_LEEWAY, tokens)


def _of_range(part: str, factor: float, leeway: tuple[float, float], tokens: int) -> Fault | None:
    """Judge a scale that is `factor` times what so many tokens need."""
    least, most = leeway
    if tokens < _FEW_TOKENS:
        most *= _FEW_TOKENS_LEEWAY
    if least < factor < most:
        return None
    return Fault(f"Its {part} is {times(factor)} for the activations of this text.", 1.0)


def of_tensor(values: Tensor, expected: Tensor) -> Fault | None:
    """Find more than a 16-bit rounding in a tensor that is neither quantized nor smoothed."""
    error = relative_error(values, expected)
    if error < 0.02:
        return None
    if not values.isfinite().all():
        return Fault("It holds NaN or inf.", error)
    if not expected.any():
        return Fault("The float model's is all zeros, and this is not.", error)
    factor = float(values.norm() / expected.norm())
    if math.isfinite(factor) and relative_error(values, expected * factor) < 0.02:
        return Fault(f"It is {times(factor)}.", error)
    return Fault(f"It differs from the float model's by {error:.0%} of its size.", error)


def _some(wrong: Tensor, kind: str) -> str:
    return (
        f"{int(wrong.sum()):,} of {len(wrong):,} {kind}, the first at {int(wrong.int().argmax())}"
    )
