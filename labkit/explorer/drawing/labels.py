"""Many one-line labels as one artist, since a Text for each costs half a millisecond a move.

They are placed as they are drawn, so they follow a scale that two panels came to share.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.transforms import Bbox

from labkit.explorer.drawing.style import FONT_SIZE, INK, LEAST_POINTS, SMALL
from labkit.explorer.drawing.text import shorten, width_of

LEFT, CENTRE, RIGHT = 0.0, 0.5, 1.0


class Label(NamedTuple):
    x: float
    y: float  # of the middle of a digit
    text: str
    colour: str = INK
    anchor: float = LEFT


class Unclipped(Artist):
    """An artist that takes no clip path. Making one for each would slow every slider move."""

    def set_clip_path(self, path: Any, transform: Any = None) -> None:
        """Do nothing, as it never draws within one."""


class Labels(Unclipped):
    zorder = 3

    def __init__(
        self, items: Iterable[Label], size: float = FONT_SIZE, weight: str = "normal"
    ) -> None:
        super().__init__()
        self.items, self.size = [item for item in items if item.text], size
        self._font = FontProperties(size=size, weight=weight)
        self._zoom = 1.0

    def draw(self, renderer: Any) -> None:
        if not self.get_visible() or not self.items:
            return
        pen, page = renderer.new_gc(), renderer.get_canvas_width_height()[1]
        drop = 0.36 * renderer.points_to_pixels(self.size * self._zoom)
        for x, y, text, colour, anchor in self.placed(renderer.points_to_pixels(72 * self._zoom)):
            if anchor:
                x -= anchor * renderer.get_text_width_height_descent(text, self._font, False)[0]
            pen.set_foreground(colour)
            baseline = page - (y - drop) if renderer.flipy() else y - drop
            renderer.draw_text(pen, x, baseline, text, self._font, 0)
        pen.restore()

    def shrink(self, zoom: float) -> None:
        """Draw the letters and their gaps at this share of their size."""
        self._zoom = zoom
        self._font.set_size(self.size * zoom)

    def placed(self, inch: float) -> Iterable[Label]:
        """Return the labels to draw, in pixels, of which `inch` make an inch."""
        if not self.items:
            return []
        places = self.get_transform().transform([item[:2] for item in self.items]).tolist()
        in_pixels = [
            Label(x, y, *item[2:]) for (x, y), item in zip(places, self.items, strict=True)
        ]
        return self.arrange(in_pixels, inch)

    def arrange(self, items: list[Label], inch: float) -> Iterable[Label]:
        """Move or leave out labels, which are in pixels, so that they fit."""
        return items

    @property
    def room(self) -> Bbox:
        assert self.axes is not None
        return self.axes.bbox


class BarNotes(Labels):
    """Each stands after the end of its bar, or inside the bar where there is more room."""

    def __init__(self, items: Iterable[Label]) -> None:
        super().__init__(items, SMALL)

    def arrange(self, items: list[Label], inch: float) -> Iterator[Label]:
        left, right, gap = self.room.x0, self.room.x1, 0.05 * inch
        for item in items:
            end = min(max(item.x, left), right)
            outside = right + 0.2 * inch - end
            text = _first_clauses(item.text, (max(outside, end - left) - gap) / inch)
            if gap + inch * width_of(text, SMALL) < outside or outside > end - left:
                yield item._replace(x=end + gap, text=text)
            else:
                yield item._replace(x=end - gap, text=text, colour="white", anchor=RIGHT)


def _first_clauses(text: str, inches: float) -> str:
    """Return as many of a note's clauses as fit, and at least the first."""
    while width_of(text, SMALL) > inches and (end := max(map(text.rfind, (", ", "; ", " (")))) > 0:
        text = text[:end]
    return text


class SparseLabels(Labels):
    """Each stands above its point, or below. One that would cover an earlier one is left out."""

    def __init__(self, items: Iterable[Label], *, below: bool = False) -> None:
        super().__init__(items, SMALL)
        self._sides = (-1, 1) if below else (1, -1)

    def arrange(self, items: list[Label], inch: float) -> Iterator[Label]:
        room, line = self.room, 0.15 * inch
        taken = [(item.x, item.y, 0.0) for item in items]  # the points themselves
        for item in items:
            half = inch * (width_of(item.text, SMALL) / 2 + 0.02)
            x = min(max(item.x, room.x0 + half), room.x1 - half)
            for y in (item.y + side * line for side in self._sides):
                clear = all(
                    abs(x - u) >= half + other or abs(y - v) >= (line if other else line / 2)
                    for u, v, other in taken
                )
                if clear and y > room.y0 + line / 3:
                    taken.append((x, y, half))
                    yield item._replace(x=x, y=y, anchor=CENTRE)
                    break


class Cells(Labels):
    """Rows of text in columns. In a narrow panel they close up, then shrink, and then are cut."""

    _GAP, _MARGIN = 0.09, 0.2  # inches: between columns, and to the right of the panel

    def __init__(self, rows: Sequence[Sequence[Label]]) -> None:
        super().__init__((cell for row in rows for cell in row), SMALL)
        self._spans = [len(row) == 1 for row in rows for cell in row if cell.text]
        self._widths: dict[float, float] = {}  # of each column, by its start
        for cell in (cell for row in rows if len(row) > 1 for cell in row):
            width = width_of(cell.text, SMALL) + self._GAP
            self._widths[cell.x] = max(width, self._widths.get(cell.x, 0))

    def draw(self, renderer: Any) -> None:
        if self._widths:
            inches = self.room.width / renderer.points_to_pixels(72)
            fitting = round(inches / max(sum(self._widths.values()) - self._MARGIN, 0.1) - 0.005, 2)
            self.shrink(min(self._zoom, max(fitting, LEAST_POINTS / SMALL)))
        super().draw(renderer)

    def arrange(self, items: list[Label], inch: float) -> Iterator[Label]:
        whole = self.room.width / inch + self._MARGIN
        columns = self._columns(self.room.width / inch, whole)
        for item, given, spans in zip(items, self.items, self._spans, strict=True):
            start, room = (0, whole) if spans else columns[given.x]
            text = shorten(item.text, room - self._GAP / 2, SMALL)
            yield item._replace(x=self.room.x0 + start * inch, text=text)

    def _columns(self, panel: float, whole: float) -> dict[float, tuple[float, float]]:
        """Return each column's start and room, in inches, as near its given start as fits."""
        limit = max(self._widths.values(), default=0)
        while sum(min(width, limit) for width in self._widths.values()) > whole:
            limit *= 0.95  # the widest columns give way
        rooms = {share: min(width, limit) for share, width in sorted(self._widths.items())}
        columns, free, still_needed = {}, 0.0, sum(rooms.values())
        for share, room in rooms.items():
            start = max(free, min(share * panel, whole - still_needed))
            columns[share] = start, room
            free, still_needed = start + room, still_needed - room
        return columns


def add_labels(axes: Axes, labels: Labels, transform: Any = None) -> None:
    """Add labels at data coordinates, unless another transform is given."""
    labels.set_transform(transform or axes.transData)
    axes.add_artist(labels)
