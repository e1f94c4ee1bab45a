"""Run a study over a grid of settings, for each named case and each seed.

`read_sweep` checks what was asked for, and `run_points` computes it. `sweep_sheet.py` has the
words, the table and the panels.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.result import Measure, Result
from labkit.explorer.study import Study, StudySettings

Grid = dict[str, list[Any]]
Cases = dict[str, dict[str, Any]]  # each name's changes to the view's settings
MAX_POINTS, MAX_CURVES, LONGEST_NAME = 1000, 12, 40


@dataclass(frozen=True)
class Sweep:
    """What a view is run over. Without `over` nothing is swept, and the rest waits for it."""

    over: Grid = field(default_factory=dict)
    cases: Cases = field(default_factory=dict)
    seeds: int | None = None  # how many
    y: str | None = None  # the number to plot, if not the headline ones


@dataclass(frozen=True, eq=False)
class SweepPoint:
    """What a sweep keeps of one run. One that could not be computed has no numbers."""

    values: dict[str, Any]  # its case, its swept settings and its seed, where the sweep has them
    settings: StudySettings
    relevant: dict[str, Any]  # the settings that had an effect
    numbers: dict[str, Any] = field(default_factory=dict)
    measures: dict[str, Measure] = field(default_factory=dict)
    origin: str = ""
    data: str = ""
    preview: str = ""
    refusal: str = ""  # why the study, the chip or the server would not run it

    def number(self, name: str) -> Any:
        """Return one of its numbers, or NaN if only other points have that."""
        return self.numbers.get(name, math.nan)


def read_sweep(
    study: Study, settings: StudySettings, over: Any, cases: Any, seeds: Any, y: Any
) -> Sweep:
    """Check each part of a sweep, and its size. Values are a sequence, or text with commas."""
    if not isinstance(y, str | None):
        raise LabError(f'y is {y!r}, but must be the name of one number, such as "sqnr_db".')
    sweep = Sweep(
        over={} if over is None else _read_grid(study, settings, over),
        cases={} if cases is None else _read_cases(study, settings, cases),
        seeds=None if seeds is None or seeds == "" else _read_seeds(seeds),
        y=y or None,
    )
    if sweep.seeds and (swept := list(filter(is_seed, sweep.over))):
        raise LabError(f"seeds varies {swept[0]}, which is swept too. Give one of the two.")
    sizes, case_count = sorted(map(len, sweep.over.values())), len(sweep.cases) or 1
    runs = math.prod(sizes) * case_count * (sweep.seeds or 1)
    if runs > MAX_POINTS:
        raise LabError(
            f"A sweep takes up to {MAX_POINTS:,} points, counting each value, case and seed, and "
            f"this has {runs:,} or more. Give fewer."
        )
    if math.prod(sizes[:-1]) * case_count > MAX_CURVES:
        raise LabError(
            f"A sweep draws up to {MAX_CURVES} curves: one for each case, and of two settings for "
            "each value of the one with fewer. Give fewer."
        )
    return sweep


def _read_grid(study: Study, settings: StudySettings, over: Any) -> Grid:
    if not isinstance(over, Mapping) or len(over) not in (1, 2):
        raise LabError('A sweep takes one or two settings, such as over={"bits": [4, 6, 8]}.')
    study.check_names(over, list(settings.described()))
    grid = {}
    for name, values in over.items():
        if isinstance(values, str):
            values = [text.strip() for text in values.split(",") if text.strip()]
        if not isinstance(values, Iterable):
            values = []
        listed = list(itertools.islice(values, MAX_POINTS + 1))  # it may be endless
        if not listed:
            raise LabError(f"The sweep has no values for {name}. Give a list of them.")
        grid[name] = list(dict.fromkeys(settings.checked(name, value) for value in listed))
    return grid


def _read_cases(study: Study, settings: StudySettings, cases: Any) -> Cases:
    if not isinstance(cases, Mapping) or not all(isinstance(c, Mapping) for c in cases.values()):
        raise LabError('cases must give each name its settings, as in {"int4": {"bits": 4}}.')
    found = {}
    for name, changes in cases.items():
        is_text = isinstance(name, str) and name.isprintable() and name.strip()
        if not is_text or len(name) > LONGEST_NAME:
            raise LabError(
                f"A case is named {name!r}. Give one line of 1 to {LONGEST_NAME} characters."
            )
        try:
            study.check_names(changes, list(settings.described()))
            found[name] = {key: settings.checked(key, value) for key, value in changes.items()}
        except LabError as error:
            raise LabError(f"In the case {name}: {error}") from None
    return found


def _read_seeds(seeds: Any) -> int:
    try:
        count = TypeAdapter(int).validate_python(seeds)
    except ValidationError:
        count = 0
    if count < 1:
        raise LabError(f"seeds is {seeds!r}, but must be how many to run, such as 5.")
    return count


def is_seed(name: str) -> bool:
    """Say whether a setting is the seed of the data, or of a quantizer's rounding."""
    return name.rpartition(".")[2] == "seed"


def usual_values(field: Mapping[str, Any]) -> list[Any]:
    """Return values that cover a setting's range, from its JSON schema."""
    if field["type"] == "boolean":
        return [False, True]
    if "minimum" not in field:
        return [entry for entry in field.get("enum", []) if entry not in ("auto", "npu")]
    low, high = field["minimum"], field["maximum"]
    shares = [tenth / 10 for tenth in range(11)]
    if field["log"] and field["type"] == "integer":
        return [2**power for power in range(int(high).bit_length()) if 2**power >= low]
    if field["log"]:
        return [float(f"{low * (high / low) ** share:.2g}") for share in shares]
    if field["type"] == "integer" and high - low <= 16:
        return list(range(int(low), int(high) + 1))
    step = field["step"] or 1
    values = (low + step * round(share * (high - low) / step) for share in shares)
    return list(dict.fromkeys(round(value, 6) for value in values))


def plan_points(settings: StudySettings, input_count: int, sweep: Sweep) -> list[SweepPoint]:
    """Return the points, not yet run, by case, then by value, then by seed."""
    points = []
    for case, changes in (sweep.cases or {"": {}}).items():
        start, named = settings.changed(changes), {"case": case} if case else {}
        for combination in itertools.product(*sweep.over.values()):
            values = dict(zip(sweep.over, combination, strict=True))
            chosen = start.changed(values)
            points.append(SweepPoint(named | values, chosen, chosen.relevant(input_count)))
    if not sweep.seeds:
        return points
    if not any(is_seed(name) for point in points for name in point.relevant):
        raise LabError(
            "Nothing here is random, so every seed would give the same result. Use synthetic data, "
            'such as data="normal", or stochastic rounding, or leave seeds out.'
        )
    return [_reseeded(point, step, input_count) for point in points for step in range(sweep.seeds)]


def _reseeded(point: SweepPoint, step: int, input_count: int) -> SweepPoint:
    """Add `step` to each seed that has an effect, so that seeds which differ still do."""
    seeds = {name: value + step for name, value in point.relevant.items() if is_seed(name)}
    chosen = point.settings.changed(seeds)
    values = point.values | {"seed": next(iter(seeds.values()), step)}
    return SweepPoint(values, chosen, chosen.relevant(input_count))


def run_points(
    study: Study, context: Context, settings: StudySettings, sweep: Sweep
) -> list[SweepPoint]:
    """Run each point. One that fails is kept with its reason, unless all do."""
    points, errors = plan_points(settings, len(context.inputs), sweep), []
    seeds, per_case = sweep.seeds or 1, len(points) // (len(sweep.cases) or 1)
    # The cache holds one set of data, so the points that share one run in turn.
    order = sorted(range(len(points)), key=lambda at: (at % seeds, at % per_case))
    for done, at in enumerate(order):
        context.progress(done / len(points))
        try:
            points[at] = _with_result(points[at], study.run(context.quiet(), points[at].settings))
        except LabError as error:
            errors.append(error)
            points[at] = replace(points[at], refusal=str(error))
    if len(errors) == len(points):
        raise errors[0]
    return points


def _with_result(point: SweepPoint, result: Result) -> SweepPoint:
    kept = ("numbers", "measures", "origin", "data", "preview", "refusal")
    return replace(point, **{name: getattr(result, name) for name in kept})


def plottable(numbers: Mapping[str, Any], measures: Mapping[str, Measure]) -> dict[str, Measure]:
    """Return how to word each number that can go on an axis, the headline ones first."""
    return {
        name: measures.get(name) or Measure(name, "dB" if name.endswith("_db") else "")
        for name in [*measures, *numbers]
        if not isinstance(numbers[name], str | bool)
    }
