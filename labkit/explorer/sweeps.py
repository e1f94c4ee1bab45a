"""Run a study at each value of one or two settings."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.result import Measure
from labkit.explorer.study import Study, StudySettings

Grid = dict[str, list[Any]]
MAX_POINTS, MAX_CURVES = 1000, 12


@dataclass(frozen=True, eq=False)
class Point:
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
        listed = (
            list(itertools.islice(values, MAX_POINTS + 1)) if isinstance(values, Iterable) else []
        )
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


def run_points(study: Study, context: Context, settings: StudySettings, grid: Grid) -> list[Point]:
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
            points.append(Point(values, relevant, {}, {}, refusal=str(error)))
            continue
        words = result.origin, result.data, result.preview, result.refusal
        points.append(Point(values, relevant, result.numbers, result.measures, *words))
    if len(errors) == len(points):
        raise errors[0]
    return points


def role_of(study: Study, setting: str) -> str:
    """Say whether a setting is a "choice", picks the "data", or only changes the "view"."""
    hints: Any = study.settings.model_fields[setting].json_schema_extra
    return str(hints["role"])


def usual_values(field: Mapping[str, Any]) -> list[Any]:
    """Values that cover a setting's range, from its JSON schema."""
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
