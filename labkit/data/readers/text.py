"""What counts as a tensor in a table, as spreadsheets, pandas and numpy.savetxt write it."""

import re
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from labkit.data.documents import open_text
from labkit.data.readers.cells import Block, read_blocks
from labkit.data.readers.numbers import EXACT_IN_FLOAT, is_integer, is_number, to_array
from labkit.data.tensors import fit_shape
from labkit.errors import LabError, LabWarning

_INDEX_NAMES = {"index", "idx", "id", "row", "token", "no", "no.", "序号"}
_NO_NUMBERS = "found no rows of numbers. It should be a table with one number per cell."
_EMPTY = "line {} has no numbers, and is left out. Write nan for a missing one."
_WORDS = "the words in column {} are left out."
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d")

Doubts = dict[str, str]  # by kind, so that each is said once


def recognises(head: bytes) -> bool:
    """Text has no control characters, at one of the widths that a character can have."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff")):
        views = [head.decode(wide, errors="ignore") for wide in ("utf-16", "utf-32")]
    else:
        # Any bytes are UTF-16 of a sort, but only a table is then mostly digits.
        views = [head.decode(wide, errors="ignore") for wide in ("utf-16-le", "utf-16-be")]
        views = [view for view in views if 2 * len(re.findall(r"[ -~\s]", view)) > len(view) > 1]
        views.append(head.decode("latin-1"))
    return any(view and not _CONTROL.search(view) for view in views)


def read(
    path: Path, shape: tuple[int, ...] | None, header: bool | None = None, index: bool | None = None
) -> Tensor:
    """int64 if every cell is an integer, else float64. One column comes back 1-D.

    `header` and `index` say whether the first row and the first column are labels.
    """
    doubts: Doubts = {}
    with open_text(path) as file:
        try:
            table = _read_table(read_blocks(file), shape, header, index, doubts)
        except LabError as error:
            raise LabError(f"{path}: {error}") from None
    for doubt in doubts.values():
        warnings.warn(f"{path}: {doubt}", LabWarning, stacklevel=2)
    return torch.from_numpy(table[:, 0] if table.shape[1] == 1 else table)


def _read_table(
    blocks: Iterator[Block],
    shape: tuple[int, ...] | None,
    header: bool | None,
    index: bool | None,
    doubts: Doubts,
) -> np.ndarray:
    """The first block settles the layout, and the others are held to it."""
    if (first := next(blocks, None)) is None:
        raise LabError(_NO_NUMBERS)
    titles, first = _split_header(first, header, doubts)
    rows = _data_rows(chain([first], blocks), titles, doubts)
    if (body := next(rows, None)) is None:
        raise LabError(_NO_NUMBERS)
    columns, labels = _choose_columns(titles, body.cells, index, doubts)
    table = _join(_numbers(chain([body], rows), columns, labels, doubts), doubts)
    table = table.reshape(-1, len(columns))
    if index and header is None and not titles and not body.cells[0, labels[-1]]:
        raise LabError(f"line {body.lines[0]} has no label. Give header=True or header=False.")
    top = body.cells[0, columns]
    may_be_header = header is None and not any(titles) and top[0] == "0" and _counts_up(top)
    if may_be_header and len(table) > 1 and _is_header(table, body.lines[0], shape, doubts):
        return table[1:]
    return table


def _is_words(row: np.ndarray, width: int) -> bool:
    """Whether a row is a title, a header or a note, and not data with a fault in it."""
    filled = list(islice(filter(None, row), 50))
    numbers = sum(map(is_number, filled))
    if numbers == 0:
        return not filled or not all(re.match(r"[-+.\d#]", cell) for cell in filled)
    return not is_number(filled[0]) and 2 * numbers < max(len(filled), min(width, 50) - 1)


def _split_header(block: Block, header: bool | None, doubts: Doubts) -> tuple[list[str], Block]:
    """The titles of the columns, if any, and the rows below them."""
    if header is False:
        return [], block
    widths = (block.cells != "").sum(axis=1)
    width = widths.max()
    start = next((at for at, row in enumerate(block.cells) if not _is_words(row, width)), None)
    if start is None:
        raise LabError(_NO_NUMBERS)
    above = np.flatnonzero(widths[:start]).tolist()
    columns = np.flatnonzero(block.cells[start])
    is_titled = bool(above) and all(block.cells[above[-1], columns[1:]])
    if not is_titled and (header or _is_numbered(block.cells[start:])):
        above.append(start)
    for at in above if header is None else ():
        row = block.cells[at]
        is_pandas = list(row[:2]) == ["", "0"]
        if not is_pandas and any(is_number(cell) or _DECIMAL.search(cell) for cell in row):
            doubts["header"] = (
                f"line {block.lines[at]} holds a number, but is left out as a heading. "
                "Give header=True if it is one, or header=False if it is data."
            )
    return (list(block.cells[above[-1]]), block[above[-1] + 1 :]) if above else ([], block)


def _is_numbered(cells: np.ndarray) -> bool:
    """Whether the first row numbers the columns, beside a corner above the rows' labels."""
    if len(cells) < 2 or is_number(corner := cells[0, 0]) or not (label := cells[1, 0]):
        return False
    if not is_number(label):
        return not corner
    return _counts_up(filter(None, cells[0, 1:]))


def _data_rows(blocks: Iterable[Block], titles: list[str], doubts: Doubts) -> Iterator[Block]:
    """Without empty rows, repeats of the header, and notes below the table."""
    note, width = 0, 0
    for block in blocks:
        filled = block.cells != ""
        empty = ~filled.any(axis=1)
        if empty.any():
            line = block.lines[empty.argmax()]
            doubts.setdefault("empty", _EMPTY.format(line))
        if titles and not all(map(is_number, titles)):
            repeats = (block.cells[:, : len(titles)] == np.array(titles, object)).all(axis=1)
            empty |= repeats
        block, widths = block[~empty], filled.sum(axis=1)[~empty]
        width = width or int(widths[:1].sum())
        end = len(block)
        # A row as wide as the data is no note, but a fault to report.
        while end and _is_words(block.cells[end - 1], width) and widths[end - 1] < max(width, 2):
            end -= 1
        if end and note:
            raise LabError(f"line {note} holds words among the rows of numbers. Delete it.")
        if end < len(block) and not note:
            note = block.lines[end]
            text = " ".join(block.cells[end]).strip()[:40]
            doubts["note"] = f"line {note} ({text!r}) and any below it are left out as notes."
        if end:
            yield block[:end]


def _choose_columns(
    titles: list[str], cells: np.ndarray, index: bool | None, doubts: Doubts
) -> tuple[list[int], list[int]]:
    """The columns of data, and those that label rows."""
    filled = (cells != "").any(axis=0)
    used = np.flatnonzero(filled).tolist()
    titled = [column for column, title in enumerate(titles) if title]
    if len(used) > 1 and set(used) < set(titled):
        used = titled  # a titled column without values is a fault
    first = used[0]
    labels = [
        c for c in used if _is_notes(cells[:, c], c == first) and (c > first or index is None)
    ]
    if labels and len(labels) < len(used):
        doubts["words"] = _WORDS.format(", ".join(str(column + 1) for column in labels))
        doubts["words"] += " Give index=True if it labels the rows." * (labels == [first])
    # Printed by pandas, the titles start one column late.
    is_titled = len(titles) > used[-1] and bool(titles[used[-1]])
    title = titles[first].lower() if is_titled else None
    if index or (index is None and len(used) > 1 and _is_index(title, cells[:, first], doubts)):
        labels.append(first)
    if len(used) == 2 and titled == [first] and all(map(is_integer, cells[:, used].flat)):
        doubts["pairs"] = (
            "it has one title, but is read as two columns of integers. If its commas mark "
            "decimals, save it with decimal points."
        )
    if index and len(used) == 1:
        raise LabError("it has one column, so index=True leaves no data. Leave index out.")
    columns = [column for column in used if column not in labels]
    return (columns, labels) if columns else (used, [])


def _is_notes(column: np.ndarray, is_first: bool) -> bool:
    """Whether a column holds names or remarks, and not numbers with a fault in them."""
    if is_number(column[0]) and column[0] != "nan":
        return False
    cells = set(column) - {"", "nan"}
    if not cells or any(map(is_number, cells)):
        return False
    return is_first or (len(column) > 1 and all(cell[0].isalpha() for cell in cells))


def _is_index(title: str | None, column: np.ndarray, doubts: Doubts) -> bool:
    """Whether a first column of numbers labels the rows."""
    is_blank, is_named = title in ("", "unnamed: 0"), title in _INDEX_NAMES
    counts = _counts_up(column)
    if is_blank and counts:
        return True
    if (is_blank and all(map(is_integer, column))) or (is_named and counts):
        doubts["index"] = (
            "the first column is left out as row numbers. "
            "Give index=True to confirm that, or index=False to keep it."
        )
        return True
    is_suspect = is_blank or is_named or (title is None and counts and len(column) > 2)
    if is_suspect and any(map(is_number, column)):
        doubts["index"] = (
            "the first column is read as data, but may label the rows. "
            "Give index=False to confirm that, or index=True to leave it out."
        )
    return False


def _numbers(
    blocks: Iterable[Block], columns: list[int], labels: list[int], doubts: Doubts
) -> Iterator[np.ndarray]:
    mark = ""
    for block in blocks:

        def place(at: int, lines: np.ndarray = block.lines) -> str:
            return f"line {lines[at // len(columns)]}, column {columns[at % len(columns)] + 1}"

        others = block.cells != ""
        others[:, columns + labels] = False
        for row, column in np.argwhere(others).tolist():
            cell, line = block.cells[row, column], block.lines[row]
            if not cell[0].isalpha() or is_number(cell):
                raise LabError(
                    f"line {line}, column {column + 1} holds {cell[:40]!r}, beside the table. "
                    "Give every row as many numbers."
                )
            doubts.setdefault("words", _WORDS.format(column + 1))
        gaps = block.lines[:-1][np.diff(block.lines) > 1]
        if len(columns + labels) == 1 and len(gaps):
            doubts.setdefault("empty", _EMPTY.format(gaps[0] + 1))
        values, mark = to_array(block.cells[:, columns].ravel(), mark, place)
        yield values


def _join(parts: Iterable[np.ndarray], doubts: Doubts) -> np.ndarray:
    """Grown in place, since concatenating would hold every value twice."""
    data, integers, largest = bytearray(), 0, 0
    for part in parts:
        if part.dtype == np.int64:
            largest = max(largest, int(part.max()), -int(part.min()))
        if part.dtype == np.int64 and len(data) == 8 * integers:
            integers += len(part)
            data += part.tobytes()
        else:
            data += part.astype(np.float64).tobytes()
    if len(data) == 8 * integers:
        return np.frombuffer(data, np.int64)
    if largest > EXACT_IN_FLOAT:
        doubts["rounded"] = "not every cell is an integer, so those past 2**53 are rounded."
    table = np.frombuffer(data, np.float64)
    table[:integers] = table[:integers].view(np.int64)
    return table


def _is_header(table: np.ndarray, line: int, shape: tuple[int, ...] | None, doubts: Doubts) -> bool:
    """Whether a first row 0, 1, 2... is the header that pandas writes by default."""
    rows, width = table.shape
    if shape is not None and -1 not in shape:
        return fit_shape(shape, (rows - 1) * width) is not None
    doubt = (
        f"line {line} counts from 0, so it may be a header or data. Give header=True or shape="
        f"({rows - 1}, {width}) to skip it, and header=False or shape=({rows}, {width}) to keep it."
    )
    is_whole = table.dtype == np.int64
    if width > 1 and not is_whole:
        raise LabError(doubt)
    if width > 1 or not is_whole or not _counts_up(map(str, table[:50, 0])):
        doubts["header"] = f"{doubt} It is kept."
    return False


def _counts_up(cells: Iterable[str]) -> bool:
    texts = list(cells)
    start = 1 if texts[:1] == ["1"] else 0
    return bool(texts) and all(text == str(n) for n, text in enumerate(texts, start))
