"""Granularity and calibration: which values share a scale, and how that scale is chosen."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.formats.records import Format, Rounding
from labkit.formats.rounding import decode, encode, round_whole
from labkit.quant.clipping import SMALLEST_SCALE
from labkit.quant.sampling import Sample, row_peaks, sample_rows

Calibration = Literal["min-max", "percentile", "mse"]
# The fractions of a block's peak that MSE calibration tries.
MSE_CANDIDATES = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)


@dataclass(frozen=True, eq=False)
class Blocks:
    """Blocks of a tensor, or a sample of them. Each is whole, so its scale is the true one."""

    values: Tensor  # [B, size] float32, edge blocks padded with zeros
    sizes: Tensor  # [B] values that are not padding
    sample: Sample
    rows: Tensor  # [B, rows in a block]: the tensor's rows that each covers

    @cached_property
    def peak(self) -> Tensor:
        return row_peaks(self.values)

    @cached_property
    def magnitudes(self) -> Tensor:
        """[B, size], ascending."""
        return torch.from_numpy(np.sort(self.values.abs().numpy(), axis=1))

    @cached_property
    def row_signal(self) -> Tensor:
        return self.row_energies(self.values)

    @cached_property
    def row_counts(self) -> Tensor:
        """In proportion to how many of the tensor's rows each stands for."""
        return self._by_row(torch.ones(self.rows.shape))

    def row_energies(self, per_value: Tensor) -> Tensor:
        """The sum of squares in each of the tensor's rows, estimated from these blocks."""
        lines = per_value.reshape(self.rows.numel(), -1)
        return self._by_row(row_squares(lines, self.peak).view(self.rows.shape))

    def _by_row(self, per_line: Tensor) -> Tensor:
        weighted = (per_line * self.sample.weight[:, None]).flatten()
        return self.rows.flatten().bincount(weighted)


def split(x: Tensor, shape: tuple[int, int], budget: int | None = None) -> Blocks:
    """Cut x [M, K] into blocks of `shape`, keeping a sample of about `budget` values."""
    (m, k), tall, wide = x.shape, min(shape[0], len(x)), min(shape[1], x.shape[1])
    padded = pad(x, (0, -k % wide, 0, -m % tall)) if k % wide or m % tall else x
    tiles = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall)).transpose(1, 2)
    peaks = torch.maximum(-tiles.amin((2, 3)), tiles.amax((2, 3))).flatten().float()
    sample = sample_rows(peaks, budget and max(8, budget // (tall * wide)))
    row, column = sample.index // tiles.shape[1], sample.index % tiles.shape[1]
    sizes = (m - row * tall).clamp(max=tall) * (k - column * wide).clamp(max=wide)
    rows = row[:, None] * tall + torch.arange(tall)
    return Blocks(tiles[row, column].flatten(1).float(), sizes, sample, rows)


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
    errors = [
        row_squares(round_trip(blocks.values, scale[:, None], fmt).sub_(blocks.values), blocks.peak)
        for scale in scales
    ]
    return scales.gather(0, torch.stack(errors, dim=1).argmin(1)[None])[0]


def mx_scale(peak: Tensor, fmt: Format) -> Tensor:
    """The MX rule: the peak's power of two, less the format's largest exponent. It may clip."""
    exponent = torch.frexp(peak).exponent - 1 - fmt.max_exponent
    return torch.exp2(exponent.float()).clamp(min=SMALLEST_SCALE)


def round_trip(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    return onto_grid(x / scale, fmt).mul_(scale)


def onto_grid(ratio: Tensor, fmt: Format, rounding: Rounding | None = None) -> Tensor:
    """The float32 value of the code that each ratio gets."""
    if fmt.is_integer:  # as below, without the two casts
        return (
            round_whole(ratio, rounding or fmt.rounding).nan_to_num_(0.0).clamp_(fmt.min, fmt.max)
        )
    return decode(encode(ratio, fmt, rounding), fmt)


def row_squares(x: Tensor, peak: Tensor) -> Tensor:
    """Each row's sum of squares in float64. `peak` tells whether float32 can hold the squares."""
    wide = x if 1e-12 < float(peak.amax()) < 1e15 else x.double()
    return torch.linalg.vector_norm(wide, dim=1).double().square()


def _scale(threshold: Tensor, fmt: Format) -> Tensor:
    return (threshold / fmt.max).clamp(min=SMALLEST_SCALE)
