"""Many one-line labels as one artist, since a Text for each costs half a millisecond a move."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

from labkit.explorer.style import FONT_SIZE, INK

LEFT, CENTRE, RIGHT = 0.0, 0.5, 1.0


class Label(NamedTuple):
    x: float
    y: float  # of the middle of a digit
    text: str
    colour: str = INK
    anchor: float = LEFT


class Labels(Artist):
    zorder = 3

    def __init__(self, items: Iterable[Label], size: float) -> None:
        super().__init__()
        self.items, self._font = [item for item in items if item.text], FontProperties(size=size)

    def draw(self, renderer: Any) -> None:
        if not self.get_visible() or not self.items:
            return
        pen, page = renderer.new_gc(), renderer.get_canvas_width_height()[1]
        drop = 0.36 * renderer.points_to_pixels(self._font.get_size_in_points())
        places = self.get_transform().transform([item[:2] for item in self.items])
        for (x, y), item in zip(places, self.items, strict=True):
            if item.anchor:
                x -= (
                    item.anchor
                    * renderer.get_text_width_height_descent(item.text, self._font, False)[0]
                )
            pen.set_foreground(item.colour)
            baseline = page - (y - drop) if renderer.flipy() else y - drop
            renderer.draw_text(pen, x, baseline, item.text, self._font, 0)
        pen.restore()


def add_labels(
    axes: Axes, items: Iterable[Label], size: float = FONT_SIZE, transform: Any = None
) -> None:
    """At data coordinates, unless another transform is given."""
    labels = Labels(items, size)
    labels.set_transform(transform or axes.transData)
    axes.add_artist(labels)
