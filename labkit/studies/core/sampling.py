"""Previews of large tensors: a weighted sample of rows or blocks, and how far it may be off."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.tiling import spans
from labkit.explorer.result import db_text
from labkit.quant.quantizer import Blocks, block_sizes, tiled
from labkit.quant.scales import row_squares

_FEWEST_ROWS = 16
_PIECE_VALUES = 2**20  # worked on at a time, which bounds the memory that a whole tensor takes
_DEVIATIONS = 3.5  # the half-width of an interval, in standard errors
# Of the rows, to each side of a median. Even eight random rows straddle it 99 times in 100.
_WIDEST_SLACK = 0.4


@dataclass(frozen=True, eq=False)
class Sample:
    index: Tensor  # [S] ascending
    weight: Tensor  # [S] float64: how many rows each stands for
    total: int
    by_size: Tensor  # [S]: places in `index`, from the largest row down

    @property
    def is_whole(self) -> bool:
        return len(self.index) == self.total

    def take(self, tensor: Tensor) -> Tensor:
        """Return the sampled rows of a tensor."""
        return tensor if self.is_whole else tensor[self.index]

    def sum(self, per_row: Tensor) -> float:
        """Estimate the sum over all rows."""
        return float(per_row.double() @ self.weight)

    def margin_db(self, signal: Tensor, noise: Tensor) -> float:
        """Return how far the whole's SQNR may be from the sample's, given each row's energies [S].

        It is the error of a ratio estimate. The spread within a run of rows is taken from the
        differences between neighbouring runs.
        """
        if self.is_whole:
            return 0.0
        all_signal, all_noise = self.sum(signal), self.sum(noise)
        if not all_signal or not all_noise:
            return 0.0
        residual = signal.double() / all_signal - noise.double() / all_noise
        runs = self.by_size[self.weight[self.by_size] > 1]  # a row that stands alone is certain
        residual, weight = residual[runs], self.weight[runs]
        spread = residual.square()
        if len(runs) > 1:
            steps = residual.diff().square() / 2
            spread = (torch.cat([steps[:1], steps]) + torch.cat([steps, steps[-1:]])) / 2
        deviation = math.sqrt(float((weight * (weight - 1)) @ spread))
        return _DEVIATIONS * deviation * 10 / math.log(10)

    def median_range(self, values: Tensor, counted: Tensor) -> tuple[float, float]:
        """Return bounds on the median of all rows, from `values` [S] where `counted` [S] holds."""
        ordered, order = values[counted].sort()
        weight = self.weight[counted][order]
        slack = _DEVIATIONS * (weight @ (weight - 1)).sqrt() / 2
        slack = slack.clamp(max=_WIDEST_SLACK * weight.sum())
        places = torch.stack([weight.sum() / 2 - slack, weight.sum() / 2 + slack])
        low, high = ordered[torch.searchsorted(weight.cumsum(0), places).clamp(max=len(order) - 1)]
        return float(low), float(high)


def sample_rows(sizes: Tensor, count: int | None) -> Sample:
    """Choose `count` of the rows whose magnitudes are `sizes` [rows], or all of them for None.

    The rows are put in order of size and cut into runs, and the middle row stands for its run.
    The largest row is a run of its own. Runs are short where rows hold much of the energy, and end
    where the size drops, so that a few loud or quiet rows are found and counted.
    """
    total = len(sizes)
    if count is None or total <= count:
        ones = torch.ones_like(sizes, dtype=torch.float64)
        return Sample(torch.arange(total), ones, total, sizes.argsort(descending=True))
    ordered, ranked = sizes.double().sort(descending=True, stable=True)
    steps = torch.arange(1, count)
    cuts = torch.searchsorted(_positions(ordered), (steps.double() - 0.5) / (count - 1))
    cuts[0] = 1
    # Cuts that fall together move apart, so that there are exactly `count` runs.
    cuts = (cuts - steps).cummax(0).values.clamp(0, total - count) + steps
    starts, ends = pad(cuts, (1, 0)), pad(cuts, (0, 1), value=total)
    index, order = ranked[(starts + ends) // 2].sort()
    return Sample(index, (ends - starts)[order].double(), total, order.argsort())


def _positions(sizes: Tensor) -> Tensor:
    """Place descending sizes from 0 to 1: by their number, their energy and their logarithm."""
    by_number = torch.linspace(0, 1, len(sizes), dtype=torch.float64)
    if sizes[0] == sizes[-1]:
        return by_number
    energy = (sizes / sizes[0]).square()
    by_energy = (energy.cumsum(0) - energy) / energy.sum()
    # Rows of zeros, such as padding, lie one step below the quietest.
    drop = (sizes[0] / sizes.clamp(min=sizes[sizes > 0][-1] / 10)).log()
    return (by_number + by_energy + drop / drop[-1]) / 3


def range_text(low_db: float, high_db: float) -> str:
    """Put an interval in words, rounded outwards."""
    if math.isinf(low_db) or math.isinf(high_db):
        return db_text(low_db) if low_db == high_db else f"{db_text(low_db)} to {db_text(high_db)}"
    low, high = math.floor(10 * low_db) / 10, math.ceil(10 * high_db) / 10
    return f"{db_text(low).removesuffix(' dB')} to {db_text(high)}"


def rows_within(budget: int | None, width: int) -> int | None:
    """Count the rows of `width` values that a preview takes. No budget means all of them."""
    if budget is None:
        return None
    return max(_FEWEST_ROWS, budget // width)


@dataclass(frozen=True, eq=False)
class SampledBlocks(Blocks):
    """Some or all of a tensor's blocks. Each is whole, so its scale is the true one."""

    sample: Sample
    rows: Tensor  # [B, rows in a block]: the tensor's rows that each covers
    blocks_across: int

    @property
    def columns(self) -> Tensor:
        """[B, columns in a block]: the tensor's columns that each covers."""
        wide = self.values.shape[1] // self.rows.shape[1]
        return (self.sample.index % self.blocks_across)[:, None] * wide + torch.arange(wide)

    @cached_property
    def row_signal(self) -> Tensor:
        return self.row_energies(self.values)

    @cached_property
    def row_counts(self) -> Tensor:
        """In proportion to how many of the tensor's rows each stands for."""
        return self._by_row(torch.ones_like(self.rows, dtype=torch.float64))

    def row_energies(self, per_value: Tensor) -> Tensor:
        """Estimate the sum of squares in each of the tensor's rows, from these blocks."""
        lines = per_value.reshape(self.rows.numel(), -1)
        return self._by_row(row_squares(lines, self.peak).view(self.rows.shape))

    def _by_row(self, per_line: Tensor) -> Tensor:
        weighted = (per_line * self.sample.weight[:, None]).flatten()
        return self.rows.flatten().bincount(weighted)


def sample_blocks(x: Tensor, block: tuple[int, int], budget: int | None) -> SampledBlocks:
    """Cut x [M, K] into blocks of this shape, keeping a sample of about `budget` values."""
    tiles, sizes, (tall, wide) = tiled(x, block), block_sizes(x.shape, block), block
    if budget is None:
        every = torch.arange(len(sizes))
        sample = Sample(every, torch.ones(len(sizes), dtype=torch.float64), len(sizes), every)
        values = tiles.to(torch.float32, memory_format=torch.contiguous_format)
    else:
        peaks = torch.maximum(-tiles.amin((2, 3)), tiles.amax((2, 3))).flatten().float()
        sample = sample_rows(peaks, rows_within(budget, tall * wide))
        values = tiles[sample.index // tiles.shape[1], sample.index % tiles.shape[1]].float()
    down = sample.index // tiles.shape[1]
    return SampledBlocks(
        values=values.reshape(-1, tall * wide).contiguous(),
        sizes=sample.take(sizes),
        sample=sample,
        rows=down[:, None] * tall + torch.arange(tall),
        blocks_across=tiles.shape[1],
    )


def matrix_pieces(shape: tuple[int, ...], block: tuple[int, int]) -> list[tuple[slice, slice]]:
    """Split a matrix into pieces of whole blocks, and return the rows and columns of each."""
    (m, k), (tall, wide) = shape, block
    if m * k > _PIECE_VALUES:
        tall, wide = (
            tall * max(1, _PIECE_VALUES // k // tall),
            wide * max(1, _PIECE_VALUES // tall // wide),
        )
        return [(rows, columns) for rows in spans(m, tall) for columns in spans(k, wide)]
    return [(slice(0, m), slice(0, k))]
