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
    if kind == "csv":
        return {path.name: csv_bytes(sheet)}
    return {file.name: data for file, data in sheet.files[kind].files(Path(path.name)).items()}


def export(view: View, path: Path) -> list[Path]:
    """Write the figure with a .csv, a .json and the study's attachments beside it."""
    path = path.expanduser()
    files = files_of(view, figure_kind(path), path)
    _refuse_foreign(path)
    attachments = view.sheet(whole=True).files
    for kind in ("csv", *attachments, "json"):
        main = path.with_suffix(f".{kind}")
        part = files_of(view, kind, main)
        if kind in attachments:
            _refuse_other_kind(main, [*map(path.with_name, part)], attachments[kind].start)
        else:
            _refuse_foreign(main)
        files |= part
    return _write({path.with_name(name): data for name, data in files.items()})


def write_report(views: Sequence[View], path: Path) -> Path:
    if path.suffix.lower() != ".html":
        raise LabError(f"{path} must end in .html.")
    page = pages.page_bytes([view.sheet(whole=True) for view in views])
    _refuse_foreign(path.expanduser())
    return _write({path.expanduser(): page})[0]


def _write(files: dict[Path, bytes]) -> list[Path]:
    for path, data in files.items():
        write_file(path, data)
    return list(files)


def _refuse_foreign(path: Path) -> None:
    """The user names only the figure, so a file beside it may be their data."""
    if (marks := _OWN_FILES.get(path.suffix.lower())) and path.is_file():
        head = _head(path)
        if head and not any(mark in head for mark in marks):
            raise LabError(f"{path} exists and is not a labkit export. Choose another name.")


def _refuse_other_kind(main: Path, paths: Sequence[Path], start: bytes) -> None:
    """An attachment's files are replaced together, and only by another of their kind."""
    taken = [path for path in paths if _head(path)]
    if taken and not _head(main).startswith(start):
        raise LabError(
            f"{taken[-1]} exists and is not a labkit export of this study. Choose another name."
        )


def _head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)
