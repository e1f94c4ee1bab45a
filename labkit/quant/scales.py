"""The rules by which a range of values becomes a scale: real = (code - zero_point) * scale."""

import torch
from torch import Tensor

from labkit.ascend.formats.records import INT8, Format, Rounding
from labkit.ascend.formats.rounding import round_to_values
from labkit.quant.distribution import Distribution
from labkit.quant.transforms.base import Stats

SMALLEST_SCALE = 2.0**-126  # float32's smallest normal number


def row_peaks(x: Tensor) -> Tensor:
    """Find the largest magnitude in each row of x [..., K], in float32, without a copy of x."""
    return torch.maximum(-x.amin(-1), x.amax(-1)).float()


def onto_grid(ratio: Tensor, fmt: Format, rounding: Rounding | None = None) -> Tensor:
    """Return the float32 value of the code that each ratio gets."""
    return round_to_values(
        ratio if fmt.is_integer else ratio.float(), fmt, rounding or fmt.rounding
    )


def row_squares(x: Tensor, peak: Tensor) -> Tensor:
    """Sum each row's squares, as float64. `peak` tells whether float32 can hold the squares."""
    wide = x if 1e-12 < float(peak.amax()) < 1e15 else x.double()
    return torch.linalg.vector_norm(wide, dim=1).double().square()


def symmetric_scale(peak: Tensor, fmt: Format, top: float | None = None) -> Tensor:
    """Return the scale, in peak's dtype, that puts it on `top` or on the format's largest value.

    A peak of 0 gives a scale of 0.
    """
    return peak / (top or fmt.max)


def symmetric_multiplier(peak: Tensor, fmt: Format) -> Tensor:
    """Return what takes `peak` to the largest value. It rounds differently from 1 / scale."""
    return fmt.max / peak


def affine_scale(low: Tensor, high: Tensor, fmt: Format) -> tuple[Tensor, Tensor]:
    """Return the scale and whole zero point, in low's dtype, that spread a range over every code.

    The range is widened to take in zero. An empty one gives 0 for both.
    """
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = (high - low) / (fmt.max - fmt.min)
    zero_point = (-low / scale).round() + fmt.min
    return scale, zero_point.where(scale > 0, 0.0)


def mx_scale(peak: Tensor, fmt: Format) -> Tensor:
    """Apply the MX rule, which may clip: the peak's exponent, less the format's largest."""
    peak_exponent = torch.frexp(peak).exponent - 1  # frexp's mantissa is in [0.5, 1)
    return torch.exp2((peak_exponent - fmt.max_exponent).float()).clamp(min=SMALLEST_SCALE)


def static_scale(
    stats: Stats, dtype: torch.dtype, clip: float = 1.0, asymmetric: bool = False
) -> tuple[Tensor, Tensor]:
    """Find input_scale and input_offset for int8, float32 [1], as msModelSlim's min-max does.

    The scale covers the share `clip` of the range, and is rounded to the model's `dtype`.
    """
    if asymmetric:
        step, offset = affine_scale(stats.low.min().double(), stats.high.max().double(), INT8)
    else:
        step, offset = symmetric_scale(stats.peak.max().double(), INT8), torch.zeros(())
    step = step * clip
    # The floor keeps the reciprocal finite in the model's dtype.
    scale = step.where(step != 0, 1.0).clamp(min=torch.finfo(dtype).tiny).float()
    return scale.to(dtype).float().reshape(1), offset.float().reshape(1)


def clipped_scale(
    values: Distribution, fmt: Format, kept: Tensor, *, symmetric: bool, top: float | None
) -> tuple[Tensor, Tensor]:
    """Return the float32 scale and whole zero point that keep each fraction `kept` of the range."""
    low, high = values.extremes
    if symmetric or not fmt.is_integer or low == high:
        scale = symmetric_scale(kept.double() * (values.peak or 1.0), fmt, top).float()
        return scale.clamp(min=SMALLEST_SCALE), torch.zeros_like(scale)
    # Both ends shrink towards zero, so the zero point is the same for every fraction.
    steps = fmt.max - fmt.min
    zero_point = fmt.min + round(-low / (high - low) * steps)
    scale = (kept.double() * (high - low) / steps).float().clamp(min=SMALLEST_SCALE)
    return scale, torch.full_like(scale, zero_point)


def stored_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the float32 value of a scale once it is held in `dtype`, kept positive and finite."""
    limits = torch.finfo(dtype)
    smallest_subnormal = limits.tiny * limits.eps
    return scale.clamp(smallest_subnormal, limits.max).to(dtype).float()
