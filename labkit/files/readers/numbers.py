"""Numbers as people and spreadsheets spell them."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from labkit.errors import LabError

_MISSING = ("nan", "na", "n/a", "#n/a", "<na>", "null", "none")
EXACT_IN_FLOAT = 2**53
_PLAIN = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]+)?")
_SPELLED = {
    mark: re.compile(
        rf"[-+]?(nan|inf(inity)?|(?=\{mark}?\d)"
        rf"(\d*|[1-9]\d{{0,2}}(\{group}\d{{2,3}})*\{group}\d{{3}})"
        rf"(\{mark}\d*)?(e[-+]?\d+)?)",
        re.I,
    )
    for mark, group in (".,", ",.")
}


def clean(cell: str) -> str:
    """Undo typography: wide digits, real minus signs, brackets for negatives, spaced thousands."""
    if _PLAIN.fullmatch(text := cell.strip()):
        return text
    text = unicodedata.normalize("NFKC", text).strip(" \t\"'\u200b\ufeff")
    text = text.replace("−", "-").replace("–", "-").replace("∞", "inf").removeprefix('="')
    text = re.sub(r"^\((\d[^()]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", text)
    if re.fullmatch(r"[-+]?\d{1,3}([ '’]\d{3})+([.,]\d+)?", text):
        return re.sub(r"[ '’]", "", text)
    return "nan" if text.lower() in _MISSING else text


def clean_all(cells: np.ndarray) -> np.ndarray:
    """Apply `clean` to an array of cells."""
    # Most files need no cleaning, and a big one has millions of cells.
    text = "\n".join([*cells.ravel().tolist(), ""])
    if re.fullmatch(r"[-+.,0-9eE\n]*", text) and "-\n" not in text:
        return cells
    return np.asarray(np.frompyfunc(clean, 1, 1)(cells))


def is_number(cell: str) -> bool:
    """Say whether a clean cell is a number, with either decimal mark."""
    return len(cell) < 400 and any(pattern.fullmatch(cell) for pattern in _SPELLED.values())


def is_integer(cell: str) -> bool:
    """Say whether a clean cell is a plain integer."""
    return re.fullmatch(r"[-+]?\d{1,400}", cell) is not None


def to_array(cells: np.ndarray, mark: str, place: Callable[[int], str]) -> tuple[np.ndarray, str]:
    """Return clean cells as int64 if all are integers, else float64, and the decimal mark.

    `mark` is the one that earlier cells showed, or "". `place` says where a cell is in the file.
    """
    text = "".join(cells.tolist())
    if "," in text or "_" in text or mark == ",":  # Python would take 1_0 for 10
        mark = mark or _decimal_mark(cells, place)
        _check(cells, mark, place)
        plain = str.maketrans({",": ".", ".": None} if mark == "," else {",": None})
        cells = np.array([cell.translate(plain) for cell in cells], dtype=object)
    elif "." in text:
        mark = "."
    try:
        return cells.astype(np.int64), mark
    except (ValueError, OverflowError):
        return _floats(cells, place), mark


def _floats(cells: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    try:
        return cells.astype(np.float64)
    except ValueError as error:
        _check(cells, ".", place)
        raise LabError(f"{error}. Write plain numbers.") from None


def first_changed(cells: np.ndarray, values: np.ndarray) -> int | None:
    """Find an integer that float64 rounded, or a number that it made infinite."""
    if values.dtype == np.int64:
        return None
    for at in np.flatnonzero(abs(values) >= EXACT_IN_FLOAT).tolist():
        cell, value = cells[at], float(values[at])
        if int(cell) != value if is_integer(cell) else np.isinf(value) and cell[-1].isdigit():
            return int(at)
    return None


def first_grouped(cells: np.ndarray) -> int | None:
    """Find the first cell with a point, if every point may separate thousands, as in 1.300."""
    pointed = [at for at, cell in enumerate(cells) if "." in cell]
    if pointed and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", cells[at]) for at in pointed):
        return pointed[0]
    return None


def _check(cells: np.ndarray, mark: str, place: Callable[[int], str]) -> None:
    for at, cell in enumerate(cells):
        if not is_number(cell):
            if cell in ("..", "..."):
                raise LabError(f"{place(at)} is dots, for values left out. Save the whole table.")
            problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
            raise LabError(f"{place(at)} {problem}. Write a number, or nan for a missing one.")
        if not _SPELLED[mark].fullmatch(cell):
            raise LabError(
                f"{place(at)} holds {cell!r}, but other cells mark decimals with {mark!r}. "
                "Use one decimal mark."
            )


def _decimal_mark(cells: np.ndarray, place: Callable[[int], str]) -> str:
    for cell in cells:
        marks = [mark for mark, pattern in _SPELLED.items() if pattern.fullmatch(cell)]
        if len(marks) == 1:
            return marks[0]
    for at, cell in enumerate(cells):
        if "," in cell and is_number(cell):
            raise LabError(
                f"{place(at)} holds {cell!r}, whose comma may mark decimals or thousands. Save "
                "the file with decimal points and no thousands separators."
            )
    return "."
