"""Export a view: to the browser, or to files on the server. Both use the whole data."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from labkit.data.documents import stamp_mark
from labkit.data.writing import destination, holds, refuse_foreign, write_files
from labkit.errors import LabError
from labkit.explorer.exports import pages
from labkit.explorer.exports.figures import FIGURE_MARK, FIGURES, figure_bytes
from labkit.explorer.exports.records import write_record
from labkit.explorer.exports.tables import csv_bytes
from labkit.explorer.view import View

KINDS = [*FIGURES, "html", "csv", "json"]
# Regular expressions for a file that labkit wrote.
_MARKS = {
    **dict.fromkeys(FIGURES, FIGURE_MARK.encode()),
    "csv": rb"\A(\xef\xbb\xbf)?table,(name,value|point,)",
    "html": rb"\A" + re.escape(pages.START.encode()),
    "json": stamp_mark("record"),
}
# The figures and exclude lists beside a record of version 1 have no mark of labkit's.
_FIRST_RECORD = stamp_mark("record") + rb',\s*"format_version": 1\b'
_UNMARKED = rb"\Aexclude:|Matplotlib v"


def figure_kind(path: Path) -> str:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in (*FIGURES, "html"):
        raise LabError(f"{path} must end in .html, .png, .svg or .pdf.")
    return kind


def files_of(view: View, kind: str, path: Path) -> dict[str, bytes]:
    """One kind of export by file name. A record may bring its inputs with it."""
    sheet = view.sheet(whole=True)
    if kind == "json":
        return write_record(view, path)
    if kind in FIGURES:
        return {path.name: figure_bytes(sheet, kind)}
    if kind == "html":
        return {path.name: pages.page_bytes([sheet])}
    if kind == "csv":
        return {path.name: csv_bytes(sheet)}
    return {file.name: data for file, data in sheet.files[kind].files(Path(path.name)).items()}


def export(view: View, path: Path) -> list[Path]:
    """Write the figure with a .csv, a .json and the study's attachments beside it."""
    path = destination(path)
    marks = _marks(path, {kind: each.mark for kind, each in view.sheet(whole=True).files.items()})
    files, mains = {}, {}
    for main in marks:
        for name, data in files_of(view, main.suffix[1:].lower(), main).items():
            files[path.with_name(name)], mains[path.with_name(name)] = data, main
    # What a file brings with it is labkit's if that file is.
    return write_files(files, lambda file: _is_ours(marks, mains[file]))


def check_export(path: Path, attachments: Mapping[str, bytes]) -> None:
    """Refuse now what `export` would refuse after long work. Attachments are marks by suffix."""
    marks = _marks(destination(path), attachments)
    refuse_foreign(marks, partial(_is_ours, marks))


def write_report(views: Sequence[View], path: Path) -> Path:
    if path.suffix.lower() != ".html":
        raise LabError(f"{path} must end in .html.")
    page = pages.page_bytes([view.sheet(whole=True) for view in views])
    return write_files({path: page}, partial(holds, mark=_MARKS["html"]))[0]


def _marks(figure: Path, attachments: Mapping[str, bytes]) -> dict[Path, bytes]:
    beside = {"csv": _MARKS["csv"], **attachments, "json": _MARKS["json"]}
    marks = {figure: _MARKS[figure_kind(figure)]}
    return marks | {figure.with_suffix(f".{kind}"): mark for kind, mark in beside.items()}


def _is_ours(marks: Mapping[Path, bytes], path: Path) -> bool:
    return holds(path, marks[path]) or (
        holds(path.with_suffix(".json"), _FIRST_RECORD) and holds(path, _UNMARKED)
    )
