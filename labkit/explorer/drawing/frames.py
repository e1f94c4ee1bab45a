"""Everything around a panel's data: its title, scales, legend, ticks and grid lines."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from labkit.explorer.drawing.labels import CENTRE, RIGHT, Label, Labels, Unclipped, add_labels
from labkit.explorer.drawing.style import FONT_SIZE, GREY, GRID, HEAT, INK, SMALL
from labkit.explorer.drawing.text import shorten, width_of, wrap

Limits = tuple[float, float]
Box = tuple[float, float, float, float]  # left, bottom, width and height, in inches
Segment = list[tuple[float, float]]
_LENGTH, _GAP, _LINE = 0.04, 0.08, 0.16  # inches: a tick, the gap to its text, a line of text


@dataclass(frozen=True)
class Scale:
    """One axis of a panel, or its colour bar."""

    label: str = ""
    limits: Limits = (0, 1)
    log: bool = False
    whole: bool = False  # ticks at whole numbers only
    names: tuple[str, ...] = ()  # of the positions 0, 1, 2...
    hidden: bool = False
    ticks: tuple[float, ...] = ()  # of a log scale, in place of round numbers
    filled: float = 1.0  # the share of it that the data may take, where names stand after them

    @property
    def norm(self) -> Normalize:
        return (LogNorm if self.log else Normalize)(*self.limits)

    def joined(self, other: "Scale") -> "Scale":
        """Widen the scale for the other's data too, if both measure the same thing."""
        if self.names or (self.label, self.log) != (other.label, other.log):
            return self
        ends = [*self.limits, *other.limits]
        if self.filled < 1:
            last = max(
                low + (high - low) * self.filled for low, high in (self.limits, other.limits)
            )
            return replace(self, limits=(min(ends), min(ends) + (last - min(ends)) / self.filled))
        falling = self.limits[0] > self.limits[1]
        return replace(self, limits=(max(ends), min(ends)) if falling else (min(ends), max(ends)))


@dataclass(frozen=True)
class Frame:
    """What a panel returns once it has drawn its data: its title and its scales."""

    title: str
    x: Scale = Scale(hidden=True)
    y: Scale = Scale(hidden=True)
    colour: Scale | None = None

    def joined(self, other: "Frame") -> "Frame":
        """Widen each of its scales for the other frame's data."""
        colour = self.colour and other.colour and self.colour.joined(other.colour)
        return Frame(self.title, self.x.joined(other.x), self.y.joined(other.y), colour)

    def within(self, width: float, height: float) -> "Frame":
        """Break or shorten names that would leave the data of a panel too little room."""
        room = max(width - (2.2 if self.colour else 1.9), 1.3)
        if all(width_of(name) <= room for name in self.y.names):
            return self
        most = 2 if (height - 1) / len(self.y.names) >= 2 * _LINE else 1
        names = tuple("\n".join(wrap(name, room, most=most)) for name in self.y.names)
        return replace(self, y=replace(self.y, names=names))

    @property
    def left_margin(self) -> float:
        if self.y.hidden:
            return 0.2
        if not self.y.names:
            return 0.85
        lines = "\n".join(self.y.names).split("\n")
        names = math.ceil(10 * max(map(width_of, lines))) / 10
        return names + (0.5 if self.y.label else 0.3)

    @property
    def furniture(self) -> object:
        """All that `furnish` uses. While it stays equal, the screen keeps that part as it is."""
        scales = [(scale.label, scale.log, scale.hidden) for scale in (self.x, self.y)]
        return self.title, scales, self.colour, self.left_margin, bool(self.x.names)


def named(names: Iterable[str], label: str = "") -> Scale:
    """Return a vertical axis of categories, the first at the top."""
    listed = tuple(names)
    return Scale(label, (max(len(listed), 1) - 0.5, -0.5), names=listed)


def fitted(
    values: object, *, span: float = 0, headroom: float = 0.05, footroom: float = 0.05
) -> Limits:
    """Return round limits close around the finite values, and at least `span` apart."""
    flat = np.asarray(values, dtype=float).ravel()
    finite = flat[np.isfinite(flat)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    width = max(high - low, span, 1e-4 * abs(high)) or 1.0
    spare, step = (width - (high - low)) / 2, next_round_number(width / 15)
    low, high = low - spare - footroom * width, high + spare + headroom * width
    return math.floor(low / step) * step, math.ceil(high / step) * step


def from_zero(values: object, least: float = 0) -> Limits:
    """Return limits for bars, which take in zero and `least`."""
    flat = np.append(np.asarray(values, dtype=float), [0, least])
    low, high = fitted(flat)
    return (low if flat[np.isfinite(flat)].min() < 0 else 0), high


def decades(values: object, most: int = 8) -> Limits:
    """Return limits for a log scale around the positive values, at `most` decades apart."""
    flat = np.asarray(values, dtype=float).ravel()
    positive = flat[(flat > 0) & np.isfinite(flat)]
    if not positive.size:
        return 0.1, 10
    low, high = float(positive.min()), float(positive.max())
    top = high * max(2.0, min(high / low, 10.0**most) ** 0.2)
    return max(low / 1.5, top / 10**most), top


def next_round_number(value: float) -> float:
    """Round up to the next of 1, 2, 5, 10, 20..."""
    if not 0 < value < math.inf:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * digit for digit in (1, 2, 5, 10, 20) if unit * digit >= value)


def number(value: float, digits: int = 5) -> str:
    """Write a number briefly, with a true minus sign."""
    text = f"{value + 0.0:.{digits}g}"
    return text.replace("e+0", "e").replace("e-0", "e-").replace("e+", "e").replace("-", "−")


def furnish(frame: Frame, axes: Axes, cell: Box, zoom: float = 1) -> None:
    """Label the axes and place them in their cell. A layout engine would take 100 ms.

    An inch of the cell, and a point of a font, take `zoom` of one on the page.
    """
    for extra in [*axes.child_axes, *filter(None, [axes.get_legend()])]:
        extra.remove()
    axes.set(xscale="log" if frame.x.log else "linear", yscale="log" if frame.y.log else "linear")
    for axis, scale, side in ((axes.xaxis, frame.x, "bottom"), (axes.yaxis, frame.y, "left")):
        axis.set(major_locator=NullLocator(), minor_locator=NullLocator())  # see add_ticks
        axes.spines[side].set_visible(not scale.hidden)

    handles, labels = axes.get_legend_handles_labels()
    per_line = _legend_columns(labels, cell[2] - 0.3)
    legend_lines = math.ceil(len(labels) / per_line)
    left, right = frame.left_margin, 0.95 if frame.colour else 0.25
    size = FONT_SIZE + 0.5
    title = wrap(frame.title, cell[2] - 0.25, size, 3, "bold") if frame.title else []
    heading = 0.06 + _LINE * len(title)
    top = heading + 0.1 + 0.19 * legend_lines
    below = 0.44 if frame.x.names else 0.27  # names may take two lines
    bottom = 0.1 if frame.x.hidden else below + 0.2
    width, height = cell[2] - left - right, cell[3] - top - bottom
    page = np.divide(axes.figure.bbox.size, axes.figure.dpi * zoom)
    box = [cell[0] + left, cell[1] + bottom, width, height]
    axes.set_position(tuple(np.divide(box, [*page, *page])))
    upright = wrap(frame.y.label, height + 0.15, most=2)
    axes.set_xlabel(shorten(frame.x.label, cell[2] - 0.1), fontsize=FONT_SIZE * zoom)
    axes.set_ylabel("\n".join(upright), fontsize=FONT_SIZE * zoom)
    middle = min(width / 2, width + right - 0.05 - width_of(axes.get_xlabel()) / 2)
    axes.xaxis.set_label_coords(middle / width, -below / height)
    axes.yaxis.set_label_coords((0.26 + 0.06 * len(upright) - left) / width, 0.5)
    start = (0.2 - left) / width
    axes.set_title(
        "\n".join(title), x=start, y=1 + (top - heading) / height,
        pad=0, loc="left", fontsize=size * zoom, fontweight="bold", color=INK,
    )  # fmt: skip
    if labels:
        axes.legend(
            handles, labels, loc="lower left", bbox_to_anchor=(start, 1 + 0.07 / height),
            ncols=per_line, frameon=False, borderpad=0, borderaxespad=0, labelspacing=0.4,
            handlelength=1.9, handletextpad=0.4, columnspacing=1, fontsize=SMALL * zoom,
        )  # fmt: skip
    if frame.colour:
        strip = axes.inset_axes((1 + 0.08 / width, 0, 0.1 / width, 1))
        colours = ScalarMappable(frame.colour.norm, HEAT)
        axes.figure.colorbar(colours, cax=strip)
        strip.set_ylabel(frame.colour.label, fontsize=FONT_SIZE * zoom)
        strip.tick_params(labelsize=FONT_SIZE * zoom)
        strip.yaxis.set_minor_locator(NullLocator())
        strip.yaxis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))


def _legend_columns(labels: list[str], inches: float) -> int:
    widths = [width_of(label, SMALL) + 0.39 for label in labels]
    if sum(widths) <= inches:
        return max(len(labels), 1)
    return max(int(inches / max(widths)), 1)


def add_ticks(axes: Axes, frame: Frame, zoom: float = 1) -> None:
    """Set the limits of furnished axes, and draw their ticks and grid lines with the data.

    Axes fit their data, so their limits change at most slider moves. matplotlib's own ticks are
    five artists each, and redrawing those would double the time of a move.
    """
    if (axes.get_xlim(), axes.get_ylim()) != (frame.x.limits, frame.y.limits):
        axes.set_xlim(frame.x.limits, emit=False)
        axes.set_ylim(frame.y.limits, emit=False)
    width, height = np.divide(axes.bbox.size, axes.figure.dpi * zoom).tolist()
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
    labels = []
    for y, text in up:
        for line, words in enumerate(text.split("\n")):
            rise = (text.count("\n") / 2 - line) * _LINE / height
            labels.append(Label(-_GAP / width, y + rise, words, anchor=RIGHT))
    for x, text, line in _on_lines(across, width):
        labels.append(Label(x, -(_GAP + (line + 0.4) * _LINE) / height, text, anchor=CENTRE))
    add_labels(axes, Labels(labels), axes.transAxes)


def _on_lines(ticks: list[tuple[float, str]], width: float) -> Iterator[tuple[float, str, int]]:
    """Yield each tick's place, text and line. Names that would touch take turns on two lines."""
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
    """Return each tick's place, as a share of the axis, and its text."""
    if scale.hidden:
        return []
    start, end = map(math.log10, scale.limits) if scale.log else scale.limits
    low, high = sorted((start, end))
    if scale.names:
        found = [(float(place), name) for place, name in enumerate(scale.names)]
    elif scale.ticks:
        found = [(math.log10(value), number(value)) for value in scale.ticks]
    elif scale.log:
        found = [(math.log10(value), number(value)) for value in _log_values(low, high, most)]
    else:
        locator = MaxNLocator(min(most, 6), steps=[1, 2, 5, 10], integer=scale.whole, min_n_ticks=2)
        found = [(value, number(value, 6)) for value in map(float, locator.tick_values(low, high))]
    shares = [((value - start) / (end - start), text) for value, text in found]
    return [(share, text) for share, text in shares if -1e-9 <= share <= 1 + 1e-9]


def _log_values(low: float, high: float, most: int) -> list[float]:
    stride = math.ceil((high - low) / max(most, 1))
    digits = (1, 2, 5) if 3 * (high - low) <= most + 1 else (1,)
    powers = [p for p in range(math.floor(low), math.ceil(high) + 1) if p % stride == 0]
    return [digit * 10.0**power for power in powers for digit in digits]


class _Strokes(Unclipped):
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
