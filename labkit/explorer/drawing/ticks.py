"""Ticks and grid lines, drawn with the data.

Axes fit their data, so their limits change at most slider moves. matplotlib's own ticks are five
artists each, and redrawing those would double the time of a move.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.path import Path
from matplotlib.ticker import MaxNLocator

from labkit.explorer.drawing.frames import Frame, Scale, number
from labkit.explorer.drawing.labels import CENTRE, RIGHT, Label, Labels, add_labels
from labkit.explorer.drawing.style import GREY, GRID
from labkit.explorer.drawing.text import shorten, width_of

Segment = list[tuple[float, float]]
_LENGTH, _GAP, _LINE = 0.04, 0.08, 0.16  # inches


def add_ticks(axes: Axes, frame: Frame) -> None:
    """Set the limits of furnished axes, and mark them."""
    if (axes.get_xlim(), axes.get_ylim()) != (frame.x.limits, frame.y.limits):
        axes.set_xlim(frame.x.limits, emit=False)
        axes.set_ylim(frame.y.limits, emit=False)
    width, height = np.divide(axes.bbox.size, axes.figure.dpi).tolist()
    across, up = _ticks(frame.x, int(width / 0.55)), _ticks(frame.y, int(height / 0.26))
    marks: list[Segment] = [[(x, 0), (x, -_LENGTH / height)] for x, _ in across]
    marks += [[(0, y), (-_LENGTH / width, y)] for y, _ in up]
    axes.add_artist(_Strokes(marks, GREY))
    if not frame.colour:
        grid: list[Segment] = [
            [(x, 0), (x, 1)] for x, _ in across if not frame.x.names and x > 0.001
        ]
        grid += [[(0, y), (1, y)] for y, _ in up if not frame.y.names and y > 0.001]
        axes.add_artist(_Strokes(grid, GRID))
    labels = [Label(-_GAP / width, y, text, anchor=RIGHT) for y, text in up]
    for x, text, line in _on_lines(across, width):
        labels.append(Label(x, -(_GAP + (line + 0.4) * _LINE) / height, text, anchor=CENTRE))
    add_labels(axes, Labels(labels), axes.transAxes)


def _on_lines(ticks: list[tuple[float, str]], width: float) -> Iterator[tuple[float, str, int]]:
    """Each tick's text and line. Names that would touch take turns on two lines."""
    pitch = width * abs(ticks[1][0] - ticks[0][0]) if len(ticks) > 1 else width
    crowded = any(width_of(text) + 0.04 > pitch for _, text in ticks)
    every = math.ceil(0.25 / pitch)
    for place, (x, text) in enumerate(ticks[::every]):
        if crowded:
            yield x, shorten(text, 2 * every * pitch - 0.06), place % 2
        else:
            yield x, text, 0


@lru_cache(maxsize=256)
def _ticks(scale: Scale, most: int) -> list[tuple[float, str]]:
    """Each tick's place, as a share of the axis, and its text."""
    if scale.hidden:
        return []
    start, end = map(math.log10, scale.limits) if scale.log else scale.limits
    low, high = sorted((start, end))
    if scale.names:
        found = [(float(place), name) for place, name in enumerate(scale.names)]
    elif scale.log:
        found = [(math.log10(value), number(value)) for value in _log_values(low, high, most)]
    else:
        locator = MaxNLocator(min(most, 6), steps=[1, 2, 5, 10], integer=scale.whole, min_n_ticks=1)
        found = [(value, number(value, 6)) for value in map(float, locator.tick_values(low, high))]
    shares = [((value - start) / (end - start), text) for value, text in found]
    return [(share, text) for share, text in shares if -1e-9 <= share <= 1 + 1e-9]


def _log_values(low: float, high: float, most: int) -> list[float]:
    stride = math.ceil((high - low) / max(most, 1))
    digits = (1, 2, 5) if 3 * (high - low) <= most + 1 else (1,)
    powers = [p for p in range(math.floor(low), math.ceil(high) + 1) if p % stride == 0]
    return [digit * 10.0**power for power in powers for digit in digits]


class _Strokes(Artist):
    """Thin lines in axes coordinates. A Line2D takes half a millisecond to make."""

    zorder = 0.5

    def __init__(self, segments: list[Segment], colour: str) -> None:
        super().__init__()
        self._segments, self._colour = segments, colour

    def draw(self, renderer: Any) -> None:
        if not self.get_visible() or not self._segments:
            return
        assert self.axes is not None
        codes = [Path.MOVETO, Path.LINETO] * len(self._segments)
        pen = renderer.new_gc()
        pen.set_foreground(self._colour)
        pen.set_linewidth(0.8)
        renderer.draw_path(
            pen, Path(np.reshape(self._segments, (-1, 2)), codes), self.axes.transAxes
        )
        pen.restore()
