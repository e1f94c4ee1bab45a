"""Ways to draw data that several studies share, each cheap enough to redo at every slider move."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.image import AxesImage
from matplotlib.patches import Polygon
from torch import Tensor

from labkit.explorer.frames import Frame, Limits, Scale, named
from labkit.explorer.labels import RIGHT, Label, add_labels
from labkit.explorer.study import Table
from labkit.explorer.style import BLUE, FONT_SIZE, GREY, HEAT
from labkit.quant.sampling import pool_peaks


def histogram(axes: Axes, starts: Any, heights: Any, floor: float = 0, label: str = "") -> None:
    """Bins of equal width, filled down to `floor`."""
    edges = np.append(starts, 2 * starts[-1] - starts[-2])
    outline = np.concatenate([[floor], np.repeat(np.maximum(heights, floor), 2), [floor]])
    points = np.column_stack([np.repeat(edges, 2), outline])
    # add_patch would walk the outline in Python, to find limits that nobody uses.
    axes.add_artist(Polygon(points, linewidth=0, facecolor=BLUE, label=label))


def bars(
    axes: Axes,
    names: Sequence[str],
    values: Sequence[float] | np.ndarray,
    notes: Sequence[str],
    colours: Sequence[str],
    limits: Limits,
) -> Scale:
    """A bar and a note for each name. A long bar holds its note; a missing value has no bar."""
    low, high = limits
    lengths = np.nan_to_num(np.clip(values, low, high))
    corners = np.array([(0, -0.36), (1, -0.36), (1, 0.36), (0, 0.36)])
    shapes = [corners * (length, 1) + (0, row) for row, length in enumerate(lengths)]
    axes.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0), autolim=False)
    gap, long = 0.015 * (high - low), low + 0.62 * (high - low)
    labels = (
        Label(end - gap, row, note, "white", RIGHT)
        if end > long
        else Label(max(end, 0) + gap, row, note)
        for row, (end, note) in enumerate(zip(lengths, notes, strict=True))
    )
    add_labels(axes, labels, FONT_SIZE - 0.5)
    return named(names)


def labelled_points(
    axes: Axes, x: Any, y: Any, names: Sequence[str], colours: Sequence[str], frame: Frame
) -> None:
    """Points with their names in a column at the right, spaced so that none overlap."""
    (left, right), (low, high) = frame.x.limits, frame.y.limits
    y = np.clip(np.nan_to_num(np.asarray(y, dtype=float), nan=low), low, high)
    order = np.argsort(y, kind="stable")
    heights = low + (high - low) * (np.arange(len(y)) + 0.5) / len(y)
    column = right - 0.3 * (right - left)
    leaders = [
        [(x[i], y[i]), (column, h), (np.nan, np.nan)] for i, h in zip(order, heights, strict=True)
    ]
    axes.plot(*np.concatenate(leaders).T, color=GREY, linewidth=0.4)
    places = zip(order, heights, strict=True)
    add_labels(axes, (Label(column, height, f" {names[i]}", colours[i]) for i, height in places))
    for colour in dict.fromkeys(colours):
        chosen = np.array(colours) == colour
        axes.plot(np.asarray(x)[chosen], y[chosen], "o", color=colour, markersize=5, clip_on=False)


def pooled_table(magnitudes: Tensor, name: str) -> Table:
    """A heat map's cells, each with its first row and column and its largest value."""
    cells = pool_peaks(magnitudes).numpy()
    tall, wide = (
        -(-full // size) for full, size in zip(magnitudes.shape, cells.shape, strict=True)
    )
    rows, columns = np.indices(cells.shape).reshape(2, -1)
    return {"row": rows * tall, "column": columns * wide, name: cells.ravel()}


def heat_map(axes: Axes, cells: np.ndarray, x: Scale, y: Scale, colour: Scale) -> None:
    """Values under a log scale's floor take its lowest colour, and NaN is left white."""
    shade = np.where(
        np.isnan(cells), np.nan, colour.norm(np.nan_to_num(cells).clip(*colour.limits))
    )
    image = AxesImage(axes, extent=(*x.limits, *y.limits), interpolation="nearest", origin="upper")
    image.set_data(matplotlib.colormaps[HEAT](shade, bytes=True))
    axes.add_image(image)


def pooled_map(axes: Axes, table: Table, name: str, frame: Frame) -> Frame:
    assert frame.colour is not None
    cells = table[name].reshape(-1, np.count_nonzero(table["row"] == 0))
    heat_map(axes, cells, frame.x, frame.y, frame.colour)
    return frame


def listing(
    axes: Axes, rows: Sequence[Sequence[str]], starts: Sequence[float], colours: Sequence[str]
) -> None:
    """Rows of text, with columns that begin at `starts`, in shares of the width."""
    pitch = 1 / max(len(rows), 9)
    labels = (
        Label(start, 1 - pitch * (line + 0.5), cell, colour)
        for line, (row, colour) in enumerate(zip(rows, colours, strict=False))
        for start, cell in zip(starts, row, strict=False)
    )
    add_labels(axes, labels)
