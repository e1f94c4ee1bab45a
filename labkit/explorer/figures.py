"""A sheet as a PNG, SVG or PDF."""

import io
from typing import Any

import matplotlib
from matplotlib.text import Text

from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.labels import Labels
from labkit.explorer.drawing.style import styled
from labkit.explorer.drawing.text import is_wide
from labkit.explorer.layout import WHOLE, Layout
from labkit.explorer.sheet import Sheet

EXPORT_DPI = 200
_CREATOR = "labkit, with Matplotlib"
# No dates, so that the same view gives the same bytes.
FIGURES: dict[str, dict[str, Any]] = {
    "png": {"Software": _CREATOR},
    "svg": {"Date": None, "Creator": _CREATOR},
    "pdf": {"CreationDate": None, "Creator": _CREATOR},
}


def figure_bytes(sheet: Sheet, kind: str, layout: Layout = WHOLE) -> bytes:
    """Draw a sheet as a "png", "svg" or "pdf" file."""
    figure, stream = Canvas().draw(sheet), io.BytesIO()
    words = "".join(text.get_text() for text in figure.findobj(Text))
    words += "".join(item.text for labels in figure.findobj(Labels) for item in labels.items)
    with styled():
        if any(map(is_wide, words)):  # most Chinese fonts cannot be embedded as TrueType
            matplotlib.rcParams["pdf.fonttype"] = 3
        figure.savefig(stream, format=kind, dpi=200, metadata=FIGURES[kind])
    return stream.getvalue()
