"""Ways to draw data that several studies share, each cheap enough to redo at every slider move.

None depends on the axes' limits, which are settled afterwards. `spots` says what the pointer shows
and opens on a mark, and None keeps the pointer off it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

from labkit.explorer.drawing.frames import Limits, Scale, named
from labkit.explorer.drawing.labels import (
    RIGHT,
    BarNotes,
    Cells,
    Label,
    Labels,
    SparseLabels,
    add_labels,
)
from labkit.explorer.drawing.spots import NOTE, PLAIN, Spots, X, Y, note
from labkit.explorer.drawing.style import BLUE, GREY, HEAT, RED, SMALL

_DASHES, _MARKERS = ("-", "--", ":", "-."), "os^DvPX<>phd"


def line(
    axes: Axes, x: Any, y: Any, colour: str, *, spots: Spots | None = PLAIN, **look: Any
) -> None:
    """Draw a line. axes.plot would spend most of its time on limits that nobody uses."""
    curve = Line2D(np.atleast_1d(x), np.atleast_1d(y), color=colour, **look)
    if look.get("label"):
        _set_apart(curve, {_look_of(other) for other in axes.lines if other.get_label()})
    axes.add_artist(curve)
    note(axes, "points" if look.get("ls") == "" else "curve", x, y, spots, look.get("label", ""))


def _look_of(curve: Line2D) -> tuple[Any, ...]:
    """Return what is left of a curve's look in greyscale."""
    return curve.get_linestyle(), curve.get_marker(), curve.get_markerfacecolor() == "none"


def _set_apart(curve: Line2D, taken: set[tuple[Any, ...]]) -> None:
    """Give a curve other dashes or markers, if one in the legend has its own."""
    dashes, marker, _ = _look_of(curve)
    options = list(zip(cycle(_DASHES if dashes != "None" else [dashes]), _MARKERS))
    if marker == "None":  # markers would crowd a long curve, so they come last
        options = [(plain, marker) for plain in _DASHES] + options
    for dashes, shape in options:
        if _look_of(curve) not in taken:
            break
        curve.set(linestyle=dashes, marker=shape)
    if curve.get_marker() != marker == "None":
        curve.set(markevery=0.1, markersize=4)


def dots(axes: Axes, x: Any, y: Any, colour: str = BLUE, **look: Any) -> None:
    """Draw a marker at each point."""
    usual: dict[str, Any] = {"ls": "", "marker": "o", "ms": 2.5, "mew": 0}
    line(axes, x, y, colour, **usual | look)


def ring(axes: Axes, x: Any, y: Any, label: str = "", spots: Spots | None = None) -> None:
    """Ring points in red."""
    dots(axes, x, y, RED, ms=8, mew=1.3, mfc="none", clip_on=False, label=label, spots=spots)


def star(axes: Axes, x: float, y: float, colour: str, label: str) -> None:
    """Mark the best point of a curve, which has its spot."""
    dots(axes, x, y, colour, marker="*", ms=14, clip_on=False, label=label, spots=None)


def crosses(axes: Axes, x: Any, y: Any, colour: str, label: str = "", spots: Spots = PLAIN) -> None:
    """Mark points that are refused or lost."""
    dots(axes, x, y, colour, marker="x", ms=7, mew=1.5, clip_on=False, label=label, spots=spots)


def point_values(
    axes: Axes, points: Iterable[tuple[float, float, str]], *, below: bool = False
) -> None:
    """Write words beside (x, y, text) points, which come in order of importance."""
    add_labels(axes, SparseLabels((Label(*point) for point in points), below=below))


def corner_note(axes: Axes, lines: Sequence[str], right: float = 1.0) -> None:
    """Write lines at the top of the panel, ending at `right`, a share of its width."""
    labels = (Label(right, 0.92 - 0.13 * at, text, anchor=RIGHT) for at, text in enumerate(lines))
    add_labels(axes, Labels(labels), axes.transAxes)


def rule(axes: Axes, x: Any, colour: str, style: str = "--", label: str = "") -> None:
    """Draw vertical lines of the panel's full height."""
    places, transform = np.atleast_1d(x), axes.get_xaxis_transform()
    heights = np.tile([0, 1, np.nan], len(places))
    look: dict[str, Any] = {"ls": style, "lw": 1, "label": label, "transform": transform}
    line(axes, places.repeat(3), heights, colour, spots=None, **look)


def histogram(
    axes: Axes, starts: Any, heights: Any, floor: float = 0, label: str = "", spots: Spots = PLAIN
) -> None:
    """Draw bins of equal width, filled down to `floor`."""
    edges = np.append(starts, 2 * starts[-1] - starts[-2])
    outline = np.concatenate([[floor], np.repeat(np.maximum(heights, floor), 2), [floor]])
    points = np.column_stack([np.repeat(edges, 2), outline])
    axes.add_artist(Polygon(points, linewidth=0, facecolor=BLUE, label=label))
    note(axes, "bins", (edges[:-1], edges[1:]), None, spots, label, heights)


def bars(
    axes: Axes,
    names: Sequence[str],
    values: Any,
    notes: Sequence[str],
    colours: Sequence[str],
    spots: Spots = PLAIN,
) -> Scale:
    """Draw a bar and a note for each name, and return their axis. NaN has no bar."""
    sizes = np.asarray(values, dtype=float)
    far = 1e3 * max(np.abs(sizes[np.isfinite(sizes)]).max(initial=0), 1)  # infinity runs off
    lengths = np.nan_to_num(sizes, posinf=far, neginf=-far)
    corners = np.array([(0, -0.4), (1, -0.4), (1, 0.4), (0, 0.4)])
    shapes = [corners * (length, 1) + (0, row) for row, length in enumerate(lengths)]
    axes.add_collection(PolyCollection(shapes, facecolors=colours, linewidths=0), autolim=False)
    ends = enumerate(zip(lengths.clip(min=0), notes, strict=True))
    add_labels(axes, BarNotes(Label(end, row, text) for row, (end, text) in ends))
    if spots.values is None:
        spots = replace(spots, values=lambda: {"": names, X: sizes, NOTE: notes})
    note(axes, "bars", None, np.arange(len(sizes)), spots, sizes=lengths)
    return named(names)


def labelled_points(
    axes: Axes,
    x: Any,
    y: Any,
    names: Sequence[str],
    colours: Sequence[str],
    column: float,
    spots: Spots = PLAIN,
) -> None:
    """Draw points with their names in a column, which starts at that share of the width."""
    x, y = np.asarray(x, dtype=float), np.asarray(y, dtype=float)
    order = np.argsort(np.nan_to_num(y, nan=-np.inf), kind="stable")
    heights = np.empty(len(y))
    heights[order] = (np.arange(len(y)) + 0.5) / len(y)
    axes.add_artist(_Leaders(np.column_stack([x, y]), column, heights))
    entries = zip(heights, names, colours, strict=True)
    labels = (Label(column, height, f" {name}", colour) for height, name, colour in entries)
    add_labels(axes, Labels(labels, SMALL), axes.transAxes)
    for colour in dict.fromkeys(colours):
        chosen = np.array(colours) == colour
        dots(axes, x[chosen], y[chosen], colour, ms=6, clip_on=False, spots=None)
    if spots.values is None:
        spots = replace(spots, values={"": names, X: x, Y: y})
    note(axes, "points", x, y, spots)


class _Leaders(Line2D):
    """Lines from points in data coordinates to their names in axes coordinates."""

    def __init__(self, points: np.ndarray, column: float, heights: np.ndarray) -> None:
        super().__init__([], [], color=GREY, linewidth=0.4)
        self._points, self._ends = points, np.column_stack([np.full(len(heights), column), heights])

    def draw(self, renderer: Any) -> None:
        assert self.axes is not None
        ends = (self.axes.transAxes - self.axes.transData).transform(self._ends)
        self.set_data(*np.stack([self._points, ends, ends * np.nan], axis=1).reshape(-1, 2).T)
        super().draw(renderer)


class HeatMap(AxesImage):
    """Values under a log scale's floor take its lowest colour, and NaN is left white."""

    def __init__(self, axes: Axes, cells: np.ndarray, x: Limits, y: Limits) -> None:
        super().__init__(axes, extent=(*x, *y), interpolation="nearest", origin="upper")
        self.cells = cells

    def shade(self, colour: Scale) -> None:
        """Colour the cells, once the scale that it may share with another panel is settled."""
        cells, (low, high) = self.cells.clip(*colour.limits), colour.limits
        if colour.log:
            cells, low, high = np.log(cells), np.log(low), np.log(high)
        self.set_data(matplotlib.colormaps[HEAT]((cells - low) / (high - low), bytes=True))


def heat_map(axes: Axes, cells: np.ndarray, x: Limits, y: Limits, spots: Spots = PLAIN) -> None:
    """Draw cells [rows, columns] over these limits, coloured by the frame's `colour` scale."""
    axes.add_image(HeatMap(axes, cells, x, y))
    note(axes, "cells", x, y, spots, sizes=cells)


def tiles(axes: Axes, places: Any, colour: str, label: str, spots: Spots | None = PLAIN) -> None:
    """Draw cells of a map of categories, at these columns and rows."""
    corners = np.array([(-0.45, -0.45), (0.45, -0.45), (0.45, 0.45), (-0.45, 0.45)])
    shapes = [corners + place for place in places]
    cells = PolyCollection(shapes, facecolors=colour, linewidths=0, label=label)
    axes.add_collection(cells, autolim=False)
    x, y = np.reshape(places, (-1, 2)).T
    note(axes, "boxes", (x - 0.5, x + 0.5), (y - 0.5, y + 0.5), spots, label)


def level(axes: Axes, y: float, colour: str, label: str) -> None:
    """Draw a horizontal line of the panel's full width."""
    transform = axes.get_yaxis_transform()
    line(axes, [0, 1], [y, y], colour, ls="--", lw=1, label=label, transform=transform, spots=None)


def listing(
    axes: Axes, rows: Sequence[Sequence[str]], starts: Sequence[float], colours: Sequence[str]
) -> None:
    """Write rows of text, with columns that begin at `starts`, in shares of the width."""
    pitch, cells = 1 / max(len(rows), 9), []
    for place, (row, colour) in enumerate(zip(rows, colours, strict=False)):
        height = 1 - pitch * (place + 0.5)
        cells.append([Label(x, height, text, colour) for x, text in zip(starts, row, strict=False)])
    add_labels(axes, Cells(cells))
