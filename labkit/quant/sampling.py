"""Previews of large tensors: a weighted sample of rows that always holds the largest ones."""

from dataclasses import dataclass

import torch
from torch import Tensor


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


def row_peaks(x: Tensor) -> Tensor:
    return torch.maximum(-x.amin(1), x.amax(1)).float()
