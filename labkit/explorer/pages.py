"""Sheets as one web page that needs no network."""

import base64
from collections.abc import Sequence

import jinja2

from labkit.explorer.figures import figure_bytes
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


def page_bytes(sheets: Sequence[Sheet]) -> bytes:
    """Return an HTML page in UTF-8, with each sheet's figure, words, settings and numbers."""
    pictures = [base64.b64encode(figure_bytes(sheet, "png")).decode() for sheet in sheets]
    page = _TEMPLATES.get_template("report.html").render(
        sheets=sheets, pictures=pictures, versions=versions(), seal=SEAL
    )
    return page.encode(errors="replace")
