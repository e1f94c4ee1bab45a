"""A pinned sheet and the present one as a single figure, with their differences in words."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from matplotlib.axes import Axes

from labkit.explorer.drawing.frames import Frame
from labkit.explorer.result import Columns, Measure
from labkit.explorer.sheets.sheet import Drawing, Sheet, value_text
from labkit.explorer.study import Study


def side_by_side(study: Study, pinned: Sheet, now: Sheet) -> Sheet:
    """A is the pinned one. A panel that needs the whole width has its partner below it."""
    rows = []
    for pinned_row, row in zip(pinned.rows, now.rows, strict=True):
        for first, second in zip(pinned_row, row, strict=True):
            both: list[Drawing] = [partial(_tagged, "A", first), partial(_tagged, "B", second)]
            rows += [both] if len(row) > 1 else [both[:1], both[1:]]
    names = dict.fromkeys([*pinned.settings, *now.settings])
    changes = [
        f"{study.title_of(name)} {value_text(pinned.settings[name])} → {value_text(value)}"
        for name, value in now.settings.items()
        if pinned.settings.get(name, value) != value
    ]
    if pinned.data != now.data and not changes:
        changes.append("other data")
    return replace(
        now,
        title=f"A (pinned) against B: {', '.join(changes) or 'the same settings'}",
        summary="\n".join(
            [
                _differences(pinned, now),
                f"A: {pinned.title}. {pinned.summary}",
                f"B: {now.title}. {now.summary}",
            ]
        ),
        origin=_both(pinned.origin, now.origin),
        data=_both(pinned.data, now.data),
        preview=_both(pinned.preview, now.preview),
        settings={name: _both(*(_setting(side, name) for side in (pinned, now))) for name in names},
        rows=rows,
        tables=_marked("pinned", pinned) + _marked("now", now),
        overview=_overview(pinned.overview, now.overview),
        paired=True,
    )


def _tagged(tag: str, drawing: Drawing, axes: Axes) -> Frame:
    frame = drawing(axes)
    return replace(frame, title=f"{tag}: {frame.title}")


def _setting(sheet: Sheet, name: str) -> str:
    return value_text(sheet.settings[name]) if name in sheet.settings else ""


def _both(first: str, second: str) -> str:
    if first == second:
        return first
    return " | ".join(f"{text} ({tag})" for tag, text in (("A", first), ("B", second)) if text)


def _differences(pinned: Sheet, now: Sheet) -> str:
    parts = []
    for name, measure in now.measures.items():
        before, after = pinned.numbers[name], now.numbers[name]
        if measure.text(before) != measure.text(after):
            gain = _gain(measure, before, after)
            parts.append(f"{measure.label}: {measure.text(before)} → {measure.text(after)}{gain}.")
    return " ".join(parts) or "The headline numbers are the same."


def _gain(measure: Measure, before: Any, after: Any) -> str:
    if measure.unit != "dB" or not math.isfinite(after - before):
        return ""
    return f" ({round(after, 1) - round(before, 1):+.1f} dB)".replace("-", "−")


def _marked(side: str, sheet: Sheet) -> list[tuple[str, Columns]]:
    return [
        (name, columns | {"side": [side] * len(next(iter(columns.values())))})
        for name, columns in sheet.tables
    ]


def _overview(pinned: Columns, now: Columns) -> Columns:
    merged = {}
    for name, column in now.items():
        if pinned.get(name, column) == column:
            merged[name] = column
        else:
            merged |= {f"{name}, A": pinned[name], f"{name}, B": column}
    return merged
