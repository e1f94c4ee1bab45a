"""Describe the spots of a drawn figure for the page, which then follows the pointer by itself.

Places are shares of the picture from its top left corner, so they hold at any zoom.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer.drawing.frames import Frame, Limits, Scale, number
from labkit.explorer.drawing.spots import COLOUR, NOTE, Note, Opening, X, Y, notes_on

Panels = Sequence[tuple[Axes, Frame]]
ABSENT, READS, OPENS = 0, 1, 2  # what each spot does
_SLACK = 0.02  # of a panel: a marker on its edge is still seen


def describe_spots(panels: Panels) -> tuple[list[dict[str, Any]], list[bytes]]:
    """Return a description of each mark that has spots, and the buffers that hold its numbers."""
    buffers: list[bytes] = []
    marks = []
    for axes, frame, note in _marks(panels):
        shape, places, seen = _places(axes, note)
        opens = bool(note.spots.opens) & np.asarray(note.spots.can_open)
        lines = [
            {"name": name, "values": _column(values, seen.shape, buffers)}
            for name, values in _lines(frame, note)
        ]
        sizes = note.y if note.sizes is None else note.sizes
        marks.append(
            {
                "panel": frame.title,
                "label": note.label,
                "hint": note.spots.hint,
                "shape": shape,
                "columns": seen.shape[-1] if note.shape == "cells" else int(note.shape == "bars"),
                "places": _packed(places.astype(np.float32), buffers),
                "uses": _packed(np.where(seen, np.where(opens, OPENS, READS), ABSENT), buffers),
                "sizes": _column(0 if note.shape == "boxes" else sizes, seen.shape, buffers),
                "lines": lines,
            }
        )
    return marks, buffers


def opening_at(panels: Panels, mark: int, spot: int) -> tuple[Opening, bool]:
    """Return what a described spot opens, and whether it is on the pinned side of a pair."""
    note = _marks(panels)[mark][2]
    assert note.spots.opens
    index = divmod(spot, note.sizes.shape[1]) if note.shape == "cells" else (spot,)
    return note.spots.opens(*index), note.of_pinned


def _marks(panels: Panels) -> list[tuple[Axes, Frame, Note]]:
    return [(axes, frame, note) for axes, frame in panels for note in notes_on(axes)]


def _places(axes: Axes, note: Note) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the shape for the page, the places, and whether each spot is in view.

    A point is (x, y) and a box (left, top, right, bottom). A map is one box.
    """
    if note.shape in ("points", "curve"):
        points = _in_panel(axes, note.x, note.y)
        seen = (np.abs(points - 0.5) <= 0.5 + _SLACK).all(1)
        return note.shape, _in_picture(axes, points), seen
    # A bar or bin is pointed at anywhere in its row or column, however short it is.
    x = axes.get_xlim() if note.shape == "bars" else note.x
    y = (note.y - 0.5, note.y + 0.5) if note.shape == "bars" else note.y
    y = axes.get_ylim() if note.shape == "bins" else y
    ends = [_in_panel(axes, *end) for end in zip(x, y, strict=True)]
    if note.shape == "cells":
        left_bottom, right_top = (_in_picture(axes, end)[0] for end in ends)
        box = [left_bottom[0], right_top[1], right_top[0], left_bottom[1]]
        return "cells", np.array(box), ~np.isnan(note.sizes)
    corners = np.sort([_in_picture(axes, end.clip(0, 1)) for end in ends], axis=0)
    return "boxes", np.hstack(list(corners)), (corners[1] > corners[0]).all(1)


def _in_panel(axes: Axes, x: Any, y: Any) -> np.ndarray:
    points = np.column_stack(np.broadcast_arrays(np.atleast_1d(x), np.atleast_1d(y))).astype(float)
    with np.errstate(invalid="ignore"):  # an infinite value has no place
        return (axes.transData - axes.transAxes).transform(points)


def _in_picture(axes: Axes, points: np.ndarray) -> np.ndarray:
    left, bottom, width, height = axes.get_position().bounds
    return points * (width, -height) + (left, 1 - bottom)


def _lines(frame: Frame, note: Note) -> list[tuple[str, Any]]:
    """Return each line of a mark's read-out, as a name and its values."""
    values = note.spots.values() if callable(note.spots.values) else note.spots.values
    scales = {X: frame.x, Y: frame.y, COLOUR: frame.colour or Scale(), NOTE: Scale()}
    return [
        (scales[name].label, _on_scale(scales[name], column)) if name in scales else (name, column)
        for name, column in (_of_axes(note) if values is None else values).items()
    ]


def _of_axes(note: Note) -> dict[str, Any]:
    if note.shape == "cells":
        rows, columns = note.sizes.shape
        across, down = _middles(note.x, columns), _middles(note.y, rows)[::-1]
        return {X: across, Y: down[:, None], COLOUR: note.sizes}
    if note.shape == "bins":
        spans = [f"{number(start)} to {number(end)}" for start, end in zip(*note.x, strict=True)]
        return {X: spans, Y: note.sizes}
    if note.shape == "boxes":
        return {X: np.mean(note.x, 0), Y: np.mean(note.y, 0)}
    return {X: note.x, Y: note.y}


def _middles(limits: Limits, count: int) -> np.ndarray:
    start, end = limits
    return start + (end - start) * (np.arange(count) + 0.5) / count


def _on_scale(scale: Scale, values: Any) -> Any:
    """Replace places on an axis of categories by their names."""
    if not scale.names:
        return values
    names = dict(enumerate(scale.names))
    return np.vectorize(lambda place: names.get(place, ""), otypes=[object])(values)


def _column(values: Any, shape: tuple[int, ...], buffers: list[bytes]) -> Any:
    """Return a value for each spot: texts as a list, and numbers in a buffer."""
    column = np.broadcast_to(np.asarray(values), shape)
    if column.dtype.kind in "fiu":
        return _packed(column, buffers)
    return ["" if value is None else str(value) for value in column.ravel().tolist()]


def _packed(numbers: np.ndarray, buffers: list[bytes]) -> dict[str, Any]:
    """Add numbers to the buffers, in the narrowest type that holds them, and say where they are."""
    for dtype in ("uint8", "uint16", "float32", "float64"):
        with np.errstate(invalid="ignore", over="ignore"):
            narrow = numbers.astype(dtype)
        if np.array_equal(narrow, numbers, equal_nan=True):
            break
    buffers.append(narrow.tobytes())
    return {"buffer": len(buffers) - 1, "type": dtype}
