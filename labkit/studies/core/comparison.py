"""A comparison's tables and panels: where two tensors differ, by how much, and who lets it pass."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from labkit.diagnosis.compare import Comparison
from labkit.explorer import marks
from labkit.explorer.frames import Frame, Scale, round_up
from labkit.explorer.study import Result, Table
from labkit.explorer.style import BLUE, GREEN, RED, shorten

_EDGES = {"1": 1, "2": 2, "3 to 9": 3, "10 to 99": 10, "100 or more": 100, "NaN": torch.inf}


def comparison_numbers(found: Comparison) -> dict[str, Any]:
    rows, columns = torch.atleast_2d(found.steps).flatten(0, -2).shape
    figures = {
        name: getattr(found, name)
        for name in ("sqnr_db", "cosine", "mismatches", "unit", "warning")
    }
    return figures | {
        "largest_distance": float(found.steps.max()),
        "rows": rows,
        "columns": columns,
    }


def comparison_tables(found: Comparison) -> dict[str, Table]:
    steps = torch.atleast_2d(found.steps).flatten(0, -2)
    at_least = [int((steps >= edge).sum()) for edge in _EDGES.values()]
    return {
        "verdicts": {
            key: [vars(v)[key] for v in found.verdicts] for key in ("rule", "passed", "detail")
        },
        "distances": {"distance": list(_EDGES), "count": -np.diff([*at_least, 0])},
        "map": marks.pooled_table(steps, "largest_distance"),
    }


def difference_map(result: Result, axes: Axes) -> Frame:
    numbers, table = result.numbers, result.tables["map"]
    distances = table["largest_distance"]
    top = max(10, round_up(distances[np.isfinite(distances)].max(initial=0)))
    frame = Frame(
        "Where they differ (white is equal)",
        Scale("Column", (0, numbers["columns"]), whole=True),
        Scale("Row", (numbers["rows"], 0), whole=True),
        Scale(f"Distance ({numbers['unit']})", (1, top), log=True),
    )
    cells = table | {"shade": np.where(distances > 0, distances, np.nan)}
    if 0 < np.count_nonzero(distances) <= 20:  # a lone cell is easy to miss
        rows, columns = (table[key][distances > 0] + 0.5 for key in ("row", "column"))
        axes.plot(columns, rows, "o", color=RED, mfc="none", ms=10, clip_on=False)
    return marks.pooled_map(axes, cells, "shade", frame)


def distance_counts(result: Result, axes: Axes) -> Frame:
    table = result.tables["distances"]
    counts, limits = table["count"], (0, round_up(max(10, table["count"].max())))
    y = marks.bars(
        axes, table["distance"], counts, [f"{n:,}" for n in counts], [BLUE] * len(counts), limits
    )
    return Frame(
        f"How far apart, in {result.numbers['unit']}", Scale("Values", limits, whole=True), y
    )


def verdict_list(result: Result, axes: Axes) -> Frame:
    verdicts = list(zip(*result.tables["verdicts"].values(), strict=True))
    rows = [("pass" if passed else "FAIL", rule, detail) for rule, passed, detail in verdicts]
    colours = [GREEN if passed else RED for _, passed, _ in verdicts]
    marks.listing(axes, rows, (0, 0.06, 0.3), colours)
    if warning := result.numbers["warning"]:
        axes.text(0, 0, shorten(warning, 135), color=RED, va="bottom")
    return Frame("The vendors' pass rules")


PANELS = [[difference_map, distance_counts], [verdict_list]]
