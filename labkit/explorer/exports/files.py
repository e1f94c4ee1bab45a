"""Export a view: to the browser, or to files on the server. Both use the whole data."""

from collections.abc import Sequence
from pathlib import Path

from labkit.data.documents import write_file
from labkit.errors import LabError
from labkit.explorer.exports import pages
from labkit.explorer.exports.figures import FIGURES, figure_bytes
from labkit.explorer.exports.records import write_record
from labkit.explorer.exports.tables import csv_bytes
from labkit.explorer.view import View

KINDS = [*FIGURES, "html", "csv", "json"]
# What the head of a file holds if labkit wrote it.
_OWN_FILES = {
    ".csv": (b"table,name,value", b"table,point,"),
    ".html": (pages.START.encode(),),
    ".json": (b"labkit-record",),
    ".yaml": (b"exclude:",),
}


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
    return {path.name: csv_bytes(sheet) if kind == "csv" else sheet.files[kind].encode()}


def export(view: View, path: Path) -> list[Path]:
    """Write the figure with a .csv and a .json beside it."""
    path = path.expanduser()
    files = files_of(view, figure_kind(path), path)
    for kind in ("csv", *view.sheet(whole=True).files, "json"):
        files |= files_of(view, kind, path.with_suffix(f".{kind}"))
    return _write({path.with_name(name): data for name, data in files.items()})


def write_report(views: Sequence[View], path: Path) -> Path:
    if path.suffix.lower() != ".html":
        raise LabError(f"{path} must end in .html.")
    page = pages.page_bytes([view.sheet(whole=True) for view in views])
    return _write({path.expanduser(): page})[0]


def _write(files: dict[Path, bytes]) -> list[Path]:
    for path in files:
        _refuse_foreign(path)
    for path, data in files.items():
        write_file(path, data)
    return list(files)


def _refuse_foreign(path: Path) -> None:
    """The user names only the figure, so a file beside it may be their data."""
    if (marks := _OWN_FILES.get(path.suffix.lower())) and path.is_file():
        with path.open("rb") as file:
            head = file.read(64)
        if head and not any(mark in head for mark in marks):
            raise LabError(f"{path} exists and is not a labkit export. Choose another name.")
