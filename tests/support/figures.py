"""Read a figure as a viewer would: the words that were drawn, and where."""

import itertools

from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.transforms import Bbox

from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.style import styled
from labkit.explorer.layout import WHOLE


class _Reader(RendererAgg):
    def draw_text(self, gc, x, y, s, prop, angle, ismath=False, mtext=None):
        width, height, descent = self.get_text_width_height_descent(s, prop, False)
        box = Bbox.from_bounds(x, self.height - y - descent, width, height)
        if angle:
            box = Bbox.from_bounds(x - height + descent, self.height - y, height, width)
        self.words.append((s, box))
        self.sizes.append(prop.get_size_in_points())


def _read(sheet, layout):
    """With no layout, read the screen's picture."""
    canvas = Canvas()
    if layout is None:
        canvas.render(sheet)
    else:
        canvas.draw(sheet, layout)
    figure = canvas.figure
    reader = _Reader(figure.bbox.width, figure.bbox.height, figure.dpi)
    reader.words, reader.sizes = [], []
    with styled():
        figure.draw(reader)
    return reader, figure.bbox


def drawn_words(sheet, layout=WHOLE):
    reader, page = _read(sheet, layout)
    return reader.words, page


def smallest_points(sheet, layout=WHOLE):
    return min(_read(sheet, layout)[0].sizes)


def words_of(sheet, layout=WHOLE):
    return " ".join(text for text, _ in drawn_words(sheet, layout)[0])


def misplaced_words(sheet, layout=WHOLE):
    """Words that leave the page, and pairs that overlap."""
    words, page = drawn_words(sheet, layout)
    outside = [text for text, box in words if page.padded(1).count_contains(box.corners()) < 4]
    pairs = itertools.combinations(words, 2)
    return outside + [
        (a, b) for (a, one), (b, two) in pairs if one.padded(-1).overlaps(two.padded(-1))
    ]
