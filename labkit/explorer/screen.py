"""Agg for the screen, with text set from cached letters.

matplotlib shapes and rasterizes every glyph at every draw, which is two thirds of the time of a
slider move. Exports, and scripts that need shaping or another font, still go through it.
"""

import re
from functools import lru_cache
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

_SIMPLE = re.compile(r"[ -~°±²µ×α…₂−]+")
_MARGIN = 2  # pixels, for letters that reach past their advance


class ScreenCanvas(FigureCanvasAgg):
    def __init__(self, figure: Any) -> None:
        super().__init__(figure)
        self.renderer = _Renderer(*self.get_width_height(), figure.dpi)

    def get_renderer(self) -> RendererAgg:
        return self.renderer


class _Renderer(RendererAgg):
    def get_text_width_height_descent(self, s: str, prop: FontProperties, ismath: Any) -> Any:
        if not _SIMPLE.fullmatch(s):
            return super().get_text_width_height_descent(s, prop, ismath)
        ink, baseline = _line(s, *self._face(prop))
        rows = np.flatnonzero(ink.any(1))
        top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (baseline, baseline)
        return ink.shape[1] - 2 * _MARGIN, bottom - top, bottom - baseline

    def draw_text(  # type: ignore[override]
        self, gc: Any, x: float, y: float, s: str, prop: FontProperties, angle: float, **rest: Any
    ) -> None:
        if angle not in (0, 90) or not _SIMPLE.fullmatch(s):
            return super().draw_text(gc, x, y, s, prop, angle, **rest)
        ink, baseline = _line(s, *self._face(prop))
        left, bottom = x - _MARGIN, self.height - y - (len(ink) - baseline)
        if angle:
            ink, left, bottom = np.rot90(ink), x - baseline, self.height - y - _MARGIN
        pixels = np.empty((*ink.shape, 4), np.uint8)
        pixels[..., :3], pixels[..., 3] = np.multiply(gc.get_rgb()[:3], 255), ink[::-1]
        self.draw_image(gc, round(left), round(bottom), pixels)

    def _face(self, prop: FontProperties) -> tuple[Any, float]:
        return prop.get_weight(), prop.get_size_in_points() * self.dpi / 72


@lru_cache(maxsize=256)
def _line(text: str, weight: Any, size: float) -> tuple[np.ndarray, int]:
    """The text's coverage, and the row of its baseline."""
    letters = [_letter(character, weight, size) for character in text]
    widths = [letter.shape[1] - 2 * _MARGIN for letter in letters]
    ink, start = np.zeros((len(letters[0]), sum(widths) + 2 * _MARGIN), np.uint8), 0
    for letter, width in zip(letters, widths, strict=True):
        ink[:, start : start + letter.shape[1]] |= letter
        start += width
    return ink, _font(weight, size).getmetrics()[0]


@lru_cache(maxsize=2048)
def _letter(character: str, weight: Any, size: float) -> np.ndarray:
    font = _font(weight, size)
    image = Image.new("L", (round(font.getlength(character)) + 2 * _MARGIN, sum(font.getmetrics())))
    ImageDraw.Draw(image).text((_MARGIN, 0), character, 255, font)
    return np.asarray(image)


@lru_cache(maxsize=32)
def _font(weight: Any, size: float) -> ImageFont.FreeTypeFont:
    path = findfont(FontProperties(family=["DejaVu Sans"], weight=weight))
    return ImageFont.truetype(str(path), size, layout_engine=ImageFont.Layout.BASIC)
