"""A sweep as a sheet: the headline number against the setting, and a row for each point."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from labkit.explorer.result import Columns, Measure
from labkit.explorer.sheets.sheet import Sheet, settings_text, value_text
from labkit.explorer.study import Study
from labkit.explorer.sweeps import Grid, Point

_LOOKS = [
    (colour, line) for line in ("o-", "s--") for colour in (BLUE, ORANGE, GREEN, PURPLE, INK, GREY)
]


def swept(study: Study, grid: Grid, points: list[Point]) -> Sheet:
    ran = [point for point in points if not point.refusal]
    measures = ran[0].measures
    ranked = [name for name, measure in measures.items() if measure.best][:2]
    best = _best(ran, ranked[0])
    fixed = {k: v for point in points for k, v in point.relevant.items() if k not in grid}
    sentences = [_verdict(ran, name) for name in ranked]
    sentences += [
        f"{name} has no effect with these settings."
        for name in grid
        if not any(name in point.relevant for point in points)
    ]
    if refused := [point for point in points if point.refusal]:
        sentences.append(
            f"{len(refused)} of {len(points)} points are left out, the first "
            f"({settings_text(refused[0].values)}) because: {refused[0].refusal}"
        )
    return Sheet(
        title=f"The {study.name} study, swept over {' and '.join(grid)}",
        summary=" ".join(sentences),
        origin=_distinct(point.origin for point in ran),
        data=_distinct(point.data for point in ran),
        preview=_distinct(point.preview for point in ran),
        settings=fixed,
        rows=[[partial(_draw, study, grid, ran, name)] for name in ranked],
        row_height=2.6 if len(ranked) > 1 else 3.3,
        numbers=best.numbers | {f"best_point_{name}": value for name, value in best.values.items()},
        measures=measures,
        tables=[("sweep", _table(grid, fixed, points, best))],
        overview=_overview(study, grid, points, {name: measures[name] for name in ranked}),
    )


def _distinct(texts: Iterable[str]) -> str:
    return " | ".join(filter(None, dict.fromkeys(texts)))


def _best(points: list[Point], name: str) -> Point:
    sign = 1 if points[0].measures[name].best == "highest" else -1
    return max(points, key=lambda point: np.nan_to_num(sign * point.numbers[name], nan=-math.inf))


def _is_flat(points: list[Point], name: str) -> bool:
    return len({point.numbers[name] for point in points}) == 1


def _verdict(points: list[Point], name: str) -> str:
    best, measure = _best(points, name), points[0].measures[name]
    value = measure.text(best.numbers[name])
    if _is_flat(points, name):
        return f"{measure.label} is {value} at every point."
    return f"{measure.label} is {measure.best} at {settings_text(best.values)}: {value}."


def _table(grid: Grid, fixed: dict[str, Any], points: list[Point], best: Point) -> Columns:
    table: Columns = {"point": list(range(len(points)))}
    table |= {name: [point.values[name] for point in points] for name in grid}
    for name in dict.fromkeys(name for point in points for name in point.numbers):
        table.setdefault(name, [point.numbers.get(name, "") for point in points])
    table["best"] = [point is best for point in points]
    table["refusal"] = [point.refusal for point in points]
    table["settings"] = [settings_text(fixed)] * len(points)
    table["origin"] = [point.origin for point in points]
    table.setdefault("data", [point.data for point in points])
    return table


def _overview(
    study: Study, grid: Grid, points: list[Point], measures: dict[str, Measure]
) -> Columns:
    table = {study.title_of(name): [value_text(p.values[name]) for p in points] for name in grid}
    for name, measure in measures.items():
        table[measure.label] = ["" if p.refusal else measure.text(p.numbers[name]) for p in points]
    if any(point.refusal for point in points):
        table["Refused"] = [point.refusal for point in points]
    return table


def _draw(study: Study, grid: Grid, points: list[Point], name: str, axes: Axes) -> Frame:
    schema = study.settings.model_json_schema()["properties"]
    across, *others = sorted(
        grid,
        key=lambda key: (len(grid[key]) > len(_LOOKS), "minimum" in schema[key], len(grid[key])),
    )[::-1]
    x, places = _axis(schema[across], grid[across])
    measure = points[0].measures[name]
    shown = {point: measure.shown(point.numbers[name]) for point in points}
    limits = fitted(list(shown.values()), headroom=0.18)

    def place(point: Point) -> tuple[float, float]:
        return places[point.values[across]], float(np.clip(shown[point], *limits))

    for value, (colour, line) in zip(grid[others[0]] if others else [None], _LOOKS, strict=False):
        curve = sorted(place(p) for p in points if not others or p.values[others[0]] == value)
        label = settings_text({others[0]: value}) if others else ""
        if curve:
            style = line[0] if x.names else line  # nothing lies between two names
            axes.plot(*np.transpose(curve), style, color=colour, ms=4, label=label, clip_on=False)
    best = _best(points, name)
    if not _is_flat(points, name):
        marks.star(axes, *place(best), RED, f"best ({measure.best})")
    in_turn = [best, *(point for point in points if point is not best)]
    marks.point_values(axes, ((*place(p), measure.text(p.numbers[name])) for p in in_turn))
    return Frame(f"{measure.label} against {across}", x, Scale(measure.unit or "Value", limits))


def _axis(field: dict[str, Any], values: list[Any]) -> tuple[Scale, dict[Any, float]]:
    """A setting's axis, and the place of each value on it."""
    if "minimum" not in field:
        names = tuple(map(value_text, values))
        places = {value: float(at) for at, value in enumerate(values)}
        return Scale(field["title"], (-0.5, len(values) - 0.5), names=names), places
    low, high = min(values), max(values)
    margin = 0.05 * (high - low) or 0.5
    limits = (low / 1.5, high * 1.5) if field["log"] else (low - margin, high + margin)
    scale = Scale(field["title"], limits, log=field["log"], whole=field["type"] == "integer")
    return scale, {value: value for value in values}
