"""Granularity and calibration: which values share a scale, and how that scale is chosen."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.records import Format, Rounding
from labkit.ascend.formats.rounding import decode, encode, round_whole
from labkit.quant.scales import SMALLEST_SCALE, row_peaks, symmetric_scale

Calibration = Literal["min-max", "percentile", "mse"]
# The fractions of a block's peak that MSE calibration tries.
MSE_CANDIDATES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Sets of values that each share one scale."""

    values: Tensor  # [B, size] float32, edge blocks padded with zeros
    sizes: Tensor  # [B] values that are not padding

    @cached_property
    def peak(self) -> Tensor:
        return row_peaks(self.values)

    @cached_property
    def magnitudes(self) -> Tensor:
        """[B, size], ascending."""
        return torch.from_numpy(np.sort(self.values.abs().numpy(), axis=1))


def calibrate(blocks: Blocks, fmt: Format, method: Calibration, percent: float) -> Tensor:
    """A symmetric float32 scale [B] for each block."""
    if method == "percentile":
        beyond = (blocks.sizes.double() * (100 - percent) / 100).long()
        position = blocks.values.shape[1] - 1 - beyond
        threshold = blocks.magnitudes.gather(1, position[:, None])[:, 0]
        return _scale(threshold.where(threshold > 0, blocks.peak), fmt)
    if method == "min-max":
        return _scale(blocks.peak, fmt)
    scales = torch.stack([_scale(blocks.peak * kept, fmt) for kept in MSE_CANDIDATES])
    errors = [_squared_error(blocks, scale, fmt) for scale in scales]
    best = torch.stack(errors, dim=1).argmin(1)
    return scales[best, torch.arange(len(best))]


def round_trip(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    return onto_grid(x / scale, fmt).mul_(scale)


def onto_grid(ratio: Tensor, fmt: Format, rounding: Rounding | None = None) -> Tensor:
    """The float32 value of the code that each ratio gets."""
    if fmt.is_integer:  # as below, without the two casts
        whole = round_whole(ratio, rounding or fmt.rounding)
        return whole.nan_to_num_(0.0).clamp_(fmt.min, fmt.max)
    return decode(encode(ratio, fmt, rounding), fmt)


def row_squares(x: Tensor, peak: Tensor) -> Tensor:
    """Each row's sum of squares in float64. `peak` tells whether float32 can hold the squares."""
    wide = x if 1e-12 < float(peak.amax()) < 1e15 else x.double()
    return torch.linalg.vector_norm(wide, dim=1).double().square()


def _squared_error(blocks: Blocks, scale: Tensor, fmt: Format) -> Tensor:
    copy = round_trip(blocks.values, scale[:, None], fmt)
    return row_squares(copy.sub_(blocks.values), blocks.peak)


def _scale(threshold: Tensor, fmt: Format) -> Tensor:
    return symmetric_scale(threshold, fmt).clamp(min=SMALLEST_SCALE)
