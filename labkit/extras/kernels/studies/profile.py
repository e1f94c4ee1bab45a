"""Which operators take the time in a profiler's output?"""

from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.axes import Axes

from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, GREY
from labkit.explorer.drawing.text import shorten
from labkit.explorer.result import Result, Table, exported_as, measure
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.kernels.profiles import Profile, read_profile

_NAME_INCHES = 4.8  # about 65 characters, which leaves the bars a third of the page


class Settings(StudySettings):
    top: int = control(
        10,
        "Operators",
        "How many get a bar of their own",
        between=(1, 15),
        role="view",
        axis="Operators shown",
    )


@dataclass(frozen=True, eq=False)
class Costs(Table):
    type: list[str]  # costliest first
    count: list[int]
    total_us: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Profiled(Result):
    shown_us: float = measure("Time of the operators shown", "µs", "highest")
    total_us: float = measure("Total time", "µs")
    operators: int = measure("Operators")
    shown: int
    costs: Costs = exported_as("operators")


def _profile(context: Context) -> Profile:
    if "path" not in context.inputs:
        raise UnmetError("Give path: a profiler's folder, kernel_details.csv or op_statistic.csv.")
    return context.cached("profile", None, lambda: read_profile(context.inputs["path"].value))


def contents(context: Context, settings: Settings) -> Iterator[str]:
    return (f"{cost.type} {cost.count} {cost.total_us}\n" for cost in _profile(context).operators)


def run(context: Context, settings: Settings) -> Profiled:
    profile = _profile(context)
    costs, total = profile.operators, sum(cost.total_us for cost in profile.operators)
    summary = (
        f"{costs[0].type} takes {costs[0].total_us / (total or 1):.0%} of {total:,.1f} µs, in "
        f"{costs[0].count:,} call(s)."
    )
    if profile.untimed_rows:
        summary += f" {profile.untimed_rows} rows have no time."
    if profile.repeats:
        summary += f" {len(profile.repeats)} file(s) repeat another, and are left out."
    return Profiled(
        title="Time by operator",
        summary=summary,
        origin="measured by the profiler that wrote these files; labkit only read them",
        data=f"{context.inputs['path'].label} ({len(profile.files)} file(s))",
        shown_us=sum(cost.total_us for cost in costs[: settings.top]),
        total_us=total,
        operators=len(costs),
        shown=min(settings.top, len(costs)),
        costs=Costs(
            type=[cost.type for cost in costs],
            count=[cost.count for cost in costs],
            total_us=[cost.total_us for cost in costs],
        ),
    )


def time_by_operator(result: Profiled, axes: Axes) -> Frame:
    costs, shown = result.costs, result.shown
    names = [shorten(name, _NAME_INCHES) for name in costs.type[:shown]]
    times, counts, colours = costs.total_us[:shown], costs.count[:shown], [BLUE] * shown
    if result.operators > shown:
        names.append(f"{result.operators - shown} more")
        times.append(sum(costs.total_us[shown:]))
        counts.append(sum(costs.count[shown:]))
        colours.append(GREY)
    notes = [
        f"{time:,.1f} µs ({time / (result.total_us or 1):.0%}), {count:,}×"
        for time, count in zip(times, counts, strict=True)
    ]
    y = marks.bars(axes, names, times, notes, colours)
    x = Scale("Time (µs)", from_zero(times, 1.2 * max(times)))
    return Frame("Total time, its share, and the number of calls", x, y)


STUDY = Study("profile", Settings, run, [[time_by_operator]], paths=("path",), contents=contents)
