"""Which of a sheet's panels and words a figure shows, and how wide it is."""

import math
from dataclasses import dataclass, replace
from numbers import Real

from labkit.errors import LabError
from labkit.explorer.sheet import SCREEN_HEIGHT, Sheet, name_of

NARROWEST, WIDEST = 2.5, 30  # inches
_LEAST_PANEL = 3.2  # inches; panels that would be narrower go below one another
_LEAST_HEIGHT = 2.8  # of a row on paper, where titles and legends take more lines


@dataclass(frozen=True)
class Layout:
    """One panel or all, at a width in inches or the screen's, with or without the words."""

    panel: str | None = None
    width: float | None = None
    text: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.text, bool):
            raise LabError(f"text is {self.text!r}. Give True or False.")
        if self.width is None:
            return
        if not isinstance(self.width, Real) or not NARROWEST <= self.width <= WIDEST:
            raise LabError(
                f"width is {self.width!r}. Give a number of inches from {NARROWEST} to {WIDEST}, "
                "such as 3.3 for one column of a paper."
            )
        object.__setattr__(self, "width", float(self.width))  # 4 and 4.0 give the same record


WHOLE = Layout()


def arranged(sheet: Sheet, layout: Layout) -> Sheet:
    """Return the sheet with the layout's panels, in rows that fit its width."""
    if layout.panel is not None:
        sheet = _one_panel(sheet, layout.panel)
    if layout.width and layout.width / max(map(len, sheet.rows)) < _LEAST_PANEL:
        sheet = replace(sheet, rows=[[drawing] for row in sheet.rows for drawing in row])
    if layout.width:
        panel_width = layout.width / max(map(len, sheet.rows))
        sheet = replace(sheet, row_height=max(sheet.row_height, _LEAST_HEIGHT, panel_width / 3))
    return sheet


def _one_panel(sheet: Sheet, panel: str) -> Sheet:
    """Keep the drawings of that name, of which a pinned pair has two."""
    if not isinstance(panel, str) or panel not in sheet.panels:
        raise LabError(f"There is no panel {panel!r}. Choose from {', '.join(sheet.panels)}.")
    rows = [[drawing for drawing in row if name_of(drawing) == panel] for row in sheet.rows]
    paired = sheet.paired and sum(map(len, rows)) == 2  # two sweeps may plot different numbers
    return replace(sheet, rows=[row for row in rows if row], paired=paired)


def screen_count(sheet: Sheet) -> int:
    """Return how many screens `on_screen` needs for all of the sheet's panels."""
    return math.ceil(len(sheet.rows) / _screen_rows(sheet))


def on_screen(sheet: Sheet, screen: int = 0) -> Sheet:
    """Return as much of a sheet as fits a laptop's window: two rows, and the first paragraph."""
    rows = _screen_rows(sheet)
    start = rows * (screen % screen_count(sheet))
    rows_shown = min(len(sheet.rows), rows)
    return replace(
        sheet,
        summary=sheet.summary.partition("\n")[0],
        rows=sheet.rows[start : start + rows],
        row_height=min(sheet.row_height, SCREEN_HEIGHT / rows_shown),
    )


def _screen_rows(sheet: Sheet) -> int:
    return 1 if sheet.row_height >= SCREEN_HEIGHT else 2
