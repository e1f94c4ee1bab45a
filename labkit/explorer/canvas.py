"""Draw a result: whole for an export, or on screen by repainting only what changed."""

import io
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from labkit.explorer.frames import Box, apply_frame
from labkit.explorer.screen import ScreenCanvas
from labkit.explorer.study import Panel, Result
from labkit.explorer.style import FONT_SIZE, GREY, columns, shorten, styled

DPI = 100
_WIDTH, _HEAD, _FOOT, _LINE = 9.0, 0.72, 0.4, 122  # inches, and characters to a line


class Canvas:
    """A figure whose axes live as long as it does."""

    def __init__(self, panels: Sequence[Sequence[Panel]], figure: Figure | None = None) -> None:
        row_height = 2.5 if len(panels) > 1 else 3.3
        height = _HEAD + row_height * len(panels) + _FOOT
        self._cells: list[tuple[Panel, Axes, Box]] = []
        self._frames: dict[Axes, object] = {}
        self._background: Any = None
        with styled():
            self.figure = figure or FigureCanvasAgg(Figure()).figure
            self.figure.set(size_inches=(_WIDTH, height), dpi=DPI, layout_engine="none")
            for level, row in enumerate(reversed(panels)):
                for place, panel in enumerate(row):
                    wide = _WIDTH / len(row)
                    axes = self.figure.add_axes((0, 0, 1, 1), autoscale_on=False)
                    box = place * wide, _FOOT + level * row_height, wide, row_height
                    self._cells.append((panel, axes, box))
            left, top, text = 0.2 / _WIDTH, 1 - 0.08 / height, self.figure.text
            self._title = text(left, top, "", va="top", fontsize=12, fontweight="bold")
            self._summary = text(left, top - 0.27 / height, "", va="top", linespacing=1.3)
            self._footer = text(
                left, 0.05 / height, "", va="bottom", color=GREY, fontsize=FONT_SIZE - 1
            )

    def draw(self, result: Result) -> Figure:
        with styled():
            self._update(result)
        return self.figure

    def render(self, result: Result) -> bytes:
        """A PNG for the screen. Ticks and labels come from a saved background where they can."""
        if not isinstance(self.figure.canvas, ScreenCanvas):
            ScreenCanvas(self.figure)
        canvas: Any = self.figure.canvas
        with styled():
            footer = self._footer.get_text()
            changed = self._update(result)
            live = [a for _, axes, _ in self._cells for a in _data(axes)]
            live = [
                *sorted(live, key=lambda artist: artist.get_zorder()),
                self._title,
                self._summary,
            ]
            for artist in live:
                artist.set_visible(False)
            background, self._background = self._background, None  # none, should a draw fail
            if background is None:
                canvas.draw()
            else:
                canvas.restore_region(background)
                if footer != self._footer.get_text():
                    changed.append((self._footer, (0, 0, _WIDTH, _FOOT)))
                for _, box in changed:
                    self._erase(box)
                for artist, _ in changed:
                    self.figure.draw_artist(artist)
            stale = changed or background is None
            self._background = canvas.copy_from_bbox(self.figure.bbox) if stale else background
            for artist in live:
                artist.set_visible(True)
                self.figure.draw_artist(artist)
        pixels = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba())
        stream = io.BytesIO()
        pixels.convert("RGB").save(stream, "PNG", compress_level=1)
        return stream.getvalue()

    def _update(self, result: Result) -> list[tuple[Artist, Box]]:
        """Swap in the new data and words, and return the axes whose frames changed."""
        changed: list[tuple[Artist, Box]] = []
        try:
            for panel, axes, box in self._cells:
                for artist in _data(axes):
                    artist.remove()
                frame = panel(result, axes)
                key = frame, axes.get_legend_handles_labels()[1]
                if self._frames.get(axes) != key:
                    apply_frame(frame, axes, box)
                    self._frames[axes] = key
                    changed.append((axes, box))
        except BaseException:
            self._background = None
            raise
        width = _LINE * len(result.summary) // max(columns(result.summary), 1)
        lines = textwrap.wrap(
            shorten(result.summary, 3 * _LINE), max(width, 20), max_lines=2, placeholder=" …"
        )
        origin = result.origin[:1].upper() + result.origin[1:]
        preview = result.preview and f"  PREVIEW on {result.preview}."
        self._title.set_text(shorten(result.title, 86))
        self._summary.set_text("\n".join(lines))
        data = shorten(result.data, 140 - len(preview))
        self._footer.set_text(f"{shorten(origin, 150)}.\nData: {data}.{preview}")
        return changed

    def _erase(self, box: Box) -> None:
        canvas: Any = self.figure.canvas
        left, bottom, width, height = (round(inches * DPI) for inches in box)
        np.asarray(canvas.buffer_rgba())[::-1][bottom : bottom + height, left : left + width] = 255


def _data(axes: Axes) -> list[Artist]:
    return [*axes.images, *axes.patches, *axes.collections, *axes.lines, *axes.texts, *axes.artists]
