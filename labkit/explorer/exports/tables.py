"""A sheet's numbers as one CSV. Its first column names the table that each row belongs to."""

import csv
import io
from typing import Any

import numpy as np

from labkit.explorer.sheets.sheet import Sheet


def csv_bytes(sheet: Sheet) -> bytes:
    header = dict.fromkeys(["table", *(column for _, table in sheet.tables for column in table)])
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(header))
    writer.writeheader()
    for name, table in sheet.tables:
        for row in zip(*table.values(), strict=True):
            writer.writerow({"table": name} | dict(zip(table, map(_cell, row), strict=True)))
    text = stream.getvalue()
    return text.encode(
        "utf-8" if text.isascii() else "utf-8-sig", "replace"
    )  # Excel needs the mark


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return str(value) if isinstance(value, np.generic) else value
