"""The points, bars and cells of a figure: what the pointer shows for each, and what it opens.

A mark only leaves a note of them on its axes. `pointing.py` reads the notes when the page asks.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from matplotlib.axes import Axes

from labkit.explorer.drawing.labels import Unclipped

Values = Mapping[str, Any]
Shape = Literal["points", "curve", "bars", "bins", "boxes", "cells"]
# Names in a read-out that stand for the labels of the panel's scales, and for no name.
X, Y, COLOUR, NOTE = "<x>", "<y>", "<colour>", "<note>"


@dataclass(frozen=True)
class Opening:
    """The view one level down: a study, with settings and inputs that may be made when needed.

    It `inherits` the inputs and settings of the view above that this study also takes.
    """

    study: str
    values: Values | Callable[[], Values] = field(default_factory=dict)
    inherits: bool = True


@dataclass(frozen=True, eq=False)
class Spots:
    """What a mark says of its points, bars or cells.

    `values` has the lines of the read-out: for each name, a number or a text for every spot, or one
    for all. A map's are broadcast to [rows, columns]. Without them, the axes' values are shown.
    `opens` takes a spot's index, or a cell's row and column, where `can_open` is true of it.
    """

    values: Values | Callable[[], Values] | None = None
    opens: Callable[..., Opening] | None = None
    hint: str = "open it"  # follows "Click to"
    can_open: Any = True


PLAIN = Spots()


class Note(Unclipped):
    """Where a mark's spots are. It draws nothing, and leaves the axes with the mark.

    `x` and `y` are in data coordinates: the places of points, the rows of bars, the two ends of
    each bin or box, or the limits of a map. `sizes` are those of bars, bins or cells.
    """

    def __init__(self, shape: Shape, x: Any, y: Any, spots: Spots, label: str, sizes: Any) -> None:
        super().__init__()
        self.shape, self.x, self.y, self.sizes = shape, x, y, sizes
        self.spots, self.label = spots, label
        self.of_pinned = False  # whether it is on side A of a pinned pair
        self.set_visible(False)


def note(
    axes: Axes,
    shape: Shape,
    x: Any,
    y: Any,
    spots: Spots | None,
    label: str = "",
    sizes: Any = None,
) -> None:
    """Leave a note of a mark's spots, unless it has none."""
    if spots:
        axes.add_artist(Note(shape, x, y, spots, label, sizes))


def notes_on(axes: Axes) -> list[Note]:
    """Return the notes on a panel, in the order of drawing."""
    return [artist for artist in axes.artists if isinstance(artist, Note)]
