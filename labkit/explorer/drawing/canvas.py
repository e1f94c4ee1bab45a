"""Draw a sheet: whole for an export, or on screen by repainting only what changed."""

import io
import re
import struct
import zlib
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.transforms import Affine2D
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import putchunk

from labkit.explorer.drawing.frames import Box, Frame, add_ticks, furnish
from labkit.explorer.drawing.labels import Label, Labels
from labkit.explorer.drawing.marks import HeatMap
from labkit.explorer.drawing.style import DPI, INK, LEAST_POINTS, RED, SMALL, styled
from labkit.explorer.drawing.text import font, wrap
from labkit.explorer.layout import WHOLE, Layout, arranged
from labkit.explorer.quantizer_setting import without_usual_parts
from labkit.explorer.sheet import Sheet, settings_text

# Inches, of an export that is given no width.
WIDTH, _MARGIN = 8.3, 0.2
_TITLE, _TITLE_LINE, _HEAD_LINE, _FOOT_LINE = 0.34, 0.2, 0.175, 0.16
# Lines kept free above and below, so that the picture holds its height as its words change.
_USUAL_HEAD, _USUAL_FOOT = 3, 4
_TITLE_SIZE, _FOOT_COLOUR = 11.5, "#555555"
_SIMPLE = re.compile(r"[ -~°±²µ×α…₂−→]+")
_RGB = 2  # PNG's colour type
_OVERHANG = 2  # pixels, for letters that reach past their advance


Lines = list[tuple[str, str]]  # each with its colour


@dataclass(frozen=True)
class _Page:
    inches: float = WIDTH
    dpi: float = DPI
    zoom: float = 1  # what an inch or a point of the drawing code takes on the page
    text: bool = True
    is_usual: bool = True  # whether the words get the screen's room, and not what they need

    @property
    def width(self) -> float:
        return self.inches / self.zoom


_SCREEN = _Page(6.75, dpi=96)  # fits beside the controls in a window of 1280 x 720


@dataclass(frozen=True)
class _PageLayout:
    page: _Page
    row_lengths: tuple[int, ...]
    row_height: float
    head: float
    foot: float

    @property
    def height(self) -> float:
        return round(self.head + self.row_height * len(self.row_lengths) + self.foot, 2)


class Canvas:
    """A figure whose axes live as long as its layout does."""

    def __init__(self, figure: Figure | None = None) -> None:
        with styled():
            self.figure = figure or FigureCanvasAgg(Figure()).figure
        self._layout: _PageLayout | None = None
        self._cells: list[tuple[Axes, Box]] = []
        self._furniture: dict[Axes, object] = {}
        self._background: Any = None
        self.panels: list[tuple[Axes, Frame]] = []  # as last drawn

    def draw(self, sheet: Sheet, layout: Layout = WHOLE) -> Figure:
        """Lay a sheet out as a matplotlib figure, for an export."""
        sheet = arranged(sheet, layout)
        page = _page_for(sheet, layout)
        with styled():
            self._update(sheet, page)
        for labels in self.figure.findobj(Labels):
            labels.shrink(page.zoom)
        return self.figure

    def render(self, sheet: Sheet) -> bytes:
        """Return a PNG for the screen. Titles and legends are reused while they stay the same."""
        with styled():
            background, self._background = self._background, None  # none, should a draw fail
            layout, changed = self._layout, self._update(sheet, _SCREEN)
            if background is None or layout != self._layout:
                _ScreenCanvas(self.figure).clear()
                changed = self._cells
            else:
                self._screen.restore_region(background)
            live = [artist for axes, _ in self._cells for artist in _data(axes)]
            if changed:
                background = self._repaint(changed, live)
            for artist in sorted([*live, *self.figure.artists], key=Artist.get_zorder):
                self.figure.draw_artist(artist)
            self._background = background
        return self._screen.png()

    @property
    def _screen(self) -> Any:
        return self.figure.canvas

    def _repaint(self, cells: list[tuple[Axes, Box]], live: list[Artist]) -> Any:
        """Draw these axes afresh without their data, and return the new background."""
        for artist in live:
            artist.set_visible(False)
        upward = np.asarray(self._screen.buffer_rgba())[::-1]
        for axes, box in cells:
            left, bottom, width, height = (round(inches * self.figure.dpi) for inches in box)
            upward[bottom : bottom + height, left : left + width] = 255
            self.figure.draw_artist(axes)
        for artist in live:
            artist.set_visible(True)
        return self._screen.copy_from_bbox(self.figure.bbox)

    def _update(self, sheet: Sheet, page: _Page) -> list[tuple[Axes, Box]]:
        """Swap in the new data and words, and return the cells whose furniture changed."""
        self._write(sheet, page)
        frames = []
        drawings = [drawing for row in sheet.rows for drawing in row]
        for drawing, (axes, box) in zip(drawings, self._cells, strict=True):
            for artist in _data(axes):
                artist.remove()
            frames.append(drawing(axes).within(*box[2:]))
        if len(frames) == 1 and not page.text:  # a caption takes its place
            frames = [replace(frames[0], title="")]
        if sheet.paired:
            pairs = zip(frames[::2], frames[1::2], strict=True)
            frames = [frame for a, b in pairs for frame in (a.joined(b), b.joined(a))]
        changed, self.panels = [], []
        for frame, (axes, box) in zip(frames, self._cells, strict=True):
            key = frame.furniture, axes.get_legend_handles_labels()[1]
            if self._furniture.pop(axes, None) != key:
                furnish(frame, axes, box, page.zoom)
                changed.append((axes, box))
            self._furniture[axes] = key
            self.panels.append((axes, frame))
            add_ticks(axes, frame, page.zoom)
            for image in axes.images:
                assert isinstance(image, HeatMap) and frame.colour
                image.shade(frame.colour)
        return changed

    def _write(self, sheet: Sheet, page: _Page) -> None:
        """Lay the page out for the sheet's words, and put them on it."""
        room = page.width - 2 * _MARGIN
        title, head, foot = _words(sheet, room, page.is_usual) if page.text else ([], [], [])
        title_height = _TITLE + _TITLE_LINE * (len(title) - 1) if page.text else 0
        least_head, least_foot = (_USUAL_HEAD, _USUAL_FOOT) if page.is_usual else (0, 0)
        layout = _PageLayout(
            page,
            tuple(map(len, sheet.rows)),
            sheet.row_height,
            round(title_height + _HEAD_LINE * max(len(head), least_head), 2),
            round(0.08 + _FOOT_LINE * max(len(foot), least_foot), 2),
        )
        if layout != self._layout:
            self._lay_out(layout)
        words = [
            Labels(_down(layout.height - 0.17, _TITLE_LINE, title), _TITLE_SIZE, "bold"),
            Labels(_down(layout.height - title_height - _HEAD_LINE / 2, _HEAD_LINE, head)),
            Labels(_down(layout.foot - 0.04 - _FOOT_LINE / 2, _FOOT_LINE, foot), SMALL),
        ]
        for old in list(self.figure.artists):
            old.remove()
        for labels in words:
            labels.set_transform(self._inches)
            self.figure.add_artist(labels)

    def _lay_out(self, layout: _PageLayout) -> None:
        page = layout.page
        self.figure.clear()
        size = page.inches, round(layout.height * page.zoom, 2)
        self.figure.set(size_inches=size, dpi=page.dpi, layout_engine="none")
        self._inches = Affine2D().scale(page.zoom) + self.figure.dpi_scale_trans
        self._layout, self._cells, self._furniture = layout, [], {}
        for level, length in enumerate(layout.row_lengths, start=1):
            bottom = layout.height - layout.head - level * layout.row_height
            for place in range(length):
                axes = self.figure.add_axes((0, 0, 1, 1), autoscale_on=False)
                box = place * page.width / length, bottom, page.width / length, layout.row_height
                self._cells.append((axes, box))


def _page_for(sheet: Sheet, layout: Layout) -> _Page:
    """Shrink panels that are narrower than on screen, as far as their letters stay legible."""
    inches = layout.width or WIDTH
    share = inches / max(map(len, sheet.rows)) / (WIDTH / 2)
    zoom = min(max(share, LEAST_POINTS / SMALL), 1)
    return _Page(inches, zoom=zoom, text=layout.text, is_usual=layout == WHOLE)


def _words(sheet: Sheet, room: float, brief: bool) -> tuple[Lines, Lines, Lines]:
    """Return the title, the prose and the footer, which let the figure stand alone."""
    most = 1 if brief else 4  # times the lines that the screen gives each
    title = wrap(sheet.title, room, _TITLE_SIZE, most, "bold")
    head = [line for text in sheet.summary.split("\n") for line in wrap(text, room, most=8 * most)]
    settings = without_usual_parts(sheet.settings)
    notes = [f"Settings: {settings_text(settings)}."] if settings else []
    notes += [f"{sheet.origin[:1].upper()}{sheet.origin[1:]}.", f"Data: {sheet.data}."]
    foot = [(line, _FOOT_COLOUR) for note in notes for line in wrap(note, room, SMALL, 4 * most)]
    if sheet.preview:
        foot += [(line, RED) for line in wrap(f"PREVIEW on {sheet.preview}.", room, SMALL, 2)]
    return [(line, INK) for line in title], [(line, INK) for line in head], foot


def _down(first: float, pitch: float, lines: Lines) -> list[Label]:
    return [Label(_MARGIN, first - place * pitch, *line) for place, line in enumerate(lines)]


def _data(axes: Axes) -> list[Artist]:
    return [*axes.images, *axes.patches, *axes.collections, *axes.lines, *axes.texts, *axes.artists]


class _ScreenCanvas(FigureCanvasAgg):
    """Agg for the screen, with text set from cached letters.

    matplotlib shapes and rasterizes every glyph at every draw, which is two thirds of the time of a
    slider move. Exports, and scripts that need shaping or another font, still go through it.
    """

    def __init__(self, figure: Any) -> None:
        super().__init__(figure)
        self.size = round(figure.bbox.width), round(figure.bbox.height)
        self.renderer = _Renderer(*self.size, figure.dpi)

    def clear(self) -> None:
        np.asarray(self.buffer_rgba())[:] = 255

    def png(self) -> bytes:
        """Encode with no row filters. Pillow tries each of them, which takes twice as long."""
        (width, height), stream = self.size, io.BytesIO()
        pixels = np.asarray(Image.frombuffer("RGBA", self.size, self.buffer_rgba()).convert("RGB"))
        rows = np.zeros((height, 1 + 3 * width), np.uint8)  # each starts with its filter's number
        rows[:, 1:] = pixels.reshape(height, -1)
        stream.write(b"\x89PNG\r\n\x1a\n")
        putchunk(stream, b"IHDR", struct.pack(">2I5B", width, height, 8, _RGB, 0, 0, 0))
        putchunk(stream, b"IDAT", zlib.compress(rows.data, 1))
        putchunk(stream, b"IEND")
        return stream.getvalue()

    def get_renderer(self) -> RendererAgg:
        return self.renderer


class _Renderer(RendererAgg):
    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        if not _SIMPLE.fullmatch(s):
            return super().get_text_width_height_descent(s, prop, ismath)
        return _extent(s, *self._face(prop))

    def draw_text(  # type: ignore[override]
        self, gc: Any, x: float, y: float, s: str, prop: FontProperties, angle: float, **rest: Any
    ) -> None:
        if angle not in (0, 90) or not _SIMPLE.fullmatch(s):
            return super().draw_text(gc, x, y, s, prop, angle, **rest)
        face = self._face(prop)
        ink, baseline = _line(s, *face)
        left, bottom = x - _OVERHANG, self.height - y - (len(ink) - baseline)
        if angle:
            left, bottom = x - baseline, self.height - y - _OVERHANG
        pixels = _coloured(s, *face, gc.get_rgb()[:3], bool(angle))
        self.draw_image(gc, round(left), round(bottom), pixels)

    def _face(self, prop: FontProperties) -> tuple[Any, float]:
        return prop.get_weight(), prop.get_size_in_points() * self.dpi / 72


@lru_cache(maxsize=256)
def _extent(text: str, weight: Any, size: float) -> tuple[int, int, int]:
    ink, baseline = _line(text, weight, size)
    rows = np.flatnonzero(ink.any(1))
    top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (baseline, baseline)
    return ink.shape[1] - 2 * _OVERHANG, bottom - top, bottom - baseline


@lru_cache(maxsize=256)
def _coloured(text: str, weight: Any, size: float, colour: Any, upright: bool) -> np.ndarray:
    """Return the text as RGBA pixels, with the bottom row first."""
    ink = np.rot90(_line(text, weight, size)[0], int(upright))
    pixels = np.empty((*ink.shape, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = np.multiply(colour, 255), ink[::-1]
    return pixels


@lru_cache(maxsize=256)
def _line(text: str, weight: Any, size: float) -> tuple[np.ndarray, int]:
    """Return the text's coverage, and the row of its baseline."""
    letters = [_letter(character, weight, size) for character in text]
    widths = [letter.shape[1] - 2 * _OVERHANG for letter in letters]
    ink, start = np.zeros((len(letters[0]), sum(widths) + 2 * _OVERHANG), np.uint8), 0
    for letter, width in zip(letters, widths, strict=True):
        ink[:, start : start + letter.shape[1]] |= letter
        start += width
    return ink, font(weight, size).getmetrics()[0]


@lru_cache(maxsize=2048)
def _letter(character: str, weight: Any, size: float) -> np.ndarray:
    face = font(weight, size)
    image = Image.new(
        "L", (round(face.getlength(character)) + 2 * _OVERHANG, sum(face.getmetrics()))
    )
    ImageDraw.Draw(image).text((_OVERHANG, 0), character, 255, face)
    return np.asarray(image)
