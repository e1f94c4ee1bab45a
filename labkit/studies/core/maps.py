"""A matrix shrunk for a heat map. Each cell keeps its largest value, so no outlier vanishes."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor
from torch.nn.functional import max_pool2d

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Scale
from labkit.explorer.drawing.spots import COLOUR, Spots, X, Y
from labkit.explorer.result import Columns, Table

_HEIGHT, _WIDTH = 96, 192  # cells; fewer than a panel has pixels


@dataclass(frozen=True, eq=False)
class PeakMap(Table):
    name: str  # of the values' column
    peaks: np.ndarray  # [cells down, cells across]
    places: np.ndarray  # likewise: the flat index at which each cell has its peak
    shape: tuple[int, int]  # of the matrix
    sampled: np.ndarray | None = None  # the number of each of its rows, if they are a sample

    @property
    def columns(self) -> Columns:
        row, column = np.divmod(self.places.ravel(), self.shape[1])
        return {"row": row, "column": column, self.name: self.peaks.ravel()}

    def fill(self, magnitudes: Tensor, top: int, left: int) -> None:
        """Enter a piece of the matrix, made of whole cells, whose corner is at this place."""
        tall, wide = cell_shape(self.shape)
        peaks, places = max_pool2d(
            magnitudes.float()[None], (tall, wide), ceil_mode=True, return_indices=True
        )
        row, column = np.divmod(places[0].numpy(), magnitudes.shape[1])
        down, across = top // tall, left // wide
        cells = np.s_[down : down + row.shape[0], across : across + row.shape[1]]
        self.peaks[cells] = peaks[0].numpy()
        self.places[cells] = (top + row) * self.shape[1] + left + column

    def where(self, cells: np.ndarray | np.intp) -> tuple[np.ndarray, np.ndarray]:
        """Return the column and row of the peak in each of these cells, given by flat index."""
        row, column = np.divmod(self.places.ravel()[cells], self.shape[1])
        return column, row

    def draw(self, axes: Axes, cells: np.ndarray, rows: str = "Row") -> tuple[Scale, Scale]:
        """Draw a value for each cell, and return the scales of the columns and the rows."""
        height, width = self.shape
        x, y = (-0.5, width - 0.5), (height - 0.5, -0.5)

        def peaks() -> dict[str, np.ndarray]:
            row, column = np.divmod(self.places, width)
            named = {Y: row} if self.sampled is None else {"Row": self.sampled[row]}
            return named | {X: column, COLOUR: cells}

        marks.heat_map(axes, cells, x, y, Spots(peaks))
        return Scale("Column", x, whole=True), Scale(rows, y, whole=True)


def cell_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the rows and columns of a matrix that one cell of its map covers."""
    return math.ceil(shape[0] / _HEIGHT), math.ceil(shape[1] / _WIDTH)


def blank_map(shape: tuple[int, ...], name: str) -> PeakMap:
    """Make the map of a matrix of this shape, for `PeakMap.fill` to complete."""
    cells = [math.ceil(size / step) for size, step in zip(shape, cell_shape(shape), strict=True)]
    return PeakMap(
        name, np.zeros(cells, np.float32), np.zeros(cells, np.int64), (shape[0], shape[1])
    )


def peak_map(magnitudes: Tensor, name: str) -> PeakMap:
    """Shrink magnitudes [M, K] to a map, whose table calls them `name`."""
    found = blank_map(magnitudes.shape, name)
    found.fill(magnitudes, top=0, left=0)
    return found
