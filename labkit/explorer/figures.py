"""A sheet as a matplotlib figure, or as a PNG, SVG or PDF."""

import io
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from labkit.errors import LabError
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.labels import Labels
from labkit.explorer.drawing.own_axes import draw_into
from labkit.explorer.drawing.style import styled
from labkit.explorer.drawing.text import is_wide
from labkit.explorer.layout import WHOLE, Layout, arranged
from labkit.explorer.sheet import Sheet
from labkit.torch_defaults import standard_defaults

EXPORT_DPI = 200
_CREATOR = "labkit, with Matplotlib"
# No dates, so that the same view gives the same bytes.
FIGURES: dict[str, dict[str, Any]] = {
    "png": {"Software": _CREATOR},
    "svg": {"Date": None, "Creator": _CREATOR},
    "pdf": {"CreationDate": None, "Creator": _CREATOR},
}


class _Page(Figure):
    """A figure that keeps its width and its text, whoever saves it."""

    def savefig(self, *args: Any, **options: Any) -> None:
        words = "".join(text.get_text() for text in self.findobj(Text))
        words += "".join(item.text for labels in self.findobj(Labels) for item in labels.items)
        with styled():
            if any(map(is_wide, words)):  # most Chinese fonts cannot be embedded as TrueType
                matplotlib.rcParams["pdf.fonttype"] = 3
            super().savefig(*args, **options)

    def get_tightbbox(self, *_: Any, **__: Any) -> Bbox:
        """Return the whole page, as matplotlib does not know where labkit's labels are."""
        return self.bbox_inches.frozen()

    def _repr_png_(self) -> bytes:
        stream = io.BytesIO()
        self.savefig(stream, format="png")
        return stream.getvalue()


def figure_of(sheet: Sheet, layout: Layout = WHOLE) -> Figure:
    """Draw a sheet on a new figure, which pyplot does not know."""
    with styled():
        return Canvas(FigureCanvasAgg(_Page()).figure).draw(sheet, layout)


def figure_in(ax: Any, sheet: Sheet, layout: Layout) -> Figure:
    """Draw one panel into the user's axes, or a pinned pair into two, and return their figure."""
    all_axes = list(np.ravel(ax))
    if not all_axes or not all(isinstance(axes, Axes) for axes in all_axes):
        raise LabError(
            f"ax is a {type(ax).__name__}. Give matplotlib axes, such as plt.subplots()[1]."
        )
    if layout.width is not None:
        raise LabError("ax has a width of its own. Leave width out, and size your figure.")
    sheet = arranged(sheet, layout)
    if len(sheet.panels) > 1:
        raise LabError(f"ax takes one panel. Give panel=, one of {', '.join(sheet.panels)}.")
    needed = sum(map(len, sheet.rows))
    if len(all_axes) != needed:
        wanted = "one" if needed == 1 else "two, for the pinned view and this one: ax=(a, b)"
        raise LabError(f"ax holds {len(all_axes)} axes. Give {wanted}.")
    with standard_defaults():
        draw_into(sheet, all_axes, titled=layout.text)
    return all_axes[0].figure.figure  # the whole, should the axes be in a subfigure


def figure_bytes(sheet: Sheet, kind: str, layout: Layout = WHOLE) -> bytes:
    """Draw a sheet as a "png", "svg" or "pdf" file, whose metadata says how it is known."""
    stream = io.BytesIO()
    origin = "".join(c if c.isprintable() else " " for c in f"Origin: {sheet.origin}.")
    metadata = FIGURES[kind] | {"Subject" if kind == "pdf" else "Description": origin}
    figure_of(sheet, layout).savefig(stream, format=kind, dpi=EXPORT_DPI, metadata=metadata)
    return stream.getvalue()
