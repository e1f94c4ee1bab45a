"""An error budget as a table, and as a panel of bars."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.result import Table, db_text


@dataclass(frozen=True, eq=False)
class Terms(Table):
    term: list[str]
    share: list[float]
    sqnr_db: list[float]  # were it the only error


def draw_budget(axes: Axes, terms: Terms) -> Frame:
    """Draw each term's share of the error, with the largest in red."""
    percents = 100 * np.array(terms.share)
    notes = [
        "none" if alone == math.inf else f"{round(percent)}%, {db_text(alone)}".replace("-", "−")
        for percent, alone in zip(percents, terms.sqnr_db, strict=True)
    ]
    colours = [RED if percent == percents.max() > 0 else BLUE for percent in percents]
    y = marks.bars(axes, terms.term, percents, notes, colours)
    x = Scale("Share of the error (%)", from_zero(percents.round(), 100))
    return Frame("Error budget, with each term's SQNR alone", x, y)
