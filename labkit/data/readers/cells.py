"""Delimited text as blocks of cells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any, TextIO

import numpy as np

from labkit.data.readers.numbers import clean, clean_all, is_number
from labkit.errors import LabError

# Blank lines, comments (but not #DIV/0! or #N/A), code fences, and Excel's sep= line.
_SKIPPED = re.compile(r"\s*($|#(?![A-Z/0]+[!?]|N/A)|//|```|\"?sep=.\"?$)")
_BLOCK_CHARACTERS = 2**16
_TITLE_LINES = 10  # how far down a printed header is looked for


@dataclass(frozen=True)
class Block:
    lines: np.ndarray  # each row's line in the file
    cells: np.ndarray  # rows of strings, filled out with ""
    spaced: np.ndarray  # whether each row has a blank line above it
    delimiter: str

    def __getitem__(self, rows: Any) -> "Block":
        return Block(self.lines[rows], self.cells[rows], self.spaced[rows], self.delimiter)

    def __len__(self) -> int:
        return len(self.lines)


def read_blocks(file: TextIO) -> Iterator[Block]:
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
            yield Block(np.array(kept) + start, cells, spaced[kept], delimiter)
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
