"""Which operators take the time in a profiler's output?"""

from matplotlib.axes import Axes

from labkit.data.profiles import Cost, read_profile
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up
from labkit.explorer.study import Result, Study, StudySettings, UnmetError, control
from labkit.explorer.style import BLUE, GREY, shorten


class Settings(StudySettings):
    top: int = control(10, "Operators", "How many get a bar of their own", between=(1, 15))


def run(context: Context, settings: Settings) -> Result:
    if "path" not in context.inputs:
        raise UnmetError("Give path: a profiler's folder, kernel_details.csv or op_statistic.csv.")
    given = context.inputs["path"]
    profile = context.cached("profile", None, lambda: read_profile(given.value))
    costs, total = profile.operators, sum(cost.total_us for cost in profile.operators)
    untimed = f" {profile.untimed_rows} rows have no time." * bool(profile.untimed_rows)
    return Result(
        "Time by operator",
        f"{shorten(costs[0].type, 60)} takes {costs[0].total_us / (total or 1):.0%} of "
        f"{total:,.1f} µs, in {costs[0].count:,} call(s).{untimed}",
        "measured by the profiler that wrote these files; labkit only read them",
        f"{given.label} ({len(profile.files)} file(s))",
        {"total_us": total, "operators": len(costs), "shown": min(settings.top, len(costs))},
        {"operators": {key: [vars(cost)[key] for cost in costs] for key in vars(costs[0])}},
    )


def time_by_operator(result: Result, axes: Axes) -> Frame:
    costs = [Cost(*row) for row in zip(*result.tables["operators"].values(), strict=True)]
    shown, total = result.numbers["shown"], result.numbers["total_us"] or 1
    costs, rest, colours = costs[:shown], costs[shown:], [BLUE] * shown
    if rest:
        costs.append(
            Cost(f"{len(rest)} more", sum(c.count for c in rest), sum(c.total_us for c in rest))
        )
        colours.append(GREY)
    times = [cost.total_us for cost in costs]
    notes = [f"{cost.total_us / total:.1%}, {cost.count:,} call(s)" for cost in costs]
    limits = (0, round_up(max(times)))
    y = marks.bars(axes, [shorten(cost.type, 36) for cost in costs], times, notes, colours, limits)
    return Frame("Total time, costliest first", Scale("Time (µs)", limits), y)


STUDY = Study("profile", Settings, run, [[time_by_operator]], paths=("path",))
