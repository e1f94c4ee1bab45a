"""What a viewer reads off a figure: ticks against the data, colours by place, and the screen."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.frames import Frame, Scale
from labkit.explorer.sheet import Sheet
from tests.support.figures import drawn_words

RED, BLUE = (255, 0, 0), (0, 0, 255)
VIRIDIS_LOW, VIRIDIS_HIGH = (68, 1, 84), (253, 231, 36)


def sheet_of(panel):
    words = dict.fromkeys(("title", "summary", "origin", "data", "preview"), "")
    empty = {"settings": {}, "numbers": {}, "measures": {}, "tables": [], "overview": {}}
    return Sheet(rows=[[panel]], row_height=3.3, **words, **empty)


def pixels_of(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), dtype=int)


def box_of(sheet, colour):
    """Return the columns and rows that have this colour on screen, from the bottom left."""
    upward = pixels_of(Canvas().render(sheet))[::-1]
    rows, columns = np.nonzero(np.abs(upward - colour).max(-1) <= 2)
    return columns, rows


def centre_of(sheet, text):
    (box,) = [box for word, box in drawn_words(sheet, None)[0] if word == text]
    return box.get_points().mean(0)


@pytest.mark.parametrize(
    ("x", "y", "point", "ticks"),
    [
        (Scale("", (0, 10)), Scale("", (100, 200)), (2, 180), ("2", "180")),
        (Scale("", (10, 0)), Scale("", (200, 100)), (2, 180), ("2", "180")),
        (
            Scale("", (1, 1e4), log=True),
            Scale("", (1e-6, 0.1), log=True),
            (10, 0.01),
            ("10", "0.01"),
        ),
        (
            Scale("", (-0.5, 2.5), names=("one", "two", "three")),
            Scale("", (2.5, -0.5), names=("top", "middle", "low")),
            (0, 0),
            ("one", "top"),
        ),
    ],
    ids=["rising", "falling", "log", "names"],
)
def test_a_point_lies_in_line_with_the_tick_labels_of_its_value(x, y, point, ticks):
    def panel(axes):
        marks.dots(axes, *point, "#ff0000", ms=8)
        return Frame("", x, y)

    sheet = sheet_of(panel)
    columns, rows = box_of(sheet, RED)
    assert centre_of(sheet, ticks[0])[0] == pytest.approx(columns.mean(), abs=4)
    assert centre_of(sheet, ticks[1])[1] == pytest.approx(rows.mean(), abs=4)


def test_a_bar_is_beside_its_name_and_ends_at_its_value():
    def panel(axes):
        y = marks.bars(axes, ["first", "second"], [2, 8], ["", ""], ["#ff0000", "#0000ff"])
        return Frame("", Scale("", (0, 10)), y)

    sheet = sheet_of(panel)
    for colour, name, tick in ((RED, "first", "2"), (BLUE, "second", "8")):
        columns, rows = box_of(sheet, colour)
        assert centre_of(sheet, name)[1] == pytest.approx(rows.mean(), abs=4)
        assert centre_of(sheet, tick)[0] == pytest.approx(columns.max(), abs=4)


def test_a_heat_maps_first_row_is_on_top_and_its_large_values_are_bright():
    def panel(axes):
        marks.heat_map(axes, np.array([[100.0, 1], [1, 1]]), (0, 2), (2, 0))
        return Frame("", Scale("", (0, 2)), Scale("", (2, 0)), Scale("", (1, 100), log=True))

    sheet = sheet_of(panel)
    bright, dark = (np.median(box_of(sheet, end), axis=1) for end in (VIRIDIS_HIGH, VIRIDIS_LOW))
    assert bright[0] < dark[0] and bright[1] > dark[1]


@pytest.mark.parametrize(
    "change",
    [{"title": "After"}, {"x": Scale("Other", (0, 10))}, {"y": Scale("Up", (0, 500))}],
    ids=["title", "label", "limits"],
)
def test_a_repainted_screen_is_the_same_as_a_fresh_one(change):
    frame = Frame("Before", Scale("Across", (0, 10)), Scale("Up", (0, 10)))
    before, after = sheet_of(lambda axes: frame), sheet_of(lambda axes: replace(frame, **change))
    canvas = Canvas()
    first, second = canvas.render(before), canvas.render(after)
    assert second != first and second == Canvas().render(after)
