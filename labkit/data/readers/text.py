"""A table of numbers, as spreadsheets, pandas and numpy.savetxt write it."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from labkit.data.documents import decode_text, read_text
from labkit.data.readers.numbers import clean, is_number, to_array
from labkit.data.tensors import fit_shape
from labkit.errors import LabError

_INDEX_NAMES = {"", "index", "idx", "id", "row", "unnamed: 0", "token", "no", "no.", "序号"}


@dataclass
class Row:
    line: int
    cells: list[str]


def recognises(head: bytes) -> bool:
    return re.search(r"[\x00-\x08\x0e-\x19\x1b-\x1f]", decode_text(head)) is None


def read(path: Path, shape: tuple[int, ...] | None) -> Tensor:
    """int64 if every cell is an integer, else float64. One column comes back 1-D."""
    lines = [
        (number, line)
        for number, line in enumerate(read_text(path).replace("\x1a", "").splitlines(), start=1)
        if line.strip() and not re.match(r"\s*(#(?![A-Z/0]+[!?]|N/A)|//|\"?sep=.\"?$)", line)
    ]
    try:
        rows = _without_empty(_split(lines))
        header, body = _find_body(rows)
        body = _without_labels(header, body, shape)
        table = torch.from_numpy(to_array([(row.line, row.cells) for row in body]))
    except (LabError, csv.Error) as error:
        raise LabError(f"{path}: {error}") from None
    return table[:, 0] if table.shape[1] == 1 else table


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return [clean(cell) for cell in re.split(r"[ \t]+", line.strip())]
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    # Most lines need no cleaning, and a big file has millions of cells.
    plain = re.fullmatch(r"[-+.\deE,;\t]*", line, re.ASCII) and not re.search(r"\d-", line)
    return cells if plain else list(map(clean, cells))


def _split(lines: list[tuple[int, str]]) -> list[Row]:
    """Split by whichever delimiter leaves the most digits inside numbers."""
    sample = [line for _, line in lines[:20] + lines[-20:]]
    numeric = "\n".join(line for line in sample if not re.search(r"[^\W\deEnNaAiIfF]", line))

    def score(delimiter: str) -> int:
        cells = (cell for line in sample for cell in _cells(line, delimiter)[:50])
        return sum(len(re.findall(r"\w", cell)) for cell in cells if is_number(cell))

    present = [mark for mark in "\t;|,， " if mark in (numeric or "".join(sample))]
    delimiter = max(present or [","], key=score)
    rows = [Row(number, _cells(line, delimiter)) for number, line in lines]
    # No integer starts 05 or is -0, so two such columns are one with a decimal comma.
    pairs = delimiter == "," and all(re.fullmatch(r"-?\d+(,\d+)?", s) for s in numeric.split())
    if pairs and re.search(r"^-0,|,0\d", numeric, re.MULTILINE):
        return [Row(number, [clean(line)]) for number, line in lines]
    return rows


def _without_empty(rows: list[Row]) -> list[Row]:
    """Drop empty rows, and the empty columns of a table that does not start in cell A1."""
    rows = [row for row in rows if any(row.cells)]
    width = max((len(row.cells) for row in rows), default=0)
    for row in rows:
        row.cells += [""] * (width - len(row.cells))
    used = [column for column in range(width) if any(row.cells[column] for row in rows)]
    if len(used) == width:
        return rows
    return [Row(row.line, [row.cells[column] for column in used]) for row in rows]


def _is_words(cells: list[str]) -> bool:
    """Whether a row is a title, a header or a note, and not data with a fault in it."""
    filled = [cell for cell in cells[:50] if cell]
    numbers = sum(map(is_number, filled))
    if numbers == 0:
        return not all(re.match(r"[-+.\d#]", cell) for cell in filled)
    return not is_number(filled[0]) and (
        2 * numbers < len(filled) or 2 * numbers < len(cells[:50]) - 1
    )


def _find_body(rows: list[Row]) -> tuple[Row | None, list[Row]]:
    data = [position for position, row in enumerate(rows) if not _is_words(row.cells)]
    if not data:
        raise LabError("found no rows of numbers. It should be a table with one number per cell.")
    header = rows[data[0] - 1] if data[0] else None
    body = rows[data[0] : data[-1] + 1]
    for row in rows[data[-1] + 1 :]:
        if len(row.cells) > 1 and all(row.cells):
            body.append(row)  # as wide as the data, so no footnote: let it be reported
    body = [row for row in body if header is None or row.cells != header.cells]
    used = [c for c in range(len(body[0].cells)) if any(row.cells[c] for row in body)]
    if header and all(header.cells) and len(used) > 1:
        used = list(range(len(header.cells)))  # a titled column without values is a fault
    for row in [*body, *([header] if header else [])]:
        row.cells = [row.cells[column] for column in used]
    return header, body


def _without_labels(
    header: Row | None, body: list[Row], shape: tuple[int, ...] | None
) -> list[Row]:
    """Drop the column numbers and the index that pandas writes, and columns of words."""
    first = body[0].cells
    if len(body) > 1 and len(first) > 1 and header is None:
        corner = not is_number(first[0]) and (not first[0] or is_number(body[1].cells[0]))
        if corner and _counts_up(first[1:]):
            header, body = body[0], body[1:]
        elif first[0] == "0" and _counts_up(first) and _is_column_numbers(body, shape):
            body = body[1:]
    column = [row.cells[0] for row in body]
    title = None if header is None else header.cells[0].lower()
    is_index = title in _INDEX_NAMES and _counts_up(column)
    dropped = {0} if is_index or not any(map(is_number, column)) else set()
    dropped |= {c for c, cell in enumerate(first) if not is_number(cell) and _is_notes(body, c)}
    if not 0 < len(dropped) < len(first):
        return body
    return [Row(r.line, [cell for c, cell in enumerate(r.cells) if c not in dropped]) for r in body]


def _is_notes(body: list[Row], column: int) -> bool:
    """Whether a column holds words alone, and not marks for missing numbers."""
    cells = {row.cells[column].lower() for row in body} - {"", "n/a", "na", "null", "none"}
    return len(body) > 1 and bool(cells) and all(c[0].isalpha() and not is_number(c) for c in cells)


def _is_column_numbers(body: list[Row], shape: tuple[int, ...] | None) -> bool:
    """Whether a first row 0, 1, 2... is a header. Above floats it could be either."""
    width = len(body[0].cells)
    if shape is not None and -1 not in shape:
        return fit_shape(shape, (len(body) - 1) * width) is not None
    if all(re.fullmatch(r"[-+]?\d+", cell) for row in body[1:50] for cell in row.cells):
        return False
    raise LabError(
        f"line {body[0].line} counts 0, 1, ..., so it may be a header or data. Give shape="
        f"({len(body) - 1}, {width}) to skip it, or shape=({len(body)}, {width}) to keep it."
    )


def _counts_up(cells: Iterable[str]) -> bool:
    texts = list(cells)
    return any(texts == [str(start + n) for n in range(len(texts))] for start in (0, 1))
