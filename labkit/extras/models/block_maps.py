"""What the studies of a whole model share: a map of its blocks by fused group, and its size."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from labkit.explorer.drawing.frames import Scale, fitted, named
from labkit.explorer.drawing.text import shorten

MAX_ROWS = 10


@dataclass(frozen=True, eq=False)
class BlockGrid:
    cells: dict[int, tuple[int, int]]  # the block and row of each group that is shown, by index
    x: Scale
    y: Scale
    left_out: str  # words for a title, if there were too many rows


def place(name: str) -> tuple[int, str]:
    """Return a layer's or group's block, and its name within that. Experts share a name."""
    found = re.fullmatch(r"(?:.*?\.)??(\d+)\.(.+)", name)
    return (int(found[1]), re.sub(r"\.\d+\.", ".*.", found[2])) if found else (0, name)


def grid_of(groups: Sequence[str]) -> BlockGrid:
    """Lay out a row for each kind of group. If there are too many, those named first stay."""
    places = [place(name) for name in groups]
    kinds = list(dict.fromkeys(kind for _, kind in places))
    rows = sorted(kinds[:MAX_ROWS])
    cells = {
        at: (block, rows.index(kind)) for at, (block, kind) in enumerate(places) if kind in rows
    }
    last = max((block for block, _ in places), default=0)
    x = Scale("Block", (-0.5, last + 0.5), whole=True)
    left_out = f"; {len(rows)} of {len(kinds)} kinds" if len(kinds) > len(rows) else ""
    return BlockGrid(cells, x, named(shorten(row, 2.2) for row in rows), left_out)


def size_text(size: float) -> str:
    """Write a number of bytes in a unit that suits it."""
    unit, name = size_unit(size)
    return f"{size / unit:.4g} {name}"


def size_axis(sizes: Sequence[int]) -> tuple[np.ndarray, Scale]:
    """Return the bytes in a unit that suits them, and their scale."""
    unit, name = size_unit(max(sizes))
    values = np.array(sizes) / unit
    return values, Scale(f"Size of the model ({name})", fitted(values, span=0.01 * values.max()))


def size_unit(size: float) -> tuple[float, str]:
    """Return the unit that suits a number of bytes: its size, and its name."""
    return next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
