"""Say what is wrong with a layer that does not fit the float one."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor

from labkit.extras.checkpoints.matrices import (
    REARRANGED,
    Stored,
    common_factor,
    explains,
    is_near_one,
    relative_error,
    times,
)
from labkit.quant.quantized_linear import QuantizedLinear

# The least and most that a scale may be, over what this text needs; it was calibrated on another.
# Between prose and code, SmolLM2-135M's peaks differ by up to 2.1 times for an input, and by 1.2
# for the median channel of a cache.
_INPUT_LEEWAY, _CACHE_LEEWAY = (1 / 4, 8), (1 / 2.5, 4)
# A few tokens, which may be all that an expert gets, show little of its range.
_FEW_TOKENS, _FEW_TOKENS_LEEWAY = 32, 4
_TOP_CODE = 127


@dataclass(frozen=True)
class Fault:
    message: str
    error: float  # roughly, as a share of the tensor's own size
    unexplained: bool = False  # the weight has nothing in common with the float one


def of_weight(
    stored: Stored, expected: Tensor, lookalikes: Callable[[], Iterable[tuple[str, Tensor]]]
) -> Fault:
    """For a matrix that is not the expected one with other scales."""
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
    for message, rearrange in REARRANGED.items():
        if stored.has_signs_of(rearrange(expected)):
            return Fault(message, error)
    for name, weight in lookalikes():
        if stored.has_signs_of(weight):
            return Fault(f"It holds the weight of {name}.", error)
    return Fault("Its weight is not the float layer's, at any scale.", error, unexplained=True)


def of_scale(layer: QuantizedLinear | None, factors: Tensor, fill: float | None) -> Fault:
    """For a layer whose rows are the expected ones times these factors."""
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
    """The share of a static layer's range that its input takes."""
    if layer is None or layer.static is None:
        return None
    reach = layer.static.input_scale * (_TOP_CODE + layer.static.input_offset.abs())
    return float(peaks.max() / reach.abs())


def of_input_scale(fill: float | None, tokens: int) -> Fault | None:
    return _of_range("input_scale", 1 / fill, _INPUT_LEEWAY, tokens) if fill else None


def of_bias(bias: Tensor, expected: Tensor, output_rms: Tensor) -> Fault | None:
    difference = (bias - expected).abs()
    wrong = ~(difference <= 0.25 * output_rms + 0.05 * expected.abs())
    if not wrong.any():
        return None
    error = float((difference / output_rms).square().mean().sqrt().nan_to_num(math.inf, math.inf))
    return Fault(f"The bias that it adds is wrong in {_some(wrong, 'outputs')}.", error)


def of_cache(scale: Tensor, peaks: Tensor, tokens: int) -> Fault | None:
    """From the peak of each channel of keys or values."""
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
    """For what is neither quantized nor smoothed, and so can differ only by a 16-bit rounding."""
    error = relative_error(values, expected)
    if error < 0.02:
        return None
    factor = float(values.norm() / expected.norm())
    if math.isfinite(factor) and relative_error(values, expected * factor) < 0.02:
        return Fault(f"It is {times(factor)}.", error)
    return Fault(f"It differs from the float model's by {error:.0%} of its size.", error)


def _some(wrong: Tensor, kind: str) -> str:
    return (
        f"{int(wrong.sum()):,} of {len(wrong):,} {kind}, the first at {int(wrong.int().argmax())}"
    )
