"""A figure with its words and numbers, of one result or of a pinned pair.

The screen and every export are made from a sheet.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes

from labkit.explorer.drawing.frames import Frame
from labkit.explorer.drawing.spots import Opening, notes_on
from labkit.explorer.result import Attachment, Columns, Listing, Measure, Result
from labkit.explorer.study import Study

Drawing = Callable[[Axes], Frame]
SCREEN_HEIGHT = 3.9  # inches, of the panels on a laptop's screen


@dataclass(frozen=True)
class NamedDrawing:
    """A drawing with the name by which a user asks for its panel."""

    name: str
    drawing: Drawing

    def __call__(self, axes: Axes) -> Frame:
        return self.drawing(axes)


def name_of(drawing: Drawing) -> str:
    """Return the name of a drawing's panel."""
    return drawing.name if isinstance(drawing, NamedDrawing) else "figure"


@dataclass(frozen=True, eq=False, kw_only=True)
class Sheet:
    """All that one figure shows, with the tables and files that its exports hold."""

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
    listings: tuple[Listing, ...] = ()
    openings: Mapping[str, Opening] = field(default_factory=dict)  # by setting
    swept: tuple[str, ...] = ()  # the settings that a sweep runs over
    cases: dict[str, dict[str, Any]] = field(default_factory=dict)  # a sweep's, with settings
    paired: bool = False  # each two drawings in turn share their scales

    @property
    def panels(self) -> list[str]:
        return list(dict.fromkeys(name_of(drawing) for row in self.rows for drawing in row))


def single(study: Study, settings: dict[str, Any], result: Result) -> Sheet:
    """Make the sheet of one result, from the settings that had an effect on it."""
    numbers, measures = result.numbers, result.measures
    panels = [*study.panels, *study.more_panels(result)]
    usual_height = 2.3 if len(panels) > 1 else 3.3
    facts = {"origin": result.origin, "data": result.data, **numbers}
    return Sheet(
        title=result.title,
        summary=result.summary,
        origin=result.origin,
        data=result.data,
        preview=result.preview,
        settings=settings,
        rows=[
            [NamedDrawing(panel.__name__, partial(panel, result)) for panel in row]
            for row in panels
        ],
        row_height=SCREEN_HEIGHT if study.tall else usual_height,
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
        listings=result.listings,
        openings=result.openings,
    )


def value_text(value: Any) -> str:
    """Write a setting's value as it would be typed."""
    return f"{value:.12g}" if isinstance(value, float) else str(value) or "(none)"


def settings_text(settings: Mapping[str, Any]) -> str:
    """Write settings as "name=value, name=value", and a quantizer as "name(part=value, ...)"."""
    found = []
    for whole, names in groupby(settings, key=lambda name: name.partition(".")[0]):
        pairs = [f"{name}={value_text(settings[name])}" for name in names]
        parts = ", ".join(pair.removeprefix(f"{whole}.") for pair in pairs)
        found.append(f"{whole}({parts})" if len(pairs) > 1 else pairs[0])
    return ", ".join(found)


def _listed(values: Mapping[str, Any]) -> Columns:
    return {"name": list(values), "value": list(values.values())}


def side_by_side(study: Study, pinned: Sheet, now: Sheet, *, inputs_agree: bool) -> Sheet:
    """Join the pinned sheet, A, with the present one, B. Either may be a sweep."""
    same_rows = list(map(len, pinned.rows)) == list(map(len, now.rows))
    alike = pinned.swept == now.swept and same_rows
    changes = {
        name: f"{study.title_of(name)} {value_text(pinned.settings[name])} → {value_text(value)}"
        for name, value in now.settings.items()
        if pinned.settings.get(name, value) != value
    }
    of_data = [text for name, text in changes.items() if study.role_of(name) == "data"]
    chosen = [text for text in changes.values() if text not in of_data]
    if not chosen and pinned.cases and now.cases and pinned.cases != now.cases:
        chosen.append("the cases differ")
    headline, lead = ", ".join([*_sweep_notes(pinned, now), *chosen]) or "the same settings", []
    if of_data or not inputs_agree:
        headline = f"the data differ ({', '.join(of_data)})" if of_data else "the data differ"
        if chosen:
            lead.append(f"With other data, the change cannot be credited to {', '.join(chosen)}.")
    names = dict.fromkeys([*pinned.settings, *now.settings])
    return replace(
        now,
        title=f"A (pinned) against B: {headline}",
        summary="\n".join(
            [
                " ".join([*lead, _differences(pinned, now)]),
                f"A: {pinned.title}. {pinned.summary}",
                f"B: {now.title}. {now.summary}",
            ]
        ).strip(),
        origin=_both(pinned.origin, now.origin),
        data=_both(pinned.data, now.data),
        preview=_both(pinned.preview, now.preview),
        settings={name: _both(*(_setting(side, name) for side in (pinned, now))) for name in names},
        rows=_interleaved(pinned, now) if alike else _lettered("A", pinned) + _lettered("B", now),
        row_height=min(pinned.row_height, now.row_height),
        tables=_marked("pinned", pinned) + _marked("now", now),
        overview=_overview(pinned, now),
        listings=tuple(
            replace(listing, title=f"{tag}: {listing.title}")
            for tag, side in (("A", pinned), ("B", now))
            for listing in side.listings
        ),
        paired=alike,
    )


def _sweep_notes(pinned: Sheet, now: Sheet) -> list[str]:
    if pinned.swept == now.swept:
        return []
    sides = (("A", pinned.swept), ("B", now.swept))
    return [f"{tag} is swept over {' and '.join(names)}" for tag, names in sides if names]


def _interleaved(pinned: Sheet, now: Sheet) -> list[list[Drawing]]:
    """Put each panel beside its partner, or above it if it needs the whole width."""
    rows = []
    for pinned_row, row in zip(_lettered("A", pinned), _lettered("B", now), strict=True):
        for first, second in zip(pinned_row, row, strict=True):
            rows += [[first, second]] if len(row) > 1 else [[first], [second]]
    return rows


def _lettered(tag: str, sheet: Sheet) -> list[list[Drawing]]:
    return [
        [NamedDrawing(name_of(drawing), partial(_tagged, tag, drawing)) for drawing in row]
        for row in sheet.rows
    ]


def _tagged(tag: str, drawing: Drawing, axes: Axes) -> Frame:
    frame = drawing(axes)
    for note in notes_on(axes):
        note.of_pinned = tag == "A"
    return replace(frame, title=f"{tag}: {frame.title}")


def _setting(sheet: Sheet, name: str) -> str:
    return value_text(sheet.settings[name]) if name in sheet.settings else ""


def _both(first: str, second: str) -> str:
    if first == second:
        return first
    return " | ".join(f"{text} ({tag})" for tag, text in (("A", first), ("B", second)) if text)


def _differences(pinned: Sheet, now: Sheet) -> str:
    """Compare the headline numbers. A sweep has those of its best point, if it has one."""
    shared = [name for name in now.measures if name in pinned.numbers and name in now.numbers]
    if not shared:
        return ""
    parts = []
    for name in shared:
        measure, before, after = now.measures[name], pinned.numbers[name], now.numbers[name]
        if measure.text(before) != measure.text(after):
            gain = _gain(measure, before, after)
            parts.append(f"{measure.label}: {measure.text(before)} → {measure.text(after)}{gain}.")
    text = " ".join(parts) or "The headline numbers are the same."
    return f"A sweep counts as its best point. {text}" if pinned.swept or now.swept else text


def _gain(measure: Measure, before: Any, after: Any) -> str:
    if measure.unit != "dB" or not math.isfinite(after - before):
        return ""
    return f" ({round(after, 1) - round(before, 1):+.1f} dB)".replace("-", "−")


def _marked(side: str, sheet: Sheet) -> list[tuple[str, Columns]]:
    return [
        (name, columns | {"side": [side] * len(next(iter(columns.values())))})
        for name, columns in sheet.tables
    ]


def _overview(pinned: Sheet, now: Sheet) -> Columns:
    """Give both sides a column, if their rows match. Otherwise give the table of the sweep."""
    lengths = {len(column) for side in (pinned, now) for column in side.overview.values()}
    if pinned.swept != now.swept or len(lengths) > 1:
        return (now if now.swept else pinned).overview
    merged = {}
    for name, column in now.overview.items():
        if pinned.overview.get(name, column) == column:
            merged[name] = column
        else:
            merged |= {f"{name}, A": pinned.overview[name], f"{name}, B": column}
    return merged
