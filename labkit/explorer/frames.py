"""Everything around a panel's data. While it stays equal, only the data is drawn again."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from labkit.explorer.style import FONT_SIZE, HEAT, INK, columns

Limits = tuple[float, float]
Box = tuple[float, float, float, float]  # left, bottom, width and height, in inches
_CHARACTER = FONT_SIZE / 72 * 0.62  # inches, on average


@dataclass(frozen=True)
class Scale:
    label: str = ""
    limits: Limits = (0, 1)
    log: bool = False
    whole: bool = False  # ticks at whole numbers only
    names: tuple[str, ...] = ()  # of the positions 0, 1, 2...
    hidden: bool = False
    bare_ticks: tuple[float, ...] = ()  # whose labels change so often that the panel draws them

    @property
    def norm(self) -> Normalize:
        return (LogNorm if self.log else Normalize)(*self.limits)


@dataclass(frozen=True)
class Frame:
    title: str
    x: Scale = Scale(hidden=True)
    y: Scale = Scale(hidden=True)
    colour: Scale | None = None


def named(names: Iterable[str], label: str = "") -> Scale:
    """A vertical axis of categories, the first at the top."""
    listed = tuple(names)
    return Scale(label, (max(len(listed), 1) - 0.5, -0.5), names=listed)


def snapped(values: object, step: float, *, least: Limits | None = None) -> Limits:
    """Multiples of `step` around the finite values and `least`. Small changes leave them alone."""
    flat = np.append(np.asarray(values, dtype=float), least or ())
    finite = flat[np.isfinite(flat)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    return math.floor(low / step) * step, (math.floor(high / step) + 1) * step


def round_up(value: float) -> float:
    """The next of 1, 2, 5, 10, 20..."""
    if not 0 < value < math.inf:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * digit for digit in (1, 2, 5, 10, 20) if unit * digit >= value)


def apply_frame(frame: Frame, axes: Axes, cell: Box) -> None:
    """Label the axes and place them in their cell. A layout engine would take 100 ms."""
    x, y = frame.x, frame.y
    for extra in [*axes.child_axes, *filter(None, [axes.get_legend()])]:
        extra.remove()
    axes.set(xscale="log" if x.log else "linear", yscale="log" if y.log else "linear")
    axes.set(xlim=x.limits, ylim=y.limits, xlabel=x.label, ylabel=y.label)
    for axis, scale, side in ((axes.xaxis, frame.x, "bottom"), (axes.yaxis, frame.y, "left")):
        axis.set_visible(not scale.hidden)
        axes.spines[side].set_visible(not scale.hidden)
        _set_ticks(axis, scale)
        axis.grid(not scale.names and not frame.colour)

    handles, labels = axes.get_legend_handles_labels()
    names = max(map(columns, y.names), default=0) * _CHARACTER
    left = 0.2 if y.hidden else names + 0.3 + 0.2 * bool(y.label) if names else 0.85
    right, top = 0.95 if frame.colour else 0.25, 0.34 + 0.2 * bool(labels)
    bottom = 0.1 if x.hidden else 0.5
    width, height = cell[2] - left - right, cell[3] - top - bottom
    page = np.divide(axes.figure.bbox.size, axes.figure.dpi)
    axes.set_position(
        tuple(np.divide([cell[0] + left, cell[1] + bottom, width, height], [*page] * 2))
    )
    axes.xaxis.set_label_coords(0.5, -0.28 / height)
    axes.yaxis.set_label_coords((0.34 - left) / width, 0.5)
    start = (0.2 - left) / width
    axes.set_title(
        frame.title, x=start, y=1 + (top - 0.24) / height, pad=0, loc="left",
        fontsize=FONT_SIZE + 0.5, fontweight="bold", color=INK,
    )  # fmt: skip
    if labels:
        axes.legend(
            handles, labels, loc="lower left", bbox_to_anchor=(start, 1 + 0.06 / height),
            ncols=len(labels), frameon=False, borderpad=0, borderaxespad=0,
            handlelength=1.3, handletextpad=0.4, columnspacing=1,
        )  # fmt: skip
    if frame.colour:
        strip = axes.inset_axes((1 + 0.08 / width, 0, 0.1 / width, 1))
        colours = ScalarMappable(frame.colour.norm, HEAT)
        axes.figure.colorbar(colours, cax=strip, label=frame.colour.label)
        _set_ticks(strip.yaxis, frame.colour)


def _set_ticks(axis: Axis, scale: Scale) -> None:
    axis.set_minor_locator(NullLocator())
    if scale.names:
        axis.set_ticks(range(len(scale.names)), scale.names)
        return
    if scale.bare_ticks:
        axis.set_ticks(scale.bare_ticks, [""] * len(scale.bare_ticks))
        return
    linear = MaxNLocator(5, steps=[1, 2, 5, 10], integer=scale.whole, min_n_ticks=1)
    axis.set_major_locator(LogLocator(numticks=6) if scale.log else linear)
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value + 0.0)))


def number(value: float, digits: int = 5) -> str:
    text = f"{value:.{digits}g}"
    return text.replace("e+0", "e").replace("e-0", "e-").replace("e+", "e").replace("-", "−")
