"""The vector unit: scale values and turn them into codes.

Order of arithmetic is behaviour. x / s and x * (1 / s) give different codes, and torch
evaluates `number / tensor` as a reciprocal and a product, so true quotients use `quotient`.
"""

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.formats.packing import pack_nibbles
from labkit.ascend.formats.records import HIF8, INT4, Format
from labkit.ascend.formats.rounding import encode, narrow, round_whole
from labkit.ascend.formats.scales import store_scale
from labkit.ascend.operator import Freedom


def quotient(top: Tensor | float, bottom: Tensor | float) -> Tensor:
    """One correctly rounded float32 division."""
    return torch.div(*(torch.as_tensor(side, dtype=torch.float32) for side in (top, bottom)))


def divide(values: Tensor, step: Tensor, habits: Habits) -> Tensor:
    ratio = values / step
    if habits.ulp_error:
        return nudge(ratio, ratio.double() * step.double() != values, habits.ulp_error)
    return ratio


def nudge(value: Tensor, where: Tensor, direction: int) -> Tensor:
    """Move the chosen finite values to the next float32 above or below."""
    moved = value.nextafter(value.new_tensor(direction * torch.inf))
    return torch.where(where & value.isfinite(), moved, value)


def division_freedom(chip: Chip) -> Freedom:
    reason = "an inexact vector division may be off by 1 ulp"
    return Freedom(reason, ({"ulp_error": -1}, {"ulp_error": 1}), documented=chip.family == "950")


def factor(value: Tensor, habits: Habits) -> Tensor:
    """A scale or multiplier, as the kernel holds it."""
    if habits.scale_type == "fp16":
        return narrow(value, torch.float16, saturate=habits.saturates).float()
    return store_scale(value, habits.scale_type)


def to_steps(values: Tensor, step: Tensor, habits: Habits) -> Tensor:
    """values / step, by this kernel's route."""
    if habits.scaling in ("divide", "unit"):  # "unit" needs the peak; without one, it divides
        return habits.hold("product", divide(values, factor(step, habits), habits))
    multiplier = step if habits.scaling == "inverted" else step.reciprocal()
    return habits.hold("product", values * factor(multiplier, habits))


def shift(ratio: Tensor, zero_point: Tensor, habits: Habits) -> Tensor:
    if habits.late_offset:
        ratio = round_whole(ratio, habits.rounding)
    return habits.hold("shifted", ratio + zero_point)


def top_value(fmt: Format, dst_type_max: float) -> float:
    """What a dynamic quantizer takes the peak to. Only HiFloat8 heeds dst_type_max."""
    if fmt is HIF8 and dst_type_max:
        return dst_type_max
    return fmt.max


def peak_step(peak: Tensor, top: float, habits: Habits) -> Tensor:
    """The step that takes `peak` to the code `top`."""
    if habits.step_rule == "reciprocal":
        return peak * (1 / top)
    if habits.step_rule == "inverse-multiplier":
        return quotient(top, peak).reciprocal()
    return quotient(peak, top)


def peak_multiplier(peak: Tensor, top: float, habits: Habits) -> Tensor | None:
    """top / peak, for kernels that multiply by that and never use the step."""
    if habits.scaling == "multiplier":
        return quotient(top, peak)
    if habits.scaling == "peak-reciprocal":
        return peak.reciprocal() * top
    return None


def to_codes(ratio: Tensor, fmt: Format, habits: Habits, *, in_range: bool = False) -> Tensor:
    if habits.wraps and fmt.is_integer:
        whole = round_whole(ratio, habits.rounding).double().nan_to_num(0.0, 0.0, 0.0)
        return ((whole - fmt.min) % 2**fmt.bits + fmt.min).to(fmt.storage)
    codes = encode(ratio, fmt, habits.rounding, in_range=in_range)
    if habits.narrow_range and fmt.is_integer and fmt.min < 0:
        return codes.clamp(min=-int(fmt.max))
    return codes


def to_float(value: Tensor, dtype: torch.dtype, habits: Habits) -> Tensor:
    return narrow(value, dtype, habits.rounding, saturate=habits.saturates)


def packed(codes: Tensor, fmt: Format) -> Tensor:
    """Codes as operators return them: int4 eight to an int32, fp4 two to a byte."""
    if fmt.bits != 4:
        return codes
    return pack_nibbles(codes, torch.int32 if fmt is INT4 else torch.uint8)
