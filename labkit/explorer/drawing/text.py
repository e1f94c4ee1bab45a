"""Fit words to the room that a figure has for them."""

import unicodedata
from functools import lru_cache
from typing import Any

from matplotlib.font_manager import FontProperties, findfont
from PIL import ImageFont

from labkit.explorer.drawing.style import DPI, FONT_SIZE


def is_wide(character: str) -> bool:
    """Say whether a character is square, as in Chinese."""
    return unicodedata.east_asian_width(character) in "WF"


@lru_cache(maxsize=4096)
def width_of(text: str, size: float = FONT_SIZE, weight: str = "normal") -> float:
    """Return inches: the more of its hinted width on screen and its exact width in an export."""
    advances = [_advances(character, size, weight) for character in text]
    return max(map(sum, zip(*advances, strict=True)), default=0.0)


def shorten(text: str, inches: float, size: float = FONT_SIZE, weight: str = "normal") -> str:
    """Return one printable line, with the middle left out if it is too wide."""
    line = text = "".join(c if c.isprintable() else " " for c in text)
    half = min(len(text) // 2, 200)
    while half and (len(line) > 400 or width_of(line, size, weight) > inches):
        line, half = f"{text[:half]}…{text[-half:]}", half - 1
    return line


def wrap(
    text: str, inches: float, size: float = FONT_SIZE, most: int = 8, weight: str = "normal"
) -> list[str]:
    """Break text at spaces, into up to `most` lines."""
    lines: list[list[str]] = [[]]
    used = 0.0
    for word in text.split():
        word = shorten(word, inches, size, weight)
        if used + width_of(word, size, weight) > inches and len(lines) < most:
            lines.append([])
            used = 0.0
        lines[-1].append(word)
        used += width_of(word, size, weight) + width_of(" ", size, weight)
    joined = [" ".join(words) for words in lines]
    return (
        joined if len(lines) < most else [*joined[:-1], shorten(joined[-1], inches, size, weight)]
    )


@lru_cache(maxsize=32)
def font(weight: Any, pixels: float) -> ImageFont.FreeTypeFont:
    """Load the figures' font at a size in pixels."""
    path = findfont(FontProperties(family=["DejaVu Sans"], weight=weight))
    return ImageFont.truetype(str(path), pixels, layout_engine=ImageFont.Layout.BASIC)


@lru_cache(maxsize=4096)
def _advances(character: str, size: float, weight: str) -> tuple[float, float]:
    em = size / 72
    if is_wide(character):
        return em, em
    hinted = round(font(weight, em * DPI).getlength(character)) / DPI
    return hinted, em * font(weight, 1000).getlength(character) / 1000
