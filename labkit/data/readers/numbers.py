"""Numbers as people and spreadsheets spell them."""

import re
import unicodedata

import numpy as np

from labkit.errors import LabError

_NUMBER = re.compile(
    r"[-+]?(nan|inf(inity)?|(\d[\d.,]*\d|\d)?[.,]?\d*(?<=[\d.])(e[-+]?\d+)?)", re.I
)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+") for mark in ".,"}


def clean(cell: str) -> str:
    """Undo typography: wide digits, real minus signs, brackets for negatives, spaced thousands."""
    text = unicodedata.normalize("NFKC", cell).strip(" \t\"'\u200b\ufeff")
    text = text.replace("−", "-").replace("–", "-").replace("∞", "inf").removeprefix('="')
    text = re.sub(r"^\((\d[^()]*)\)$|^(\d[\d.,]*)-$", r"-\1\2", text)
    if re.fullmatch(r"[-+]?\d{1,3}([ '’]\d{3})+([.,]\d+)?", text):
        return re.sub(r"[ '’]", "", text)
    return text


def is_number(cell: str) -> bool:
    return len(cell) < 400 and cell != "." and _NUMBER.fullmatch(cell) is not None


def to_array(rows: list[tuple[int, list[str]]]) -> np.ndarray:
    """Rows of (line number, cells) as int64 if all are integers, else as float64."""
    if any("," in "".join(cells) for _, cells in rows):
        decimal = _decimal_mark(rows)
        table = str.maketrans({",": ".", ".": None} if decimal == "," else {",": None})
        rows = [(line, [cell.translate(table) for cell in cells]) for line, cells in rows]
    try:
        return np.array([cells for _, cells in rows], dtype=np.int64)
    except (ValueError, OverflowError):
        return np.stack([_floats(line, cells) for line, cells in rows])


def _floats(line: int, cells: list[str]) -> np.ndarray:
    values = []
    for column, cell in enumerate(cells, start=1):
        try:
            values.append(float(cell))
        except ValueError:
            problem = f"holds {cell[:40]!r}, which is not a number" if cell else "is empty"
            raise LabError(
                f"line {line}, column {column} {problem}. Every row needs {len(cells)} numbers; "
                "write nan for a missing one."
            ) from None
    return np.array(values)


def _decimal_mark(rows: list[tuple[int, list[str]]]) -> str:
    """The one decimal mark of a file with commas in its numbers."""
    proofs: dict[str, str] = {}
    doubt = ""
    for line, cells in rows:
        for cell in filter(is_number, cells):
            marks = re.findall(r"[.,]", cell)
            if marks and not _GROUPED[marks[-1]].fullmatch(cell):
                proofs.setdefault(marks[-1], f"{cell!r} on line {line}")
            elif len(marks) > 1:
                proofs.setdefault("." if marks[0] == "," else ",", f"{cell!r} on line {line}")
            elif marks == [","]:
                doubt = doubt or f"{cell!r} on line {line}"
    if len(proofs) == 2:
        raise LabError(f"{proofs['.']} and {proofs[',']} use different decimal marks. Use one.")
    if doubt and not proofs:
        raise LabError(
            f"in {doubt}, the comma may mark decimals or thousands. Save the file with decimal "
            "points and no thousands separators."
        )
    return next(iter(proofs), ".")
