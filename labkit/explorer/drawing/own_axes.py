"""Draw a panel into the user's own axes, as ordinary artists in the user's own style."""

import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import Collection
from matplotlib.colors import to_hex, to_rgba
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from labkit.explorer.drawing.frames import Frame, Scale
from labkit.explorer.drawing.labels import CENTRE, LEFT, RIGHT, Labels
from labkit.explorer.drawing.marks import HeatMap
from labkit.explorer.drawing.spots import Note
from labkit.explorer.drawing.style import BLUE, GREEN, INK, LEAST_POINTS, ORANGE, PURPLE, RED
from labkit.explorer.drawing.text import wrap
from labkit.explorer.sheet import Sheet

_ALIGNMENTS = {LEFT: "left", CENTRE: "center", RIGHT: "right"}
Palette = dict[str, Any]  # the user's colour for each of labkit's, by its hex code


def draw_into(sheet: Sheet, all_axes: Sequence[Axes], *, titled: bool) -> None:
    """Draw each of the sheet's panels into one of the axes. What they hold already stays."""
    drawings = [drawing for row in sheet.rows for drawing in row]
    frames, added = [], []
    for drawing, axes in zip(drawings, all_axes, strict=True):
        before = set(axes.get_children())
        frames.append(drawing(axes))
        added.append([artist for artist in axes.get_children() if artist not in before])
    if sheet.paired:
        frames = [frames[0].joined(frames[1]), frames[1].joined(frames[0])]
    known_by = dict.fromkeys(re.findall("modelled|simulated|measured", sheet.origin))
    for frame, axes, artists in zip(frames, all_axes, added, strict=True):
        _set_scales(axes, frame)
        if titled:
            _set_title(axes, f"{frame.title} ({', '.join(known_by) or sheet.origin})")
        _adopt(axes, frame, artists)


def _set_scales(axes: Axes, frame: Frame) -> None:
    if frame.x.log or axes.get_xscale() != "linear":
        axes.set_xscale("log" if frame.x.log else "linear")
    if frame.y.log or axes.get_yscale() != "linear":
        axes.set_yscale("log" if frame.y.log else "linear")
    axes.set(xlim=frame.x.limits, ylim=frame.y.limits)
    _set_axis(axes.xaxis, frame.x)
    _set_axis(axes.yaxis, frame.y)
    if frame.x.hidden and frame.y.hidden:
        axes.set_axis_off()


def _set_axis(axis: Axis, scale: Scale) -> None:
    axis.set_label_text(_literal(scale.label))
    if scale.hidden or scale.names:
        axis.set_ticks(range(len(scale.names)), map(_literal, scale.names))
    elif scale.whole and not scale.log:
        axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))


def _set_title(axes: Axes, title: str) -> None:
    size = FontProperties(size=matplotlib.rcParams["axes.titlesize"]).get_size_in_points()
    lines = wrap(title, max(axes.bbox.width / axes.figure.dpi, 2), size)
    axes.set_title(_literal("\n".join(lines)))


def _adopt(axes: Axes, frame: Frame, artists: list[Artist]) -> None:
    """Give the marks the user's colours, and turn labkit's quick labels into Text."""
    palette = _palette(frame)
    for artist in artists:
        if isinstance(artist, Note):
            artist.remove()
        elif isinstance(artist, Labels):
            _to_texts(axes, artist, palette)
        elif isinstance(artist, HeatMap) and frame.colour:
            artist.set(cmap=matplotlib.rcParams["image.cmap"], norm=frame.colour.norm)
            artist.set_data(artist.cells.clip(*frame.colour.limits))
            axes.figure.colorbar(artist, ax=axes, label=_literal(frame.colour.label))
        else:
            _recolour(artist, palette)
            artist.set_label(_literal(str(artist.get_label())))
    if axes.get_legend_handles_labels()[1]:
        axes.legend()


def _palette(frame: Frame) -> Palette:
    cycle = matplotlib.rcParams["axes.prop_cycle"].by_key().get("color", [])
    theirs = dict(zip((BLUE, ORANGE, GREEN, RED, PURPLE), cycle, strict=False))
    if re.search(r"\bred\b", frame.title):  # the words name it
        theirs.pop(RED, None)
    theirs[INK] = matplotlib.rcParams["text.color"]
    return {to_hex(ours): colour for ours, colour in theirs.items()}


def _swapped(colour: Any, palette: Palette) -> Any:
    return palette.get(to_hex(colour), colour)


def _recolour(artist: Artist, palette: Palette) -> None:
    if isinstance(artist, Line2D):
        artist.set_color(_swapped(artist.get_color(), palette))
    elif isinstance(artist, Patch):
        artist.set_facecolor(_swapped(artist.get_facecolor(), palette))
    elif isinstance(artist, Collection):
        faces = np.reshape(artist.get_facecolor(), (-1, 4))
        artist.set_facecolor([to_rgba(_swapped(face, palette), face[3]) for face in faces])


def _to_texts(axes: Axes, labels: Labels, palette: Palette) -> None:
    transform = labels.get_transform()
    usual = matplotlib.rcParams["font.size"]
    size = max(0.85 * usual, min(usual, LEAST_POINTS))
    for label in labels.placed(axes.figure.dpi * size / labels.size):
        x, y = transform.inverted().transform((label.x, label.y))
        axes.text(
            x, y, _literal(label.text), transform=transform, size=size,
            color=_swapped(label.colour, palette), ha=_ALIGNMENTS[label.anchor], va="center",
        )  # fmt: skip
    labels.remove()


def _literal(text: str) -> str:
    """Keep a $ in a name from starting a formula, and leave formulas on for the user's edits."""
    return text.replace("$", r"\$") if matplotlib.rcParams["text.parse_math"] else text
