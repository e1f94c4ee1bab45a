"""Delimited text as blocks of cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np

from labkit.data.readers.numbers import clean, clean_all, is_number
from labkit.errors import LabError

# Blank lines, comments (but not #DIV/0! or #N/A), code fences, and Excel's sep= line.
_SKIPPED = re.compile(r"\s*($|#(?![A-Z/0]+[!?]|N/A)|//|```|\"?sep=.\"?$)")
_BLOCK_CHARACTERS = 2**16


@dataclass(frozen=True)
class Block:
    lines: np.ndarray  # each row's line in the file
    cells: np.ndarray  # rows of strings, filled out with ""

    def __getitem__(self, rows: Any) -> "Block":
        return Block(self.lines[rows], self.cells[rows])

    def __len__(self) -> int:
        return len(self.lines)


def read_blocks(file: TextIO) -> Iterator[Block]:
    """No block is narrower than the one before it."""
    start, width, delimiter = 1, 1, ""
    while lines := file.readlines(_BLOCK_CHARACTERS) + list(islice(file, 4)):
        lines = [_visible(line.rstrip("\n\x1a")) for line in lines]
        kept = [at for at, line in enumerate(lines) if not _SKIPPED.match(line)]
        if kept:
            rows = [lines[at] for at in kept]
            delimiter = delimiter or _delimiter(rows)
            cells = clean_all(_split(rows, delimiter, width))
            width = cells.shape[1]
            yield Block(np.array(kept) + start, cells)
        start += len(lines)


def _visible(line: str) -> str:
    """UTF-16 without its mark arrives with a NUL beside each character."""
    is_wide = "\0" in line and any(set(line[start::2]) == {"\0"} for start in (0, 1))
    return line.replace("\0", "") if is_wide else line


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
