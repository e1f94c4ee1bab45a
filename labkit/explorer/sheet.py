"""A figure with its words and numbers. The screen and every export are made from one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from labkit.explorer.drawing.frames import Frame
from labkit.explorer.result import Attachment, Columns, Measure, Result
from labkit.explorer.study import Study

Drawing = Callable[[Axes], Frame]


@dataclass(frozen=True, eq=False, kw_only=True)
class Sheet:
    title: str
    summary: str  # a paragraph to a line
    origin: str
    data: str
    preview: str
    settings: dict[str, Any]  # those that had an effect
    rows: list[list[Drawing]]
    row_height: float  # inches
    numbers: dict[str, Any]
    measures: dict[str, Measure]
    tables: list[tuple[str, Columns]]  # the CSV
    overview: Columns  # the numbers in words, for a reader
    files: dict[str, Attachment] = field(default_factory=dict)
    swept: tuple[str, ...] = ()  # the settings that a sweep runs over
    paired: bool = False  # each two drawings in turn share their scales


def single(study: Study, settings: dict[str, Any], result: Result) -> Sheet:
    numbers, measures = result.numbers, result.measures
    facts = {"origin": result.origin, "data": result.data, **numbers}
    return Sheet(
        title=result.title,
        summary=result.summary,
        origin=result.origin,
        data=result.data,
        preview=result.preview,
        settings=settings,
        rows=[[partial(panel, result) for panel in row] for row in study.panels],
        row_height=2.3 if len(study.panels) > 1 else 3.3,
        numbers=numbers,
        measures=measures,
        tables=[
            ("summary", _listed(facts)),
            ("settings", _listed(settings)),
            *result.tables.items(),
        ],
        overview={
            "Measure": [measure.label for measure in measures.values()],
            "Value": [measure.text(numbers[name]) for name, measure in measures.items()],
        },
        files=result.files,
    )


def value_text(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value) or "(none)"


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value_text(value)}" for name, value in settings.items())


def _listed(values: Mapping[str, Any]) -> Columns:
    return {"name": list(values), "value": list(values.values())}
