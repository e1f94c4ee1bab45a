"""Sheets as one web page that needs no network. All text is escaped, since some is the user's."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from labkit.explorer.figures import figure_bytes
from labkit.explorer.records import versions
from labkit.explorer.result import Columns
from labkit.explorer.sheet import Sheet, value_text
from labkit.files.writing import SEAL

_START = f'<!DOCTYPE html>\n<!-- {SEAL} -->\n<html lang="en">'
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 860px; margin: 2em auto; }
img { width: 830px; max-width: 100%; }
section { border-top: 1px solid #ccc; margin-top: 2em; }
table { border-collapse: collapse; margin: 0.6em 0; }
th, td { padding: 2px 18px 2px 0; text-align: left; vertical-align: top; }
th { border-bottom: 1px solid #ccc; }
p, td { overflow-wrap: anywhere; }
"""


def page_bytes(sheets: Sequence[Sheet]) -> bytes:
    made_with = ", ".join(f"{name} {version}" for name, version in versions().items())
    parts = [
        _START,
        f'<head><meta charset="utf-8"><title>labkit report</title><style>{_STYLE}</style></head>',
        f"<body><h1>labkit report</h1><p>Made with {escape(made_with)}.</p>",
        *map(_section, sheets),
        "</body></html>\n",
    ]
    return "\n".join(parts).encode(errors="replace")


def html_table(columns: Columns) -> str:
    def row(tag: str, cells: Iterable[Any]) -> str:
        return "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells)

    rows = [
        row("th", columns),
        *(row("td", cells) for cells in zip(*columns.values(), strict=True)),
    ]
    return f"<table>{''.join(f'<tr>{cells}</tr>' for cells in rows)}</table>"


def _section(sheet: Sheet) -> str:
    picture = base64.b64encode(figure_bytes(sheet, "png")).decode()
    parts = [
        f"<section><h2>{escape(sheet.title)}</h2>",
        f'<img alt="{escape(sheet.title)}" src="data:image/png;base64,{picture}">',
        *(f"<p>{escape(paragraph)}</p>" for paragraph in sheet.summary.split("\n")),
        f"<p><b>Origin:</b> {escape(sheet.origin)}.<br><b>Data:</b> {escape(sheet.data)}.</p>",
        html_table(sheet.overview),
    ]
    if sheet.settings:
        values = list(map(value_text, sheet.settings.values()))
        parts.append(html_table({"Setting": list(sheet.settings), "Value": values}))
    if not sheet.paired:  # the overview has both sides
        exact = html_table({"Name": list(sheet.numbers), "Value": list(sheet.numbers.values())})
        parts.append(f"<details><summary>All numbers, unrounded</summary>{exact}</details>")
    return "\n".join([*parts, "</section>"])
