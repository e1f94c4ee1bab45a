"""Previews of large tensors: a weighted sample of rows or blocks, always with the largest."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.quant.blocks import Blocks, row_squares

_FEWEST_ROWS = 8


@dataclass(frozen=True, eq=False)
class Sample:
    index: Tensor  # [S] ascending
    weight: Tensor  # [S] float64: how many rows each stands for
    total: int

    @property
    def is_whole(self) -> bool:
        return len(self.index) == self.total

    def take(self, tensor: Tensor) -> Tensor:
        return tensor if self.is_whole else tensor[self.index]

    def sum(self, per_row: Tensor) -> float:
        """An estimate of the sum over all rows."""
        return float(per_row.double() @ self.weight)


def sample_rows(peaks: Tensor, count: int | None) -> Sample:
    """`count` of the rows whose largest magnitudes are `peaks`, or all of them for None."""
    total = len(peaks)
    if count is None or total <= count:
        return Sample(torch.arange(total), torch.ones(total, dtype=torch.float64), total)
    # The largest quarter stand for themselves. The rest are spaced evenly in order of size.
    ranked, kept = peaks.argsort(descending=True, stable=True), count // 4
    stride = (total - kept) / (count - kept)
    spaced = kept + ((torch.arange(count - kept, dtype=torch.float64) + 0.5) * stride).long()
    index, order = torch.cat([ranked[:kept], ranked[spaced]]).sort()
    return Sample(index, torch.where(order < kept, 1.0, torch.tensor(stride).double()), total)


def rows_within(budget: int | None, width: int) -> int | None:
    """How many rows of `width` values a preview takes. No budget means all of them."""
    if budget is None:
        return None
    return max(_FEWEST_ROWS, budget // width)


@dataclass(frozen=True, eq=False)
class SampledBlocks(Blocks):
    """Some or all of a tensor's blocks. Each is whole, so its scale is the true one."""

    sample: Sample
    rows: Tensor  # [B, rows in a block]: the tensor's rows that each covers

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


def sample_blocks(x: Tensor, shape: tuple[int, int], budget: int | None) -> SampledBlocks:
    """Cut x [M, K] into blocks of `shape`, keeping a sample of about `budget` values."""
    m, k = x.shape
    tall, wide = min(shape[0], m), min(shape[1], k)
    missing_rows, missing_columns = -m % tall, -k % wide
    if missing_rows or missing_columns:
        x = pad(x, (0, missing_columns, 0, missing_rows))
    # [blocks down, blocks across, tall, wide]
    tiles = x.unflatten(1, (-1, wide)).unflatten(0, (-1, tall)).transpose(1, 2)
    peaks = torch.maximum(-tiles.amin((2, 3)), tiles.amax((2, 3))).flatten().float()
    sample = sample_rows(peaks, rows_within(budget, tall * wide))
    down, across = sample.index // tiles.shape[1], sample.index % tiles.shape[1]
    return SampledBlocks(
        values=tiles[down, across].flatten(1).float(),
        sizes=(m - down * tall).clamp(max=tall) * (k - across * wide).clamp(max=wide),
        sample=sample,
        rows=down[:, None] * tall + torch.arange(tall),
    )
