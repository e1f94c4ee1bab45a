"""Agg for the screen, with text set from cached letters.

matplotlib shapes and rasterizes every glyph at every draw, which is two thirds of the time of a
slider move. Exports, and scripts that need shaping or another font, still go through it.
"""

import io
import re
import struct
import zlib
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.font_manager import FontProperties
from PIL import Image, ImageDraw
from PIL.PngImagePlugin import putchunk

from labkit.explorer.drawing.text import font

_SIMPLE = re.compile(r"[ -~°±²µ×α…₂−→]+")
_RGB = 2  # PNG's colour type
_MARGIN = 2  # pixels, for letters that reach past their advance


class ScreenCanvas(FigureCanvasAgg):
    def __init__(self, figure: Any) -> None:
        super().__init__(figure)
        self.size = round(figure.bbox.width), round(figure.bbox.height)
        self.renderer = _Renderer(*self.size, figure.dpi)

    def clear(self) -> None:
        np.asarray(self.buffer_rgba())[:] = 255

    def png(self) -> bytes:
        """With no row filters. Pillow tries each of them, which takes twice as long."""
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
        left, bottom = x - _MARGIN, self.height - y - (len(ink) - baseline)
        if angle:
            left, bottom = x - baseline, self.height - y - _MARGIN
        pixels = _coloured(s, *face, gc.get_rgb()[:3], bool(angle))
        self.draw_image(gc, round(left), round(bottom), pixels)

    def _face(self, prop: FontProperties) -> tuple[Any, float]:
        return prop.get_weight(), prop.get_size_in_points() * self.dpi / 72


@lru_cache(maxsize=256)
def _extent(text: str, weight: Any, size: float) -> tuple[int, int, int]:
    ink, baseline = _line(text, weight, size)
    rows = np.flatnonzero(ink.any(1))
    top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (baseline, baseline)
    return ink.shape[1] - 2 * _MARGIN, bottom - top, bottom - baseline


@lru_cache(maxsize=256)
def _coloured(text: str, weight: Any, size: float, colour: Any, upright: bool) -> np.ndarray:
    """RGBA, with the bottom row first."""
    ink = np.rot90(_line(text, weight, size)[0], int(upright))
    pixels = np.empty((*ink.shape, 4), np.uint8)
    pixels[..., :3], pixels[..., 3] = np.multiply(colour, 255), ink[::-1]
    return pixels


@lru_cache(maxsize=256)
def _line(text: str, weight: Any, size: float) -> tuple[np.ndarray, int]:
    """The text's coverage, and the row of its baseline."""
    letters = [_letter(character, weight, size) for character in text]
    widths = [letter.shape[1] - 2 * _MARGIN for letter in letters]
    ink, start = np.zeros((len(letters[0]), sum(widths) + 2 * _MARGIN), np.uint8), 0
    for letter, width in zip(letters, widths, strict=True):
        ink[:, start : start + letter.shape[1]] |= letter
        start += width
    return ink, font(weight, size).getmetrics()[0]


@lru_cache(maxsize=2048)
def _letter(character: str, weight: Any, size: float) -> np.ndarray:
    face = font(weight, size)
    image = Image.new("L", (round(face.getlength(character)) + 2 * _MARGIN, sum(face.getmetrics())))
    ImageDraw.Draw(image).text((_MARGIN, 0), character, 255, face)
    return np.asarray(image)
