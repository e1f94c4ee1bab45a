"""The vector unit: scale values and turn them into codes.

Order of arithmetic is behaviour. x / s and x * (1 / s) give different codes, and torch
evaluates `number / tensor` as a reciprocal and a product, so true quotients use `quotient`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.formats.packing import pack_nibbles
from labkit.ascend.formats.records import HIF8, INT4, Format
from labkit.ascend.formats.rounding import encode, narrow, round_whole
from labkit.ascend.formats.scales import store_scale
from labkit.ascend.operator import Freedom

# Between these peaks, neither a scale nor its reciprocal overflows or is subnormal.
_ORDINARY_PEAKS = (1e-30, 1e30)


class PeakQuantized(NamedTuple):
    codes: Tensor  # shaped like the values, one code to an element
    scale: Tensor  # float32, shaped like the peak
    ratio: Tensor  # float32: the scaled values, which round to the codes; scratch unless kept


def quantize_by_peak(
    values: Tensor,
    fmt: Format,
    habits: Habits,
    *,
    peak: Tensor | None = None,
    top: float | None = None,
    min_multiplier: float = 0.0,
    keep_ratio: bool = True,
) -> PeakQuantized:
    """Scale float values [..., K] so that each row's peak lands on `top`, and round them.

    `top` is the format's largest value unless given. A float32 `peak` that broadcasts against the
    values replaces each row's own [..., 1], and what lies beyond it clips. So does what
    `min_multiplier`, a floor on top / peak, takes past the top. A peak of 0 gives all zeros.
    Without `keep_ratio`, rounding may overwrite the ratio, which is faster.
    """
    top, wide = top or fmt.max, values.float()
    may_clip = peak is not None or min_multiplier > 0 or top > fmt.max
    if peak is None:
        peak = row_peak(wide)
    scale = peak_step(peak, top, habits)
    if min_multiplier > 0:
        capped = scale.minimum(quotient(1.0, min_multiplier))
        scale = capped if habits.caps_infinite_scale else capped.where(scale.isfinite(), scale)

    spare = None if wide is values else wide  # a copy of our own, which saves making a second
    if habits.scaling == "unit":
        ratio = habits.hold("product", habits.hold("product", wide / peak) * top)
    elif habits.scaling in ("multiplier", "peak-reciprocal"):
        divides = habits.scaling == "multiplier"
        multiplier = quotient(top, peak) if divides else peak.reciprocal() * top
        multiplier = factor(multiplier.clamp(min=min_multiplier), habits)
        ratio = habits.hold("product", torch.mul(wide, multiplier, out=spare))
    else:
        ratio = to_steps(wide, scale, habits, out=spare)

    in_range = (
        not may_clip and habits.scales_in_float32 and peak.clamp(*_ORDINARY_PEAKS).equal(peak)
    )
    held = habits.hold("shifted", ratio)
    codes = to_codes(held, fmt, habits, in_range=in_range, overwrite=not keep_ratio)
    return PeakQuantized(codes, scale, ratio)


def row_peak(wide: Tensor) -> Tensor:
    """Return the largest magnitude [..., 1] in each row of float32 values, or NaN."""
    return torch.maximum(wide.amin(-1, keepdim=True).abs(), wide.amax(-1, keepdim=True).abs())


def quotient(top: Tensor | float, bottom: Tensor | float) -> Tensor:
    """Divide in float32, with one correct rounding."""
    return torch.div(*(torch.as_tensor(side, dtype=torch.float32) for side in (top, bottom)))


def _divide(values: Tensor, step: Tensor, habits: Habits, out: Tensor | None) -> Tensor:
    if not habits.ulp_error:
        return torch.div(values, step, out=out)
    ratio = values / step
    return nudge(ratio, ratio.double() * step.double() != values, habits.ulp_error)


def nudge(value: Tensor, where: Tensor, direction: int) -> Tensor:
    """Move the chosen finite values to the next float32 above or below."""
    moved = value.nextafter(value.new_tensor(direction * torch.inf))
    return torch.where(where & value.isfinite(), moved, value)


def division_freedom(chip: Chip) -> Freedom:
    """Return the freedom of the vector unit's division, which only 950 documents."""
    reason = "an inexact vector division may be off by 1 ulp"
    return Freedom(reason, ({"ulp_error": -1}, {"ulp_error": 1}), documented=chip.family == "950")


def factor(value: Tensor, habits: Habits) -> Tensor:
    """Return a scale or multiplier, as the kernel holds it."""
    if habits.scale_type == "fp16":
        return narrow(value, torch.float16, saturate=habits.saturates).float()
    return store_scale(value, habits.scale_type)


def to_steps(values: Tensor, step: Tensor, habits: Habits, *, out: Tensor | None = None) -> Tensor:
    """Return float32 values / step, by this kernel's route. `out` is a buffer that it may fill."""
    if habits.scaling in ("divide", "unit"):  # "unit" needs the peak; without one, it divides
        return habits.hold("product", _divide(values, factor(step, habits), habits, out))
    multiplier = step if habits.scaling == "inverted" else step.reciprocal()
    return habits.hold("product", torch.mul(values, factor(multiplier, habits), out=out))


def shift(ratio: Tensor, zero_point: Tensor, habits: Habits) -> Tensor:
    """Add a zero point to scaled float32 values, before rounding unless the kernel does it late."""
    if habits.late_offset:
        ratio = round_whole(ratio, habits.rounding)
    return habits.hold("shifted", ratio + zero_point)


def top_value(fmt: Format, dst_type_max: float) -> float:
    """Return what a dynamic quantizer takes the peak to. Only HiFloat8 heeds dst_type_max."""
    if fmt is HIF8 and dst_type_max:
        return dst_type_max
    return fmt.max


def peak_step(peak: Tensor, top: float, habits: Habits) -> Tensor:
    """Return the step that takes `peak` to the code `top`."""
    if habits.step_rule == "reciprocal":
        return peak * (1 / top)
    if habits.step_rule == "inverse-multiplier":
        return quotient(top, peak).reciprocal()
    return quotient(peak, top)


def to_codes(
    ratio: Tensor, fmt: Format, habits: Habits, *, in_range: bool = False, overwrite: bool = False
) -> Tensor:
    """Round scaled values to one code each, by this kernel's habits. The flags are `encode`'s."""
    if habits.wraps and fmt.is_integer:
        whole = round_whole(ratio, habits.rounding).double().nan_to_num(0.0, 0.0, 0.0)
        return ((whole - fmt.min) % 2**fmt.bits + fmt.min).to(fmt.storage)
    codes = encode(ratio, fmt, habits.rounding, in_range=in_range, overwrite=overwrite)
    if habits.narrow_range and fmt.is_integer and fmt.min < 0:
        return codes.clamp(min=-int(fmt.max))
    return codes


def to_float(value: Tensor, dtype: torch.dtype, habits: Habits) -> Tensor:
    """Cast float32 values to `dtype`, rounding and saturating as this kernel does."""
    return narrow(value, dtype, habits.rounding, saturate=habits.saturates)


def packed(codes: Tensor, fmt: Format) -> Tensor:
    """Pack codes as operators return them: int4 eight to an int32, fp4 two to a byte."""
    if fmt.bits != 4:
        return codes
    return pack_nibbles(codes, torch.int32 if fmt is INT4 else torch.uint8)
