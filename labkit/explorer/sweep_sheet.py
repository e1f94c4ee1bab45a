"""The sheet of a sweep: its words, its tables, and a panel for each plotted number.

A panel has a curve for each case, a band over the seeds, and a star on the best point that can run.
"""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Polygon

from labkit.errors import LabError
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted
from labkit.explorer.drawing.spots import Opening, Spots
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from labkit.explorer.quantizer_setting import without_usual_parts
from labkit.explorer.result import Columns, Measure
from labkit.explorer.sheet import NamedDrawing, Sheet, settings_text, value_text
from labkit.explorer.study import Study
from labkit.explorer.sweeps import MAX_CURVES, Sweep, SweepPoint, is_seed, plottable

Points = list[SweepPoint]
# No two of the twelve have both the same marker and the same dashes, so they differ in greyscale.
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, INK, GREY) * 2
_MARKERS, _DASHES = "os^DvP" * 2, ("-", "--", ":", "-.") * 3
_LISTED = 4  # means put in words; the table has them all


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepSheet(Sheet):
    """A sweep's sheet, with its points as plain data."""

    points: Columns  # case, the swept settings, seed, and each number
    plottable: dict[str, Measure]


@dataclass(frozen=True, eq=False)
class _Runs:
    """The points of a sweep, with what its words, tables and panels all ask about them."""

    study: Study
    sweep: Sweep
    points: Points

    @cached_property
    def computed(self) -> Points:
        return [point for point in self.points if point.numbers]

    @cached_property
    def runnable(self) -> Points:
        return [point for point in self.points if not point.refusal]

    @cached_property
    def plottable(self) -> dict[str, Measure]:
        numbers = {name: value for point in self.computed for name, value in point.numbers.items()}
        return plottable(numbers, self.computed[0].measures)

    @cached_property
    def plotted(self) -> dict[str, Measure]:
        """The number asked for, or the first two measures that have a best value, or any value."""
        if y := self.sweep.y:
            if y not in self.plottable:
                near = difflib.get_close_matches(y, self.plottable, 1)
                raise LabError(
                    f"y is {y!r}, which is no number of {self.study.name}."
                    + (f" Did you mean {near[0]}?" if near else "")
                    + f" It has {', '.join(self.plottable)}."
                )
            return {y: self.plottable[y]}
        first = self.computed[0]
        names = [name for name, measure in first.measures.items() if measure.best]
        if not names:
            numeric = (name for name in first.measures if name in self.plottable)
            names = [name for name in numeric if not math.isnan(first.number(name))]
        return {name: first.measures[name] for name in names[:2]}

    @cached_property
    def seed(self) -> str | None:
        """The name under which the points hold their seeds, if those vary."""
        return next(filter(is_seed, self.points[0].values), None)

    @cached_property
    def averaged(self) -> str | None:
        """What varies that is no choice of the user's, so that no value of it is best."""
        others = (name for name in self.sweep.over if self.study.role_of(name) != "choice")
        return self.seed or next(others, None)

    @cached_property
    def across(self) -> str:
        """The x axis: a setting with too many values for curves, else a slider, else the longer."""
        over = self.sweep.over

        def claim(name: str) -> tuple[bool, ...] | tuple[int, ...]:
            size, is_slider = len(over[name]), "minimum" in self.study.describe_setting(name)
            is_long = size * (len(self.sweep.cases) or 1) > MAX_CURVES
            return name != self.seed, is_long, is_slider, size

        return sorted(over, key=claim)[-1]

    @cached_property
    def groups(self) -> dict[str, Points]:
        """The points that a mean is taken of, by what else they share."""
        return _grouped(self.computed, self.averaged)

    @cached_property
    def curves(self) -> dict[str, list[Points]]:
        """Each curve's name, and its marks. A mark stands for the seeds of one value."""
        found: dict[str, list[Points]] = {}
        for points in _grouped(self.computed, self.seed).values():
            shared = _without(points[0].values, self.seed, self.across)
            words = [shared.get("case"), settings_text(_without(shared, "case"))]
            found.setdefault(", ".join(filter(None, words)), []).append(points)
        return found

    def best(self, name: str) -> SweepPoint | None:
        """Return the best point that can run, or None if the sweep has none to recommend."""
        if self.averaged or not self.plotted[name].best or self._cases_differ_in_data:
            return None
        sign = 1 if self.plotted[name].best == "highest" else -1
        rated = [point for point in self.runnable if not math.isnan(point.number(name))]
        return max(rated, key=lambda point: sign * point.number(name), default=None)

    def is_flat(self, name: str) -> bool:
        return len({point.number(name) for point in self.computed}) == 1

    def title_of(self, name: str) -> str:
        is_own = name in ("case", "seed") and name not in self.sweep.over
        return name.capitalize() if is_own else self.study.title_of(name)

    @cached_property
    def _cases_differ_in_data(self) -> bool:
        changed = {name for changes in self.sweep.cases.values() for name in changes}
        return any(
            len({point.relevant.get(name) for point in self.points}) > 1
            for name in changed
            if self.study.role_of(name) == "data"
        )


def _without(values: Mapping[str, Any], *names: str | None) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _grouped(points: Points, varying: str | None) -> dict[str, Points]:
    """Gather the points that differ only in one value, and name each group by the rest."""
    found: dict[tuple[Any, ...], Points] = {}
    for point in points:
        found.setdefault(tuple(_without(point.values, varying).items()), []).append(point)
    return {settings_text(dict(shared)): group for shared, group in found.items()}


def swept(study: Study, sweep: Sweep, points: Points) -> SweepSheet:
    """Make the sheet of a sweep: a panel for each plotted number, and a row for each point."""
    runs = _Runs(study, sweep, points)
    best, cases = runs.best(next(iter(runs.plotted))), _case_settings(runs)
    fixed = _shared(cases.values()) if sweep.cases else _fixed(points, sweep)
    paragraphs = [" ".join([*(_verdict(runs, name) for name in runs.plotted), *_cautions(runs)])]
    if sweep.cases:
        own = {name: without_usual_parts(_without(case, *fixed)) for name, case in cases.items()}
        texts = (f"{name}: {settings_text(own[name]) or 'no other setting'}." for name in own)
        paragraphs.append(" ".join(texts))
    counts = {"case": len(sweep.cases), "seed": sweep.seeds}
    counted = [_counted(count, noun) for noun, count in counts.items() if count]
    beside = f", with {' and '.join(counted)}" if counted else ""
    return SweepSheet(
        title=f"The {study.name} study, swept over {' and '.join(sweep.over)}{beside}",
        summary="\n".join(paragraphs),
        origin=" | ".join(dict.fromkeys(point.origin for point in runs.computed)),
        data=_distinct(point.data for point in runs.computed),
        preview=_distinct(point.preview for point in runs.computed),
        settings=fixed,
        rows=[[NamedDrawing(name, partial(_draw, runs, name))] for name in runs.plotted],
        row_height=2.6 if len(runs.plotted) > 1 else 3.3,
        numbers=_numbers(runs, best),
        measures=runs.computed[0].measures,
        tables=[("sweep", _table(runs, fixed, best))],
        overview=_overview(runs),
        swept=(*sweep.over, *counted),
        cases=cases,
        points=_points_table(runs),
        plottable=runs.plottable,
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _fixed(points: Points, sweep: Sweep) -> dict[str, Any]:
    """Return the settings that have one value at all of these points where they have an effect."""
    found: dict[str, set[Any]] = {}
    for point in points:
        for name, value in _without(point.relevant, *sweep.over).items():
            found.setdefault(name, set()).add(value)
    return {name: values.pop() for name, values in found.items() if len(values) == 1}


def _case_settings(runs: _Runs) -> dict[str, dict[str, Any]]:
    return {
        name: _fixed([point for point in runs.points if point.values["case"] == name], runs.sweep)
        for name in runs.sweep.cases
    }


def _shared(cases: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return the settings in which all cases agree. A quantizer's parts stay together."""
    first, *others = cases
    unequal = {name for case in others for name, _ in case.items() ^ first.items()}
    wholes = {name.partition(".")[0] for name in unequal}
    return {name: value for name, value in first.items() if name.partition(".")[0] not in wholes}


def _cautions(runs: _Runs) -> list[str]:
    """Say what had no effect, why there is no star, and what was refused."""
    sweep, points, sentences = runs.sweep, runs.points, []
    effective = {name for point in points for name in point.relevant}
    effective |= {name.partition(".")[0] for name in effective}
    for name in sweep.over:
        if name not in effective:
            sentences.append(f"{name} has no effect with these settings.")
        elif len({changes[name] for changes in sweep.cases.values() if name in changes}) > 1:
            sentences.append(f"The swept values of {name} take the place of each case's own.")
    if runs.averaged:
        sentences.append(f"There is no star, as {runs.averaged} is not a choice to optimize.")
    elif not any(measure.best for measure in runs.plotted.values()):
        sentences.append("There is no star, as these numbers do not judge a layer's accuracy.")
    if refused := [point for point in points if point.refusal]:
        sentences.append(
            f"{len(refused)} of {len(points)} points are refused, the first "
            f"({settings_text(refused[0].values)}) because: {refused[0].refusal}"
        )
    return sentences


def _distinct(texts: Iterable[str]) -> str:
    found = list(filter(None, dict.fromkeys(texts)))
    if len(found) > 3:
        found[1:-1] = [f"{len(found) - 2} more"]
    return " | ".join(found)


def _spread(points: Points, name: str) -> tuple[float, float]:
    """Return the mean, and the sample's standard deviation, which is NaN for one point."""
    values = np.array([point.number(name) for point in points], dtype=float)
    if len(values) == 1 or not np.isfinite(values).all():
        return sum(values.tolist()) / len(values), math.nan
    return float(values.mean()), float(values.std(ddof=1))


def _extremes(runs: _Runs, name: str) -> tuple[float, float]:
    values = [point.number(name) for point in runs.computed]
    known = [value for value in values if not math.isnan(value)]
    return min(known, default=math.nan), max(known, default=math.nan)


def _numbers(runs: _Runs, best: SweepPoint | None) -> dict[str, Any]:
    """Return the best point's numbers. Without one, return each plotted number's spread."""
    if best:
        return best.numbers | {f"best_point_{k}": _scalar(v) for k, v in best.values.items()}
    found: dict[str, Any] = {}
    for name in runs.plotted:
        found[f"{name}_min"], found[f"{name}_max"] = _extremes(runs, name)
        if not runs.averaged:
            continue
        for shared, points in runs.groups.items():
            at = _at(shared)
            found[f"{name}_mean{at}"], found[f"{name}_std{at}"] = _spread(points, name)
    return found


def _scalar(value: Any) -> Any:
    """Return a swept value for a table, in which a whole quantizer is text."""
    return value if isinstance(value, int | float | str) else value_text(value)


def _at(shared: str) -> str:
    return f" at {shared}" if shared else ""


def _verdict(runs: _Runs, name: str) -> str:
    measure, best = runs.plotted[name], runs.best(name)
    low, high = map(measure.text, _extremes(runs, name))
    if runs.is_flat(name):
        where = "every point" if len(runs.computed) == len(runs.points) else "every point shown"
        return f"{measure.label} is {low} at {where}."
    if best:
        among = "" if len(runs.runnable) == len(runs.points) else ", of the points that can run,"
        value = measure.text(best.number(name))
        return f"{measure.label}{among} is {measure.best} at {settings_text(best.values)}: {value}."
    if (runs.sweep.cases or runs.sweep.seeds) and runs.across != runs.seed:
        return _ends_text(runs, name)
    if not runs.averaged:
        return f"{measure.label} runs from {low} to {high}."
    means = (_spread_text(measure, group, name) + _at(at) for at, group in runs.groups.items())
    return f"{measure.label}, mean ± standard deviation over {runs.averaged}: {_listed(means)}."


def _ends_text(runs: _Runs, name: str) -> str:
    """Give each curve's first and last value."""
    measure, across, curves = runs.plotted[name], runs.across, []
    for label, curve in runs.curves.items():
        ends = dict.fromkeys(
            _spread_text(measure, end, name) + _at(settings_text({across: end[0].values[across]}))
            for end in (curve[0], curve[-1])
        )
        curves.append(" and ".join(ends) + (f" for {label}" if label else ""))
    how = ", as mean ± standard deviation over the seeds," if runs.seed else ""
    return f"{measure.label}{how} is {_listed(curves)}."


def _listed(texts: Iterable[str]) -> str:
    found = list(texts)
    if len(found) > _LISTED:
        found[_LISTED:] = [f"and {len(found) - _LISTED} more"]
    return "; ".join(found)


def _spread_text(measure: Measure, points: Points, name: str) -> str:
    if len(points) == 1:
        return measure.text(points[0].number(name))
    mean, deviation = _spread(points, name)
    if math.isnan(deviation):
        return measure.text(mean)
    return f"{measure.text(mean)} ± {measure.shown(deviation):.2g} {measure.unit}".strip()


def _columns(points: Points, missing: Any) -> Columns:
    """Return each point's values, and then its numbers."""
    table = {name: [_scalar(point.values[name]) for point in points] for name in points[0].values}
    for name in dict.fromkeys(name for point in points for name in point.numbers):
        table.setdefault(name, [point.numbers.get(name, missing) for point in points])
    return table


def _points_table(runs: _Runs) -> Columns:
    """Return the table for analysis, which has a case and a seed whether or not they vary."""
    points = runs.points
    table: Columns = {"case": [""] * len(points), **dict.fromkeys(runs.sweep.over)}
    table["seed"] = [point.relevant.get("seed") for point in points]
    table |= _columns(points, missing=None)
    if len(runs.runnable) < len(points):
        table["refusal"] = [point.refusal for point in points]
    return table


def _table(runs: _Runs, fixed: dict[str, Any], best: SweepPoint | None) -> Columns:
    """Return the table for the CSV, which must stand alone."""
    points = runs.points
    table = {"point": list(range(len(points)))} | _columns(points, missing="")
    if runs.averaged:
        for name in runs.plotted:
            table |= _spread_columns(runs, name)
    table["best"] = [point is best for point in points]
    table["refusal"] = [point.refusal for point in points]
    table["settings"] = [
        settings_text(_without(point.relevant, *point.values) if runs.sweep.cases else fixed)
        for point in points
    ]
    table["origin"] = [point.origin for point in points]
    table.setdefault("data", [point.data for point in points])
    return table


def _spread_columns(runs: _Runs, name: str) -> Columns:
    """Give each computed point the mean and the standard deviation of its group."""
    means, deviations = {}, {}
    for group in runs.groups.values():
        mean, deviation = _spread(group, name)
        for point in group:
            means[point], deviations[point] = mean, deviation
    return {
        f"{name}_mean": [means.get(point, "") for point in runs.points],
        f"{name}_std": [deviations.get(point, "") for point in runs.points],
    }


def _overview(runs: _Runs) -> Columns:
    """Return the table for a reader, in which the runs of `seeds` share a row."""
    merged = "seed" if runs.sweep.seeds else None
    rows = list(_grouped(runs.points, merged).values())
    table = {
        runs.title_of(name): [value_text(row[0].values[name]) for row in rows]
        for name in _without(runs.points[0].values, merged)
    }
    computed = [[point for point in row if point.numbers] for row in rows]
    for name, measure in runs.plotted.items():
        table[measure.label] = [_spread_text(measure, row, name) if row else "" for row in computed]
    if len(runs.runnable) < len(runs.points):
        table["Refused"] = [max(point.refusal for point in row) for row in rows]
    return table


@dataclass(frozen=True, eq=False)
class _Plot:
    """One number's panel while it is drawn."""

    runs: _Runs
    name: str
    axes: Axes
    places: dict[Any, float]  # of each value on the x axis
    limits: tuple[float, float]  # of the y axis
    shifts: dict[SweepPoint, float]  # from its name on the x axis, so that no mark hides another

    @property
    def measure(self) -> Measure:
        return self.runs.plotted[self.name]

    def place(self, points: Points) -> tuple[float, float]:
        """Return where the points' mean goes. A point that has no number lies on the axis."""
        height = self.limits[0]
        if points[0].numbers:
            height = self.measure.shown(_spread(points, self.name)[0])
        across = self.places[points[0].values[self.runs.across]] + self.shifts.get(points[0], 0)
        return across, float(np.clip(height, *self.limits))

    def words(self, points: Points) -> str:
        return _spread_text(self.measure, points, self.name)

    def spots(self, groups: list[Points]) -> Spots:
        """Give each mark's values to the pointer. A click opens the first of its seeds."""
        runs, firsts = self.runs, [points[0] for points in groups]
        merged = runs.seed if any(len(points) > 1 for points in groups) else None
        values = {
            runs.title_of(name): [value_text(point.values[name]) for point in firsts]
            for name in _without(firsts[0].values, merged)
        }
        values[self.measure.label] = [self.words(points) for points in groups]
        if any(point.refusal for point in firsts):
            values["Refused"] = [point.refusal for point in firsts]
        return Spots(
            values,
            opens=lambda at: Opening(runs.study.name, dict(firsts[at].settings)),
            hint="open its first seed" if merged else "open this setting",
            can_open=[bool(point.numbers) for point in firsts],
        )


def _draw(runs: _Runs, name: str, axes: Axes) -> Frame:
    measure, across = runs.plotted[name], runs.across
    x, places = _axis(runs.study.describe_setting(across), runs.sweep.over[across])
    heights = [point.number(name) for point in runs.computed]
    if runs.seed:
        spreads = [_spread(group, name) for group in runs.groups.values()]
        heights += [mean + side * deviation for mean, deviation in spreads for side in (-1, 1)]
    is_labelled = len(runs.curves) == 1 or runs.best(name)
    limits = fitted(list(map(measure.shown, heights)), headroom=0.18 if is_labelled else 0.05)
    plot = _Plot(runs, name, axes, places, limits, _shifts(runs) if x.names else {})
    if across == runs.seed:
        _draw_seeds(plot)
    else:
        _draw_curves(plot, joined=not x.names)
    if refused := [[point] for point in runs.points if point.refusal]:
        across_at, up = np.transpose([plot.place(points) for points in refused])
        marks.crosses(axes, across_at, up, INK, "refused", spots=plot.spots(refused))
    short = measure.label.removeprefix("The ")  # a low panel has room for two short lines
    label = short[0].upper() + short[1:] + (f" ({measure.unit})" if measure.unit else "")
    return Frame(f"{measure.label} against {across}", x, Scale(label, limits))


def _shifts(runs: _Runs) -> dict[SweepPoint, float]:
    """Spread the curves' marks evenly over half of the room that a name has."""
    return {
        point: (at + 0.5) / len(runs.curves) / 2 - 0.25
        for at, curve in enumerate(runs.curves.values())
        for points in curve
        for point in points
    }


def _draw_curves(plot: _Plot, *, joined: bool) -> None:
    """Draw each curve through its means. Nothing lies between two names."""
    runs, axes = plot.runs, plot.axes
    for at, (label, unsorted) in enumerate(runs.curves.items()):
        curve = sorted(unsorted, key=plot.place)
        x, y = np.transpose([plot.place(points) for points in curve])
        if runs.seed:
            deviations = [plot.measure.shown(_spread(points, plot.name)[1]) for points in curve]
            _draw_band(axes, x, y, np.nan_to_num(deviations), _COLOURS[at], joined=joined)
        marks.line(
            axes, x, y, _COLOURS[at], spots=plot.spots(curve),
            label=f" {label}" if label.startswith("_") else label,  # which a legend would skip
            marker=_MARKERS[at], ls=_DASHES[at] if joined else "", ms=4, clip_on=False,
            markevery=[not all(point.refusal for point in points) for points in curve],
        )  # fmt: skip
    if (seeds := max(map(len, runs.groups.values()))) > 1 and runs.seed:
        key = f"± s.d. of {seeds} seeds"
        axes.add_artist(Polygon([(np.nan, np.nan)], color=GREY, alpha=0.3, lw=0, label=key))
    best, labelled = runs.best(plot.name), []
    if best and not (runs.is_flat(plot.name) and len(runs.runnable) == len(runs.points)):
        marks.star(axes, *plot.place([best]), RED, f"best ({plot.measure.best})")
        labelled.append([best])
    if len(runs.curves) == 1:  # words elsewhere would lie across the lines
        worded = [curve[0], curve[-1]] if joined and len(curve) > _LISTED else curve
        labelled += [points for points in worded if points not in labelled]
    means = (plot.measure.text(_spread(points, plot.name)[0]) for points in labelled)
    marks.point_values(axes, ((*plot.place(p), m) for p, m in zip(labelled, means, strict=True)))


def _draw_band(axes: Axes, x: Any, y: Any, reach: Any, colour: str, *, joined: bool) -> None:
    """Shade `reach` above and below a curve, or draw it as a bar at each of several names."""
    if joined and len(x) > 1:
        outline = np.column_stack([np.append(x, x[::-1]), np.append(y + reach, (y - reach)[::-1])])
        axes.add_artist(Polygon(outline[np.isfinite(outline[:, 1])], color=colour, alpha=0.2, lw=0))
        return
    ends = np.column_stack([y - reach, y + reach, y * np.nan]).ravel()
    marks.line(axes, x.repeat(3), ends, colour, spots=None, lw=6, alpha=0.3, solid_capstyle="butt")


def _draw_seeds(plot: _Plot) -> None:
    """Draw each seed's value along the x axis, with the mean and the spread of each case."""
    runs, axes = plot.runs, plot.axes
    for at, points in enumerate(runs.groups.values()):
        each, colour = [[point] for point in points], _COLOURS[at]
        x, y = np.transpose(list(map(plot.place, each)))
        mean, deviation = map(plot.measure.shown, _spread(points, plot.name))
        case = points[0].values.get("case")
        labels = (f" {case}", "", "") if case else ("each seed", "mean", "± standard deviation")
        look = {"marker": _MARKERS[at], "ms": 4, "clip_on": False}
        marks.dots(axes, x, y, colour, label=labels[0], spots=plot.spots(each), **look)
        marks.level(axes, mean, colour, labels[1])
        low, high = mean - deviation, mean + deviation
        axes.axhspan(low, high, color=colour, alpha=0.15, lw=0, label=labels[2])


def _axis(field: Mapping[str, Any], values: list[Any]) -> tuple[Scale, dict[Any, float]]:
    """Return a setting's axis, and the place of each value on it."""
    label = field["axis"] or field["title"]
    if not all(type(value) in (int, float) for value in values):
        names = tuple(map(value_text, values))
        places = {value: float(at) for at, value in enumerate(values)}
        return Scale(label, (-0.5, len(values) - 0.5), names=names), places
    low, high, places = min(values), max(values), {value: value for value in values}
    if low > 0 and (field["log"] or _is_geometric(values)):
        room = (high / low) ** 0.06 if high > low else 1.5
        is_even = _is_geometric(values) or len(values) <= 2
        ticks = tuple(sorted(values)) if is_even else ()
        return Scale(label, (low / room, high * room), log=True, ticks=ticks), places
    margin = 0.05 * (high - low) or 0.5
    return Scale(label, (low - margin, high + margin), whole=field["type"] == "integer"), places


def _is_geometric(values: list[float]) -> bool:
    """Say whether three or more positive values each are about the same multiple of the last."""
    steps = [math.log(after / before) for before, after in pairwise(sorted(values))]
    return len(steps) > 1 and min(steps) >= math.log(1.9) and max(steps) <= 2.01 * min(steps)
