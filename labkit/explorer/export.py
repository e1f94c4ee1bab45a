"""Turn a view into files: a figure, its numbers as CSV, and the record that replays it."""

import csv
import io
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.text import Text

from labkit.data.documents import write_file
from labkit.errors import LabError
from labkit.explorer.canvas import Canvas
from labkit.explorer.labels import Labels
from labkit.explorer.records import write_record
from labkit.explorer.study import Result
from labkit.explorer.style import columns, styled
from labkit.explorer.view import View

# No dates, so that the same view gives the same bytes.
FIGURES: dict[str, dict[str, Any]] = {
    "png": {},
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}
_OWN_FILES = {".csv": b"table,name,value", ".json": b"labkit-record", ".yaml": b"exclude:"}


def figure_kind(path: Path) -> str:
    if path.suffix.lower()[1:] not in FIGURES:
        raise LabError(f"{path} must end in .png, .svg or .pdf.")
    return path.suffix.lower()[1:]


def figure_bytes(view: View, result: Result, kind: str) -> bytes:
    figure, stream = Canvas(view.study.panels).draw(result), io.BytesIO()
    words = "".join(text.get_text() for text in figure.findobj(Text))
    words += "".join(item.text for labels in figure.findobj(Labels) for item in labels.items)
    with styled():
        if columns(words) > len(words):  # most Chinese fonts cannot be embedded as TrueType
            matplotlib.rcParams["pdf.fonttype"] = 3
        figure.savefig(stream, format=kind, dpi=200, metadata=FIGURES[kind])
    return stream.getvalue()


def csv_bytes(result: Result) -> bytes:
    """One sheet. Its first column names the table that each row belongs to."""
    facts = {"origin": result.origin, "data": result.data, **result.numbers}
    tables = {"summary": {"name": list(facts), "value": list(facts.values())}, **result.tables}
    header = dict.fromkeys(["table", *(column for table in tables.values() for column in table)])
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(header))
    writer.writeheader()
    for name, table in tables.items():
        for row in zip(*table.values(), strict=True):
            writer.writerow({"table": name} | dict(zip(table, map(_cell, row), strict=True)))
    text = stream.getvalue()
    return text.encode(
        "utf-8" if text.isascii() else "utf-8-sig", "replace"
    )  # Excel needs the mark


def download(view: View, result: Result, kind: str) -> dict[str, bytes]:
    """The files of one export button, by name."""
    name = f"{view.study.name}.{kind}"
    if kind == "json":
        return write_record(view, result, Path(name))
    if kind in FIGURES:
        return {name: figure_bytes(view, result, kind)}
    return {name: csv_bytes(result) if kind == "csv" else result.files[kind].encode()}


def export(view: View, path: Path) -> tuple[Result, list[Path]]:
    """Write the figure with a .csv and a .json beside it, computed on the whole data."""
    path, kind = path.expanduser(), figure_kind(path)
    result = view.compute(whole=True)
    files = {path.name: figure_bytes(view, result, kind), f"{path.stem}.csv": csv_bytes(result)}
    files |= {f"{path.stem}.{suffix}": text.encode() for suffix, text in result.files.items()}
    files |= write_record(view, result, path.with_suffix(".json"))
    targets = {path.with_name(name): data for name, data in files.items()}
    for target in targets:
        _refuse_foreign(target)
    for target, data in targets.items():
        write_file(target, data)
    return result, list(targets)


def _refuse_foreign(path: Path) -> None:
    """The user names only the figure, so a file beside it may be their data."""
    if path.suffix in _OWN_FILES and path.is_file():
        with path.open("rb") as file:
            head = file.read(64)
        if head and _OWN_FILES[path.suffix] not in head:
            raise LabError(f"{path} exists and is not a labkit export. Choose another name.")


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return str(value) if isinstance(value, np.generic) else value
