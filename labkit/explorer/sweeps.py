"""Run a study over a grid of settings, and make one sheet of the results.

`read_grid` checks the values, `run_points` computes them, and `swept` gives the words, the table
and the panels: the headline numbers against a setting, with a star on the best point that can run.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from labkit.explorer.result import Columns, Measure
from labkit.explorer.sheet import Sheet, settings_text, value_text
from labkit.explorer.study import Study, StudySettings

Grid = dict[str, list[Any]]
MAX_POINTS, MAX_CURVES = 1000, 12
_LOOKS = [
    (colour, marker, line)
    for marker, line in (("o", "-"), ("s", "--"))
    for colour in (BLUE, ORANGE, GREEN, PURPLE, INK, GREY)
]
_LISTED = 4  # cases put in words; the table has them all


@dataclass(frozen=True, eq=False)
class SweepPoint:
    """What a sweep keeps of a result. One that could not be computed has no numbers."""

    values: dict[str, Any]  # of the swept settings
    relevant: dict[str, Any]  # the settings that had an effect
    numbers: dict[str, Any]
    measures: dict[str, Measure]
    origin: str = ""
    data: str = ""
    preview: str = ""
    refusal: str = ""  # why the study, the chip or the server would not run it


def read_grid(study: Study, settings: StudySettings, over: Mapping[str, Any]) -> Grid:
    """Check every value before any is run. Values are a sequence, or text with commas."""
    if not isinstance(over, Mapping) or len(over) not in (1, 2):
        raise LabError('A sweep takes one or two settings, such as over={"bits": [4, 6, 8]}.')
    study.check_names(over, list(study.settings.model_fields))
    grid = {}
    for name, values in over.items():
        if isinstance(values, str):
            values = [text.strip() for text in values.split(",") if text.strip()]
        if not isinstance(values, Iterable):
            values = []
        listed = list(itertools.islice(values, MAX_POINTS + 1))  # it may be endless
        if not listed:
            raise LabError(f"The sweep has no values for {name}. Give a list of them.")
        checked = (getattr(settings.changed({name: value}), name) for value in listed)
        grid[name] = list(dict.fromkeys(checked))
    sizes = [len(values) for values in grid.values()]
    if math.prod(sizes) > MAX_POINTS or (len(sizes) == 2 and min(sizes) > MAX_CURVES):
        raise LabError(
            f"A sweep takes up to {MAX_POINTS:,} points, and of two settings one must have "
            f"{MAX_CURVES} values or fewer. Give fewer values."
        )
    return grid


def usual_values(field: Mapping[str, Any]) -> list[Any]:
    """Return values that cover a setting's range, from its JSON schema."""
    if field["type"] == "boolean":
        return [False, True]
    if "minimum" not in field:
        return [entry for entry in field.get("enum", []) if entry not in ("auto", "npu")]
    low, high = field["minimum"], field["maximum"]
    shares = [tenth / 10 for tenth in range(11)]
    if field["log"]:
        return [float(f"{low * (high / low) ** share:.2g}") for share in shares]
    step = field["step"] or 1
    values = (low + step * round(share * (high - low) / step) for share in shares)
    return list(dict.fromkeys(round(value, 6) for value in values))


def run_points(
    study: Study, context: Context, settings: StudySettings, grid: Grid
) -> list[SweepPoint]:
    """Run each point. One that fails is kept with its reason, unless all do."""
    combinations = list(itertools.product(*grid.values()))
    points, errors = [], []
    for done, combination in enumerate(combinations):
        context.progress(done / len(combinations))
        values = dict(zip(grid, combination, strict=True))
        chosen = settings.changed(values)
        relevant = chosen.relevant(len(context.inputs))
        try:
            result = study.run(context.quiet(), chosen)
        except LabError as error:
            errors.append(error)
            points.append(SweepPoint(values, relevant, numbers={}, measures={}, refusal=str(error)))
            continue
        point = SweepPoint(
            values,
            relevant,
            numbers=result.numbers,
            measures=result.measures,
            origin=result.origin,
            data=result.data,
            preview=result.preview,
            refusal=result.refusal,
        )
        points.append(point)
    if len(errors) == len(points):
        raise errors[0]
    return points


@dataclass(frozen=True, eq=False)
class _Sweep:
    """The points of a sweep, with what its words, table and panels all ask about them."""

    study: Study
    grid: Grid
    points: list[SweepPoint]

    @cached_property
    def computed(self) -> list[SweepPoint]:
        return [point for point in self.points if point.numbers]

    @cached_property
    def runnable(self) -> list[SweepPoint]:
        return [point for point in self.points if not point.refusal]

    @cached_property
    def plotted(self) -> dict[str, Measure]:
        """The first two measures that have a best value, or failing those, that have a number."""
        numbers, measures = self.computed[0].numbers, self.computed[0].measures
        names = [name for name, measure in measures.items() if measure.best]
        if not names:
            numeric = (name for name in measures if not isinstance(numbers[name], str | bool))
            names = [name for name in numeric if not math.isnan(numbers[name])]
        return {name: measures[name] for name in names[:2]}

    @cached_property
    def averaged(self) -> str | None:
        """The swept setting that is no choice of the user's, so that no value of it is best."""
        if "seed" in self.grid:
            return "seed"
        return next((name for name in self.grid if self.study.role_of(name) != "choice"), None)

    @cached_property
    def cases(self) -> dict[str, list[SweepPoint]]:
        """The points that a mean is taken of, by the value of the other swept setting, if any."""
        found: dict[str, list[SweepPoint]] = {}
        for point in self.computed:
            others = {name: value for name, value in point.values.items() if name != self.averaged}
            found.setdefault(settings_text(others), []).append(point)
        return found

    def best(self, name: str) -> SweepPoint | None:
        """Return the best point that can run, or None if the sweep has none to recommend."""
        if self.averaged or not self.plotted[name].best:
            return None
        sign = 1 if self.plotted[name].best == "highest" else -1
        rated = [point for point in self.runnable if not math.isnan(point.numbers[name])]
        return max(rated, key=lambda point: sign * point.numbers[name], default=None)

    def is_flat(self, name: str) -> bool:
        return len({point.numbers[name] for point in self.computed}) == 1


def swept(study: Study, grid: Grid, points: list[SweepPoint]) -> Sheet:
    """Make the sheet of a sweep: a panel for each plotted number, and a row for each point."""
    sweep = _Sweep(study, grid, points)
    best = sweep.best(next(iter(sweep.plotted)))
    fixed = {k: v for point in points for k, v in point.relevant.items() if k not in grid}
    sentences = [_verdict(sweep, name) for name in sweep.plotted]
    sentences += [
        f"{name} has no effect with these settings."
        for name in grid
        if not any(name in point.relevant for point in points)
    ]
    if sweep.averaged:
        sentences.append(f"There is no star, as {sweep.averaged} is not a choice to optimize.")
    elif not any(measure.best for measure in sweep.plotted.values()):
        sentences.append("There is no star, as these numbers do not judge a layer's accuracy.")
    if refused := [point for point in points if point.refusal]:
        sentences.append(
            f"{len(refused)} of {len(points)} points are refused, the first "
            f"({settings_text(refused[0].values)}) because: {refused[0].refusal}"
        )
    return Sheet(
        title=f"The {study.name} study, swept over {' and '.join(grid)}",
        summary=" ".join(sentences),
        origin=" | ".join(dict.fromkeys(point.origin for point in sweep.computed)),
        data=_distinct(point.data for point in sweep.computed),
        preview=_distinct(point.preview for point in sweep.computed),
        settings=fixed,
        rows=[[partial(_draw, sweep, name)] for name in sweep.plotted],
        row_height=2.6 if len(sweep.plotted) > 1 else 3.3,
        numbers=_numbers(sweep, best),
        measures=sweep.computed[0].measures,
        tables=[("sweep", _table(sweep, fixed, best))],
        overview=_overview(sweep),
        swept=tuple(grid),
    )


def _distinct(texts: Iterable[str]) -> str:
    found = list(filter(None, dict.fromkeys(texts)))
    if len(found) > 3:
        found[1:-1] = [f"{len(found) - 2} more"]
    return " | ".join(found)


def _spread(points: list[SweepPoint], name: str) -> tuple[float, float]:
    """Return the mean, and the sample's standard deviation, which is NaN for one point."""
    values = np.array([point.numbers[name] for point in points], dtype=float)
    if len(values) == 1 or not np.isfinite(values).all():
        return sum(values.tolist()) / len(values), math.nan
    return float(values.mean()), float(values.std(ddof=1))


def _extremes(sweep: _Sweep, name: str) -> tuple[float, float]:
    values = [point.numbers[name] for point in sweep.computed]
    return min(values), max(values)


def _numbers(sweep: _Sweep, best: SweepPoint | None) -> dict[str, Any]:
    """Return the best point's numbers. Without one, return each plotted number's spread."""
    if best:
        return best.numbers | {f"best_point_{name}": value for name, value in best.values.items()}
    found: dict[str, Any] = {}
    for name in sweep.plotted:
        found[f"{name}_min"], found[f"{name}_max"] = _extremes(sweep, name)
        if not sweep.averaged:
            continue
        for case, points in sweep.cases.items():
            at = _at(case)
            found[f"{name}_mean{at}"], found[f"{name}_std{at}"] = _spread(points, name)
    return found


def _at(case: str) -> str:
    return f" at {case}" if case else ""


def _verdict(sweep: _Sweep, name: str) -> str:
    measure, best = sweep.plotted[name], sweep.best(name)
    low, high = map(measure.text, _extremes(sweep, name))
    if sweep.is_flat(name):
        where = "every point" if len(sweep.computed) == len(sweep.points) else "every point shown"
        return f"{measure.label} is {low} at {where}."
    if best:
        among = "" if len(sweep.runnable) == len(sweep.points) else ", of the points that can run,"
        value = measure.text(best.numbers[name])
        return f"{measure.label}{among} is {measure.best} at {settings_text(best.values)}: {value}."
    if not sweep.averaged:
        return f"{measure.label} runs from {low} to {high}."
    cases = [
        _spread_text(measure, points, name) + _at(case)
        for case, points in list(sweep.cases.items())[:_LISTED]
    ]
    if len(sweep.cases) > _LISTED:
        cases.append(f"and {len(sweep.cases) - _LISTED} more")
    return f"{measure.label}, mean ± standard deviation over {sweep.averaged}: {'; '.join(cases)}."


def _spread_text(measure: Measure, points: list[SweepPoint], name: str) -> str:
    mean, deviation = _spread(points, name)
    if math.isnan(deviation):
        return measure.text(mean)
    return f"{measure.text(mean)} ± {measure.shown(deviation):.2g} {measure.unit}".strip()


def _table(sweep: _Sweep, fixed: dict[str, Any], best: SweepPoint | None) -> Columns:
    points = sweep.points
    table: Columns = {"point": list(range(len(points)))}
    table |= {name: [point.values[name] for point in points] for name in sweep.grid}
    for name in dict.fromkeys(name for point in points for name in point.numbers):
        table.setdefault(name, [point.numbers.get(name, "") for point in points])
    if sweep.averaged:
        for name in sweep.plotted:
            table |= _spread_columns(sweep, name)
    table["best"] = [point is best for point in points]
    table["refusal"] = [point.refusal for point in points]
    table["settings"] = [settings_text(fixed)] * len(points)
    table["origin"] = [point.origin for point in points]
    table.setdefault("data", [point.data for point in points])
    return table


def _spread_columns(sweep: _Sweep, name: str) -> Columns:
    """Give each computed point the mean and the standard deviation of its case."""
    means, deviations = {}, {}
    for case in sweep.cases.values():
        mean, deviation = _spread(case, name)
        for point in case:
            means[point], deviations[point] = mean, deviation
    return {
        f"{name}_mean": [means.get(point, "") for point in sweep.points],
        f"{name}_std": [deviations.get(point, "") for point in sweep.points],
    }


def _overview(sweep: _Sweep) -> Columns:
    points, title_of = sweep.points, sweep.study.title_of
    table = {title_of(name): [value_text(p.values[name]) for p in points] for name in sweep.grid}
    for name, measure in sweep.plotted.items():
        table[measure.label] = [measure.text(p.numbers[name]) if p.numbers else "" for p in points]
    if any(point.refusal for point in points):
        table["Refused"] = [point.refusal for point in points]
    return table


def _draw(sweep: _Sweep, name: str, axes: Axes) -> Frame:
    schema, grid = sweep.study.settings.model_json_schema()["properties"], sweep.grid
    # The axis goes to a setting with too many values for curves, else a slider, else the longer.
    *others, across = sorted(
        grid,
        key=lambda key: (len(grid[key]) > len(_LOOKS), "minimum" in schema[key], len(grid[key])),
    )
    if "seed" in grid and others:
        (across,) = set(grid) - {"seed"}
    x, places = _axis(schema[across], grid[across])
    measure = sweep.plotted[name]
    limits = fitted([measure.shown(p.numbers[name]) for p in sweep.computed], headroom=0.18)

    def place(point: SweepPoint) -> tuple[float, float]:
        """A point that has no number lies on the axis."""
        height = measure.shown(point.numbers[name]) if point.numbers else limits[0]
        return places[point.values[across]], float(np.clip(height, *limits))

    spots = {point: place(point) for point in sweep.points}
    if "seed" in grid:
        _draw_seeds(axes, sweep, name, spots)
    else:
        _draw_curves(axes, sweep, others, spots, joined=not x.names)
        best = sweep.best(name)
        if best and not (sweep.is_flat(name) and len(sweep.runnable) == len(sweep.points)):
            marks.star(axes, *spots[best], RED, f"best ({measure.best})")
        in_turn = sorted(sweep.computed, key=lambda point: point is not best)
        marks.point_values(axes, ((*spots[p], measure.text(p.numbers[name])) for p in in_turn))
    if refused := [spots[point] for point in sweep.points if point.refusal]:
        across_at, heights = np.transpose(refused)
        marks.crosses(axes, across_at, heights, INK, "refused")
    label = f"{measure.label} ({measure.unit})" if measure.unit else measure.label
    return Frame(f"{measure.label} against {across}", x, Scale(label, limits))


def _draw_curves(
    axes: Axes,
    sweep: _Sweep,
    others: list[str],
    spots: dict[SweepPoint, tuple[float, float]],
    *,
    joined: bool,
) -> None:
    """Draw a curve for each value of the other setting. Nothing lies between two names."""
    curves: dict[str, list[SweepPoint]] = {}
    for point in sweep.computed:
        curves.setdefault(settings_text({k: point.values[k] for k in others}), []).append(point)
    for (label, points), (colour, marker, line) in zip(curves.items(), _LOOKS, strict=False):
        points.sort(key=spots.__getitem__)
        x, y = np.transpose([spots[point] for point in points])
        runs = [not point.refusal for point in points]
        look = {"marker": marker, "ls": line if joined else "", "ms": 4, "markevery": runs}
        marks.line(axes, x, y, colour, label=label, clip_on=False, **look)


def _draw_seeds(
    axes: Axes, sweep: _Sweep, name: str, spots: dict[SweepPoint, tuple[float, float]]
) -> None:
    """Draw each seed's value, with the mean and the standard deviation of each case."""
    measure, words = sweep.plotted[name], []
    for at, points in enumerate(sweep.cases.values()):
        x, y = np.transpose([spots[point] for point in points])
        mean, deviation = map(measure.shown, _spread(points, name))
        labels = ("each seed", "mean", "± standard deviation") if at == 0 else ("", "", "")
        marks.dots(axes, x, y, BLUE, ms=4, label=labels[0], clip_on=False)
        if len(sweep.grid) == 1:
            marks.level(axes, mean, ORANGE, labels[1])
            low, high = mean - deviation, mean + deviation
            axes.axhspan(low, high, color=ORANGE, alpha=0.15, lw=0, label=labels[2])
        else:
            marks.dots(axes, x[0], mean, ORANGE, marker="_", ms=16, mew=2, label=labels[1])
            marks.line(axes, x[[0, 0]], [mean - deviation, mean + deviation], INK, label=labels[2])
            words.append((x[0], y.max(), _spread_text(measure, points, name)))
    marks.point_values(axes, words)


def _axis(field: dict[str, Any], values: list[Any]) -> tuple[Scale, dict[Any, float]]:
    """Return a setting's axis, and the place of each value on it."""
    label = field["axis"] or field["title"]
    if "minimum" not in field:
        names = tuple(map(value_text, values))
        places = {value: float(at) for at, value in enumerate(values)}
        return Scale(label, (-0.5, len(values) - 0.5), names=names), places
    low, high = min(values), max(values)
    margin = 0.05 * (high - low) or 0.5
    limits = (low / 1.5, high * 1.5) if field["log"] else (low - margin, high + margin)
    scale = Scale(label, limits, log=field["log"], whole=field["type"] == "integer")
    return scale, {value: value for value in values}
