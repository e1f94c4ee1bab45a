"""A matrix shrunk for a heat map. Each cell keeps its largest value, so no outlier vanishes."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor
from torch.nn.functional import max_pool2d

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Scale
from labkit.explorer.result import Columns, Table

_HEIGHT, _WIDTH = 96, 192  # cells; fewer than a panel has pixels


@dataclass(frozen=True, eq=False)
class PeakMap(Table):
    name: str  # of the values' column
    peaks: np.ndarray  # [cells down, cells across]
    places: np.ndarray  # likewise: the flat index at which each cell has its peak
    shape: tuple[int, int]  # of the matrix

    @property
    def columns(self) -> Columns:
        row, column = np.divmod(self.places.ravel(), self.shape[1])
        return {"row": row, "column": column, self.name: self.peaks.ravel()}

    def where(self, cells: np.ndarray | np.intp) -> tuple[np.ndarray, np.ndarray]:
        """The column and row of the peak in each of these cells, given by flat index."""
        row, column = np.divmod(self.places.ravel()[cells], self.shape[1])
        return column, row

    def draw(self, axes: Axes, cells: np.ndarray, rows: str = "Row") -> tuple[Scale, Scale]:
        height, width = self.shape
        x, y = (-0.5, width - 0.5), (height - 0.5, -0.5)
        marks.heat_map(axes, cells, x, y)
        return Scale("Column", x, whole=True), Scale(rows, y, whole=True)


def peak_map(magnitudes: Tensor, name: str) -> PeakMap:
    height, width = magnitudes.shape
    window = math.ceil(height / _HEIGHT), math.ceil(width / _WIDTH)
    peaks, places = max_pool2d(
        magnitudes.float()[None], window, ceil_mode=True, return_indices=True
    )
    return PeakMap(name, peaks[0].numpy(), places[0].numpy(), (height, width))
