"""Read a tensor from a table, as spreadsheets, pandas and numpy.savetxt write it.

The text is split into blocks of cells. The first block settles which rows and columns are data, and
each guess on the way is noted as a doubt, so that a table with two readings can be refused.
"""

import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor

from labkit.errors import LabError, LabWarning
from labkit.files.digits import digits_in, with_digits
from labkit.files.documents import open_text
from labkit.files.readers.numbers import (
    EXACT_IN_FLOAT,
    clean,
    clean_all,
    first_changed,
    first_grouped,
    is_integer,
    is_number,
    to_array,
)

# Blank lines, comments (but not #DIV/0! or #N/A), code fences, and Excel's sep= line.
_SKIPPED = re.compile(r"\s*($|#(?![A-Z/0]+[!?]|N/A)|//|```|\"?sep=.\"?$)")
_BLOCK_CHARACTERS = 2**16
_TITLE_LINES = 10  # how far down a printed header is looked for
_INDEX_NAMES = {"index", "idx", "id", "row", "token", "no", "no.", "序号"}
_NO_NUMBERS = "found no rows of numbers. It should be a table with one number per cell."
_EMPTY = "line {} is empty, and may stand for missing values. Write nan for each, or delete it."
_SAMPLED = 1000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_DECIMAL = re.compile(r"(?<![\w.])\d+\.\d")
# Words that may be a value in another spelling: 5%, 0x1F, about 0.5, float32(2), True.
_VALUE_IN_WORDS = re.compile(rf"^[\W\d]|{_DECIMAL.pattern}|\w\(-?\d|^(true|false)$", re.IGNORECASE)
_is_vouched_for: ContextVar[bool] = ContextVar("is_vouched_for", default=False)


@dataclass(frozen=True)
class _Rows:
    lines: np.ndarray  # each row's line in the file
    cells: np.ndarray  # rows of strings, filled out with ""
    spaced: np.ndarray  # whether each row has a blank line above it
    delimiter: str

    def __getitem__(self, rows: Any) -> "_Rows":
        return _Rows(self.lines[rows], self.cells[rows], self.spaced[rows], self.delimiter)

    def __len__(self) -> int:
        return len(self.lines)


@dataclass
class _Doubts:
    """What a reading guessed, what it left out, and how finely the numbers were printed."""

    layout: list[str] = field(default_factory=list)  # guesses at which cells are data
    values: list[str] = field(default_factory=list)  # guesses at what a cell holds
    left_out: dict[str, str] = field(default_factory=dict)  # by kind, so that each is said once
    longest: list[str] = field(default_factory=list)  # cells, which hold the most digits

    def leave_out(self, columns: list[int]) -> None:
        numbers = ", ".join(str(column + 1) for column in columns)
        self.left_out.setdefault("words", f"the words in column {numbers} are left out.")


@contextmanager
def vouched_for() -> Iterator[None]:
    """Take the likelier reading of a doubtful table, for a caller that knows the tensor's hash."""
    token = _is_vouched_for.set(True)
    try:
        yield
    finally:
        _is_vouched_for.reset(token)


def recognises(head: bytes) -> bool:
    """Say whether it is text: free of control characters, at some width of character."""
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
    """Read a table as int64 if every cell is an integer, else float64. One column is 1-D.

    `header` and `index` say whether the first row and the first column are labels. A table that
    can be read two ways is refused, unless `shape` has room for just the cells that were kept.
    """
    doubts = _Doubts()
    count = None if shape is None or -1 in shape else math.prod(shape)
    with open_text(path) as file:
        try:
            table = _read_table(_read_blocks(file), count, header, index, doubts)
        except LabError as error:
            raise LabError(f"{path}: {error}") from None
    unsettled = doubts.values if count == table.size else doubts.layout + doubts.values
    if unsettled and not _is_vouched_for.get():
        raise LabError(f"{path}: {unsettled[0]}")
    for note in doubts.left_out.values():
        warnings.warn(f"{path}: {note}", LabWarning, stacklevel=2)
    tensor = torch.from_numpy(table[:, 0] if table.shape[1] == 1 else table)
    return with_digits(tensor, digits_in(doubts.longest))


def _read_blocks(file: TextIO) -> Iterator[_Rows]:
    """Yield the file's rows in blocks, of which none is narrower than the one before it."""
    start, width, delimiter, above = 1, 1, "", ""
    while lines := file.readlines(_BLOCK_CHARACTERS) + list(islice(file, 4)):
        lines = [line.rstrip("\n\x1a") for line in lines]
        if start == 1:
            lines = _with_corner(lines)
        kept = [at for at, line in enumerate(lines) if not _SKIPPED.match(line)]
        if kept:
            rows = [lines[at] for at in kept]
            delimiter = delimiter or _delimiter(rows)
            cells = clean_all(_split(rows, delimiter, width))
            width = cells.shape[1]
            spaced = np.array([not line.strip() for line in [above, *lines]])
            yield _Rows(np.array(kept) + start, cells, spaced[kept], delimiter)
        start, above = start + len(lines), lines[-1]


def _with_corner(lines: list[str]) -> list[str]:
    """Give a printed DataFrame's header the empty cell above its index, as its CSV has.

    pandas sets the index to the left, and pads every line to one length.
    """
    for at, (header, row) in enumerate(pairwise(lines[:_TITLE_LINES])):
        if not header.startswith("  ") or not row[:1].strip() or len(header) != len(row):
            continue
        if header.endswith("\\") or " ... " in header:
            raise LabError("it is a print with columns left out or wrapped. Save it with to_csv.")
        titles = re.split(r" {2,}", header.strip())
        # A named index has a line of its own.
        body = at + 2 if row.endswith("  ") else at + 1
        if body < len(lines) and len(lines[body].split()) == len(titles) + 1:
            header = " ".join(['""', *(title.replace(" ", "_") for title in titles)])
            return [*lines[:at], header, *[""] * (body - at - 1), *lines[body:]]
    return lines


def _split(rows: list[str], delimiter: str, width: int) -> np.ndarray:
    """By NumPy, since pandas builds an array for each column, and a row may have a million."""
    if delimiter == " ":
        rows = [re.sub(r"[ \t]+", " ", row.strip()) for row in rows]
    width = max(width, 1 + max(row.count(delimiter) for row in rows))
    if width * len(rows) > 2**22 + sum(map(len, rows)):
        raise LabError("its rows differ widely in length. Give every row as many numbers.")
    filled = (_paired(row, delimiter) + delimiter * width for row in rows)
    try:
        cells = np.loadtxt(
            filled, object, None, delimiter, usecols=range(width), ndmin=2, quotechar='"'
        )
        return cells.reshape(len(rows), width)
    except ValueError:
        raise LabError("a quotation mark is not closed on its line. Remove it.") from None


def _paired(row: str, delimiter: str) -> str:
    """A row whose quotes open at the start of a cell, and close."""
    if row.count('"') % 2:
        return row.replace('"', "")
    return row.replace(delimiter + ' "', delimiter + '"')


def _delimiter(rows: list[str]) -> str:
    """The one that leaves most digits in numbers. csv.Sniffer splits 1,5;2,5 at its commas."""
    sample = [row[:1000] for row in chain(rows[:20], rows[-20:])]
    numeric = "\n".join(row for row in sample if not re.search(r"[^\W\deEnNaAiIfF]", row))
    # No integer starts 05 or is -0, so two such columns are one with a decimal comma.
    pairs = all(re.fullmatch(r"-?\d+(,\d+)?", row.strip()) for row in numeric.splitlines())
    if pairs and re.search(r"^-0,|,0\d", numeric, re.MULTILINE):
        return ";"

    def digits(mark: str) -> int:
        cells = (clean(cell) for row in sample for cell in row.split(mark))
        return sum(len(re.findall(r"\w", cell)) for cell in cells if is_number(cell))

    present = [mark for mark in "\t;|,， " if mark in (numeric or "".join(sample))]
    return max(present or [","], key=digits)


def _read_table(
    blocks: Iterator[_Rows],
    count: int | None,
    header: bool | None,
    index: bool | None,
    doubts: _Doubts,
) -> np.ndarray:
    """The first block settles the layout, and the others are held to it."""
    if (first := next(blocks, None)) is None:
        raise LabError(_NO_NUMBERS)
    titles, first = _split_header(first, header, doubts)
    rows = _data_rows(chain([first], blocks), titles, doubts)
    if (body := next(rows, None)) is None:
        raise LabError(_NO_NUMBERS)
    columns, labels = _choose_columns(titles, body, index, doubts)
    table = _join(_numbers(chain([body], rows), columns, labels, doubts), doubts)
    table = table.reshape(-1, len(columns))
    if index and header is None and not titles and not body.cells[0, labels[-1]]:
        raise LabError(f"line {body.lines[0]} has no label. Give header=True or header=False.")
    top = body.cells[0, columns]
    may_be_header = header is None and not any(titles) and top[0] == "0" and _counts_up(top)
    if may_be_header and len(table) > 1 and _is_header(table, body.lines[0], count, doubts):
        return table[1:]
    return table


def _is_words(row: np.ndarray, width: int) -> bool:
    """Whether a row is a title, a header or a note, and not data with a fault in it."""
    filled = list(islice(filter(None, row), 50))
    numbers = sum(map(is_number, filled))
    if numbers == 0:
        return not filled or not all(re.match(r"[-+.\d#]", cell) for cell in filled)
    return not is_number(filled[0]) and 2 * numbers < max(len(filled), min(width, 50) - 1)


def _split_header(block: _Rows, header: bool | None, doubts: _Doubts) -> tuple[list[str], _Rows]:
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
    is_as_wide = bool(above) and (is_titled or above[-1] == start)
    if header is None and is_as_wide and _may_be_data(block.cells[above[-1]]):
        doubts.layout.append(
            f"line {block.lines[above[-1]]} holds both words and numbers. "
            "Give header=True if it is a heading, or header=False if it is data."
        )
    return (list(block.cells[above[-1]]), block[above[-1] + 1 :]) if above else ([], block)


def _may_be_data(heading: np.ndarray) -> bool:
    """Say whether a heading holds numbers, and has no corner above an index to explain them."""
    if len(heading) > 1 and heading[0].lower() in ("", *_INDEX_NAMES):
        return False
    return any(is_number(cell) or _DECIMAL.search(cell) for cell in heading)


def _is_numbered(cells: np.ndarray) -> bool:
    """Whether the first row numbers the columns, beside a corner above the rows' labels."""
    if len(cells) < 2 or is_number(corner := cells[0, 0]) or not (label := cells[1, 0]):
        return False
    if not is_number(label):
        return not corner
    return _counts_up(filter(None, cells[0, 1:]))


def _data_rows(blocks: Iterable[_Rows], titles: list[str], doubts: _Doubts) -> Iterator[_Rows]:
    """Without empty rows, repeats of the header, and notes below the table."""
    note, width, gap = 0, 0, 0
    for block in blocks:
        filled = block.cells != ""
        empty = ~filled.any(axis=1)
        gaps = block.lines[empty]
        if titles and not all(map(is_number, titles)):
            repeats = (block.cells[:, : len(titles)] == np.array(titles, object)).all(axis=1)
            empty |= repeats
        block, widths = block[~empty], filled.sum(axis=1)[~empty]
        if not width and len(block):
            width, gaps = int(widths[0]), gaps[gaps > block.lines[0]]
        if width and not gap and len(gaps):
            gap = gaps[0]
        end = len(block)
        # A row as wide as the data is no note, but a fault to report.
        while end and _is_words(block.cells[end - 1], width) and widths[end - 1] < max(width, 2):
            end -= 1
        if end and note:
            raise LabError(f"line {note} holds words among the rows of numbers. Delete it.")
        if end and 0 < gap < block.lines[end - 1]:
            doubts.layout.append(_EMPTY.format(gap))
        if end < len(block) and not note:
            note = block.lines[end]
            _leave_out_note(" ".join(block.cells[end]).strip(), note, width, doubts)
        if end:
            yield block[:end]
    if gap:
        doubts.left_out["empty"] = f"line {gap} has only empty cells, and is left out."


def _leave_out_note(text: str, line: int, width: int, doubts: _Doubts) -> None:
    place = f"line {line} ({text[:40]!r})"
    doubts.left_out["note"] = f"{place} and any below it are left out as notes."
    if width == 1 and (text.isalpha() or any(map(is_number, text.split()))):
        doubts.layout.append(f"{place} may be a value or a note. Write a number, or delete it.")


def _choose_columns(
    titles: list[str], body: _Rows, index: bool | None, doubts: _Doubts
) -> tuple[list[int], list[int]]:
    """Return the columns of data, and those that label rows."""
    cells = body.cells
    filled = (cells != "").any(axis=0)
    used = np.flatnonzero(filled).tolist()
    titled = [column for column, title in enumerate(titles) if title]
    if len(used) > 1 and set(used) < set(titled):
        used = titled  # a titled column without values is a fault
    first = used[0]
    _doubt_empty_columns(used, [] if body.delimiter == " " else titled, doubts)
    labels = [
        c for c in used if _is_notes(cells[:, c], c == first) and (c > first or index is None)
    ]
    if labels and len(labels) < len(used):
        doubts.leave_out(labels)
        for column in labels:
            _doubt_words(cells[:, column], column, column == first, doubts)
    is_pairs = body.delimiter == "," and len(used) == 2 and titled == [first]
    if is_pairs and not index and all(is_integer(a) and b.isdigit() for a, b in cells[:, used]):
        doubts.layout.append(
            "it has one title, so its commas may mark decimals or part two columns of integers. "
            "Save it with decimal points, or give the second column a title."
        )
    # With fewer titles than columns, it is not known which column has none.
    is_titled = len(titles) > used[-1] and bool(titles[used[-1]])
    title = titles[first].lower() if is_titled else None
    is_short = len(titled) == len(used) - 1
    may_be_index = index is None and len(used) > 1
    if index or (may_be_index and _is_index(title, is_short, cells[:, used], doubts)):
        labels.append(first)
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


def _doubt_empty_columns(used: list[int], titled: list[int], doubts: _Doubts) -> None:
    span = titled if set(used) <= set(titled) else used
    if empty := set(range(span[0], span[-1] + 1)) - set(used):
        doubts.layout.append(
            f"column {min(empty) + 1} is empty, and may stand for missing values. "
            "Write nan for each, or delete it."
        )


def _doubt_words(cells: Iterable[str], column: int, is_first: bool, doubts: _Doubts) -> None:
    if value := next(filter(_VALUE_IN_WORDS.search, cells), None):
        fix = "give index=True if it labels the rows" if is_first else "delete the column"
        doubts.layout.append(
            f"column {column + 1} holds {value[:40]!r}, which may be a value or a remark. "
            f"Write plain numbers, or {fix}."
        )


def _is_index(title: str | None, is_short: bool, cells: np.ndarray, doubts: _Doubts) -> bool:
    """Say whether a first column of numbers labels the rows. `is_short` says a title is missing."""
    is_blank, is_named = title in ("", "unnamed: 0"), title in _INDEX_NAMES
    column = cells[:, 0]
    counts = _counts_up(column)
    if (is_blank and all(map(is_integer, column))) or (is_named and counts):
        return True
    is_untitled = title is None and counts and (is_short or len(column) > 2)
    is_beside_floats = counts and len(column) > 2 and not all(map(is_integer, cells[0]))
    if (is_blank or is_named or is_untitled or is_beside_floats) and any(map(is_number, column)):
        doubts.layout.append(
            "the first column may be data, or may label the rows. "
            "Give index=False to keep it, or index=True to leave it out."
        )
    return False


def _numbers(
    blocks: Iterable[_Rows], columns: list[int], labels: list[int], doubts: _Doubts
) -> Iterator[np.ndarray]:
    mark, is_single = "", len(columns + labels) == 1
    for number, block in enumerate(blocks):

        def place(at: int, lines: np.ndarray = block.lines) -> str:
            return f"line {lines[at // len(columns)]}, column {columns[at % len(columns)] + 1}"

        _check_beside(block, columns + labels, doubts)
        if is_single:
            _doubt_blank_lines(block if number else block[1:], doubts)
        cells, had_mark = block.cells[:, columns].ravel(), bool(mark)
        values, mark = to_array(cells, mark, place)
        doubts.longest = sorted(doubts.longest + cells.tolist(), key=len)[-_SAMPLED:]
        if (at := first_changed(cells, values)) is not None:
            doubts.values.append(
                f"{place(at)} holds {cells[at][:40]}, which float64 rounds to {values[at]:.0f}. "
                "Save the tensor as .npy."
            )
        # Where a point separates thousands, a comma marks decimals, and cannot part the cells.
        may_group = mark == "." and not had_mark and (is_single or block.delimiter != ",")
        at = first_grouped(cells) if may_group else None
        if at is not None and (number or any(map(is_integer, cells))):
            doubts.values.append(
                f"{place(at)} holds {cells[at]!r} among integers, so its point may mark decimals "
                f"or thousands. Write {cells[at]}0 for decimals, or use no thousands separators."
            )
        yield values


def _doubt_blank_lines(column: _Rows, doubts: _Doubts) -> None:
    """In one column, a blank line is an empty cell, unless every line ends twice."""
    is_double_spaced = len(column) > 1 and column.spaced.all()
    if column.spaced.any() and not is_double_spaced:
        doubts.layout.append(_EMPTY.format(column.lines[column.spaced][0] - 1))


def _check_beside(block: _Rows, table: list[int], doubts: _Doubts) -> None:
    """Refuse any cell outside the table's columns that is not a remark."""
    others = block.cells != ""
    others[:, table] = False
    for row, column in np.argwhere(others).tolist():
        cell = block.cells[row, column]
        if not cell[0].isalpha() or is_number(cell):
            raise LabError(
                f"line {block.lines[row]}, column {column + 1} holds {cell[:40]!r}, beside the "
                "table. Give every row as many numbers."
            )
        doubts.leave_out([column])


def _join(parts: Iterable[np.ndarray], doubts: _Doubts) -> np.ndarray:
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
        doubts.values.append(
            "not every cell is an integer, so float64 would round those past 2**53. "
            "Save the integers by themselves."
        )
    table = np.frombuffer(data, np.float64)
    table[:integers] = table[:integers].view(np.int64)
    return table


def _is_header(table: np.ndarray, line: int, count: int | None, doubts: _Doubts) -> bool:
    """Say whether a first row 0, 1, 2... is the header that pandas writes by default."""
    rows, width = table.shape
    if count == (rows - 1) * width:
        return True
    if width > 1 or not _counts_up(map(str, table[:50, 0])):
        doubts.layout.append(
            f"line {line} counts from 0, so it may be a header or data. Give header=True or "
            f"shape=({rows - 1}, {width}) to skip it, and header=False or shape=({rows}, {width}) "
            "to keep it."
        )
    return False


def _counts_up(cells: Iterable[str]) -> bool:
    texts = list(cells)
    start = 1 if texts[:1] == ["1"] else 0
    return bool(texts) and all(text == str(n) for n, text in enumerate(texts, start))
