"""Sheets as one web page that needs no network."""

import base64
import io
import re
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure

from labkit.explorer.figures import EXPORT_DPI, figure_bytes
from labkit.explorer.layout import WHOLE, Layout
from labkit.explorer.records import versions
from labkit.explorer.sheet import Sheet, value_text
from labkit.files.writing import SEAL

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("labkit.explorer"),
    autoescape=True,  # titles, names and summaries hold the user's text
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["value_text"] = value_text
_TEMPLATES.globals["zip"] = zip


def page_bytes(
    parts: Sequence[Sheet | Figure | str], layout: Layout = WHOLE, inputs: bool = False
) -> bytes:
    """Return an HTML page in UTF-8: sheets with their numbers, and the user's figures and words.

    Listings that quote the user's texts are there only with `inputs`.
    """
    page = _TEMPLATES.get_template("report.html").render(
        parts=[_shown(part, layout) for part in parts],
        inputs=inputs,
        versions=versions(),
        seal=SEAL,
    )
    return page.encode(errors="replace")


def _shown(part: Sheet | Figure | str, layout: Layout) -> dict[str, Any]:
    if isinstance(part, str):
        return {"paragraphs": re.split(r"\n\s*\n", part)}
    if isinstance(part, Sheet):
        picture = figure_bytes(part, "png", layout)
        return {
            "sheet": part,
            "picture": base64.b64encode(picture).decode(),
            "inches": layout.width,
        }
    stream = io.BytesIO()
    part.savefig(stream, format="png", dpi=EXPORT_DPI)
    return {"picture": base64.b64encode(stream.getvalue()).decode(), "inches": part.get_figwidth()}
