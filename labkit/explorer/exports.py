"""Export a view: to the browser, or to files on the server. Both use the whole data."""

import csv
import hashlib
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from labkit.errors import LabError
from labkit.explorer.figures import FIGURES, figure_bytes
from labkit.explorer.layout import WHOLE, Layout, arranged
from labkit.explorer.pages import page_bytes
from labkit.explorer.records import record_of, write_record
from labkit.explorer.sheet import Sheet
from labkit.explorer.view import View
from labkit.files.documents import dump_json, stamped_kind
from labkit.files.writing import (
    check_replaceable,
    destination,
    sealed,
    unchanged,
    unsealed,
    writable_folder,
    write_files,
)
from labkit.torch_defaults import standard_defaults

_FIGURE_KINDS = [*FIGURES, "html"]
KINDS = [*_FIGURE_KINDS, "csv", "json"]


def export(view: View, path: Path, inputs: bool = False, layout: Layout = WHOLE) -> list[Path]:
    """Write the figure with a .csv, a .json and the study's attachments beside it.

    Texts, tokens and tensors are written only with `inputs`, and then for their owner alone.
    """
    path = destination(path)
    files = _unsealed_files(view, _figure_kind(path), path, inputs, layout)
    record, siblings = _place_of_record(view, path, inputs, layout)
    for kind in ("csv", *view.sheet(whole=True).files, "json"):
        files |= _unsealed_files(view, kind, record.with_suffix(f".{kind}"), inputs, layout)
    # The new record vouches for the same view's other figures too.
    kept = {figure: figure.read_bytes() for figure in siblings}
    new = {path.with_name(name): data for name, data in files.items()}
    write_files(
        kept | new, like=_sources([view]), private=inputs, beside=[path.with_suffix(".json")]
    )
    return list(new)


def check_export(path: Path, attachments: Iterable[str] = ()) -> None:
    """Refuse now what `export` would refuse after long work. Attachments are suffixes."""
    path = destination(path)
    _figure_kind(path)
    writable_folder(path)
    record = _own_record(path) or path.with_suffix(".json")
    beside = [record.with_suffix(f".{kind}") for kind in ("csv", *attachments, "json")]
    check_replaceable([path, *beside])


def write_report(parts: Sequence[View | Figure | str], path: Path, inputs: bool = False) -> Path:
    """Write views, and the user's own figures and words, to one .html file. Return its path.

    Passages of the user's texts are written only with `inputs`, and then for their owner alone.
    """
    if path.suffix.lower() != ".html":
        raise LabError(f"{path} must end in .html.")
    sheets = [part.sheet(whole=True) if isinstance(part, View) else part for part in parts]
    page = page_bytes(sheets, inputs=inputs)
    views = [part for part in parts if isinstance(part, View)]
    return write_files({path: page}, like=_sources(views), private=inputs)[0]


def download_name(view: View, kind: str, layout: Layout = WHOLE) -> str:
    """Name a download by its study and changed settings, and a hash that tells views apart."""
    changed = view.settings.model_dump(exclude_defaults=True)
    words = [f"{name}-{changed[name]}" for name in view.relevant if name in changed]
    described = "_".join(filter(None, [view.study.name, layout.panel, *words]))
    label = re.sub(r"[^\w.-]", "", described)[:60]
    record = record_of(view, Path.cwd()) | asdict(layout)
    digest = hashlib.sha256(dump_json(record).encode()).hexdigest()
    return f"{label}_{digest[:6]}.{kind}"


def files_of(
    view: View, kind: str, path: Path, inputs: bool = False, layout: Layout = WHOLE
) -> dict[str, bytes]:
    """Return one kind of export by file name. With `inputs`, it may bring the user's data."""
    return sealed(_unsealed_files(view, kind, path, inputs, layout))


def _figure_kind(path: Path) -> str:
    kind = path.suffix.lower().removeprefix(".")
    if kind not in _FIGURE_KINDS:
        raise LabError(f"{path} must end in .html, .png, .svg or .pdf.")
    return kind


@standard_defaults()
def _unsealed_files(
    view: View, kind: str, path: Path, inputs: bool, layout: Layout
) -> dict[str, bytes]:
    sheet = arranged(view.sheet(whole=True), layout)
    if kind == "json":
        return write_record(view, path, inputs, layout)
    if kind in FIGURES:
        return {path.name: figure_bytes(sheet, kind, layout)}
    if kind == "html":
        return {path.name: page_bytes([sheet], layout, inputs)}
    if kind == "csv":
        return {path.name: _csv_bytes(sheet)}
    attached = sheet.files[kind].files(Path(path.name), inputs)
    return {file.name: data for file, data in attached.items()}


def _place_of_record(
    view: View, figure: Path, inputs: bool, layout: Layout
) -> tuple[Path, list[Path]]:
    """Return where the figure's record goes, and the other figures that share it.

    That is k.json for k.svg, or k.svg.json where k.json describes a k.png of another view.
    """
    shared = figure.with_suffix(".json")
    if own := _own_record(figure):
        return own, []
    others = [figure.with_suffix(f".{kind}") for kind in _FIGURE_KINDS]
    others = [other for other in others if other != figure and other.is_file()]
    others = [other for other in others if not other.with_name(f"{other.name}.json").exists()]
    if not others or not shared.is_file():
        return shared, []
    if unsealed(shared.read_bytes()) != write_record(view, shared, inputs, layout)[shared.name]:
        return figure.with_name(f"{figure.name}.json"), []
    return shared, [file for file in unchanged([*others, shared]) if file != shared]


def _own_record(figure: Path) -> Path | None:
    """Return k.svg.json if k.svg has that already, or if k.json is a saved result."""
    own = figure.with_name(f"{figure.name}.json")
    is_taken = stamped_kind(figure.with_suffix(".json")) not in (None, "record")
    return own if is_taken or own.exists() else None


def _csv_bytes(sheet: Sheet) -> bytes:
    """Return the sheet's tables as one CSV, whose first column names the table of each row."""
    header = dict.fromkeys(["table", *(column for _, table in sheet.tables for column in table)])
    stream = io.StringIO()
    writer = csv.DictWriter(stream, list(header))
    writer.writeheader()
    for name, table in sheet.tables:
        for row in zip(*table.values(), strict=True):
            writer.writerow({"table": name} | dict(zip(table, map(_cell, row), strict=True)))
    text = stream.getvalue()
    encoding = "utf-8" if text.isascii() else "utf-8-sig"  # Excel needs the byte order mark
    return text.encode(encoding, errors="replace")


def _cell(value: Any) -> Any:
    """Return a value for the CSV. A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return str(value) if isinstance(value, np.generic) else value


def _sources(views: Sequence[View]) -> list[Path]:
    """Return the files that the views read, as an export is no more open than those."""
    sides = [side for view in views for side in (view, view.pinned) if side]
    return [given.file for side in sides for given in side.context.inputs.values() if given.file]
