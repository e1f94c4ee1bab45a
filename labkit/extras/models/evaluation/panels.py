"""The panels of an evaluation's figure, for one export or for several side by side."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades, fitted, from_zero, number
from labkit.explorer.drawing.spots import Opening, Spots, note
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, ORANGE, PURPLE, RED
from labkit.explorer.drawing.text import shorten, width_of
from labkit.explorer.result import Result
from labkit.explorer.study import Panel
from labkit.extras.models.evaluation.block_check import block_name, is_embedding
from labkit.extras.models.evaluation.comparison import Difference
from labkit.extras.models.evaluation.display import rounded_table
from labkit.extras.models.evaluation.result import Evaluation, Suspect

_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, "#56B4E9", GREY)  # red is kept for suspects
_LISTED = 8  # suspects
_MOST_PAIRS = 6
_NUMBERED = 4  # the most rows of a panel that have room for their values
_PAIR_WIDTH, _NAME_WIDTH = 1.4, 1.3  # inches
_WIDE = 30  # the ratio of largest to least past which an axis is logarithmic
_OPEN = "open this suspect"
_Ring = tuple[int, float, Evaluation, list[Suspect]]  # its place and height, and what is there


@dataclass(frozen=True, eq=False, kw_only=True)
class Judged(Result):
    """What the panels draw."""

    shown: list[Evaluation]
    deciding: list[Difference]  # in the KL, or without a float model in the loss
    opening: Callable[[Evaluation, str], Opening]  # of one of an export's suspects


def panels_of(result: Judged) -> list[list[Panel]]:
    """Return the rows of panels that these exports have data for."""
    curves: list[list[Panel]] = [[drift]] if any(each.drift for each in result.shown) else []
    if len(result.shown) > 1:
        tables: list[Panel] = [cost] if result.shown[0].kl is None else [agreement, cost]
        return [[by_export, differences], *(curves or [[by_window]]), tables]
    listed: list[list[Panel]] = [[suspects]] if result.shown[0].suspects else []
    return [*curves, *listed, [by_window]]


def by_export(result: Judged, axes: Axes) -> Frame:
    """Draw each export's KL with its interval, or without a float model its perplexity."""
    shown, has_kl = result.shown, result.shown[0].kl is not None
    values = np.array([e.kl if has_kl else e.perplexity["quantized"] for e in shown], dtype=float)
    ends = [end for each in shown for end in each.kl_interval or ()]
    x = _scale("KL (nats/token)" if has_kl else "Perplexity", values, ends)
    x = replace(x, ticks=())  # the usual ones suit a panel's width
    for row, each in enumerate(shown):
        opening = Opening("evaluation", {"export": each.checkpoint, "suspect": ""})
        words = {"": each.checkpoint} | _readout(x.label, values[row], each.kl_interval)
        spots = Spots(words, lambda _, opening=opening: opening, "show this export")
        colour = RED if each.faulty else _COLOURS[row]
        _estimate(axes, x, row, values[row], each.kl_interval, colour, spots)
    _write_values(axes, x, values.tolist())
    title = "KL, with 95% intervals" if ends else "KL" if has_kl else "Perplexity"
    if any(each.faulty for each in shown):
        title += " (red: suspect)"
    return Frame(title, x, _rows(_names(shown)))


def differences(result: Judged, axes: Axes) -> Frame:
    """Draw the differences between exports. An interval that crosses zero decides nothing."""
    pairs, tags = _pairs(result), _tags(result.shown)
    ends = [end for each in pairs for end in each.interval or ()]
    is_kl = pairs[0].measure == "kl"
    limits = fitted([0, *(each.value for each in pairs), *ends], headroom=0.1, footroom=0.1)
    x = Scale(f"Difference in {'KL' if is_kl else 'log perplexity'} (nats/token)", limits)
    marks.rule(axes, 0, GREY, ":")
    for row, each in enumerate(pairs):
        words = {"": f"{each.second} less {each.first}"}
        words |= _readout("Difference", each.value, each.interval)
        colour = INK if each.told_apart else "white"
        _estimate(axes, x, row, each.value, each.interval, INK, Spots(words), mfc=colour)
    _write_values(axes, x, [each.value for each in pairs])
    count = len(result.deciding)
    subject = "Each pair" if len(pairs) == count else f"{len(pairs)} of {count} pairs"
    title = f"{subject} (hollow: not told apart)"
    return Frame(title, x, _rows([f"{tags[each.second]} − {tags[each.first]}" for each in pairs]))


def drift(result: Judged, axes: Axes) -> Frame:
    """Draw the error of the hidden state after each block, and ring the blocks with suspects."""
    errors = [100 * np.array([*each.drift.values()]) for each in result.shown]
    count, everything = max(map(len, errors)), np.concatenate(errors)
    y = _scale("Error (%)", everything)
    rings: list[_Ring] = []
    for at, (each, name) in enumerate(zip(result.shown, _names(result.shown), strict=True)):
        if not each.drift:
            continue
        heights = _within(errors[at], y)
        spots = Spots({"": each.checkpoint, "After": list(each.drift), "Error (%)": errors[at]})
        label = shorten(name, _NAME_WIDTH) if len(result.shown) > 1 else ""
        look: dict[str, Any] = {"marker": "o", "ms": 3, "clip_on": False, "label": label}
        marks.line(axes, np.arange(len(heights)), heights, _COLOURS[at], spots=spots, **look)
        for place, found in _by_block(each).items():
            rings.append((place, heights.take(place, mode="clip"), each, found))
    if rings:
        _ring_suspects(result, axes, rings)
    title = "Drift: the median token's error in the hidden state"
    if not np.isfinite(everything).all():
        title += " (inf at the top)"
    places = [0, count - 1, *(place for place, *_ in rings)]
    label = "After block" if count > 1 else "After all blocks, which run as one"
    return Frame(title, Scale(label, (min(places) - 0.5, max(places) + 0.5), whole=True), y)


def suspects(result: Judged, axes: Axes) -> Frame:
    """List the worst suspects, each with what is wrong."""
    export = result.shown[0]
    listed = export.suspects[:_LISTED]
    rows = [(_short(each.name), each.message.partition(". ")[0].rstrip(".")) for each in listed]
    marks.listing(axes, rows, (0, 0.3), [RED] * len(rows))
    tops = 1 - np.arange(len(rows)) / 9  # a listing has room for nine rows
    words = {"": [each.name for each in listed], "Fault": [each.message for each in listed]}
    spots = Spots(words, lambda at: result.opening(export, listed[at].name), _OPEN)
    note(axes, "boxes", (0 * tops, 0 * tops + 1), (tops - 1 / 9, tops), spots)
    if len(listed) < len(export.suspects):
        return Frame(f"The worst {len(listed)} of {len(export.suspects):,} suspects")
    return Frame("Suspects, worst first")


def by_window(result: Judged, axes: Axes) -> Frame:
    """Draw the KL of each window of the text, or without a float model its perplexity."""
    shown, has_kl = result.shown, result.shown[0].kl is not None
    with np.errstate(over="ignore"):
        values = np.array([e.windows.kl if has_kl else np.exp(e.windows.loss) for e in shown])
    y = _scale("KL (nats/token)" if has_kl else "Perplexity", values)
    windows = np.arange(values.shape[1]) + 1
    for at, (each, name) in enumerate(zip(shown, _names(shown), strict=True)):
        spots = Spots({"": each.checkpoint, "Window": windows, y.label: values[at]})
        label = shorten(name, _NAME_WIDTH) if len(shown) > 1 else ""
        look: dict[str, Any] = {"ms": 5, "clip_on": False, "label": label, "spots": spots}
        marks.dots(axes, windows, _within(values[at], y), _COLOURS[at], **look)
    if len(shown) == 1 and shown[0].kl is not None and math.isfinite(shown[0].kl):
        marks.level(axes, shown[0].kl, GREY, "the whole text")
    title = f"{'KL' if has_kl else 'Perplexity'} in each window of the text"
    if not np.isfinite(values).all():
        title += " (inf or NaN at the top)"
    return Frame(title, Scale("Window", (0, len(windows) + 1), whole=True), y)


def agreement(result: Judged, axes: Axes) -> Frame:
    """Write how near each export is to the float model."""
    _write_table(result, axes, ["KL", "95% interval", "Top-1"], (0, 0.28, 0.48, 0.9))
    return Frame("KL and top-1 agreement")


def cost(result: Judged, axes: Axes) -> Frame:
    """Write each export's perplexity, size and share of weight-only layers."""
    _write_table(result, axes, ["Perplexity", "Size", "Weight-only"], (0, 0.28, 0.54, 0.8))
    exact = result.shown[0].perplexity.get("float")
    return Frame(f"Perplexity ({exact:,.5g} in float) and cost" if exact else "Perplexity and cost")


def _write_table(result: Judged, axes: Axes, columns: list[str], starts: Sequence[float]) -> None:
    frame = rounded_table(result.shown).assign(Export=_names(result.shown))[["Export", *columns]]
    colours = [GREY, *(RED if each.faulty else INK for each in result.shown)]
    marks.listing(axes, [list(frame.columns), *frame.to_numpy().tolist()], starts, colours)


def _tags(shown: Sequence[Evaluation]) -> dict[str, str]:
    """Return what stands for each export in a pair: its label, or if any will not do, a number."""
    labels = [each.checkpoint for each in shown]
    widest = " − ".join(sorted(labels, key=width_of)[-2:])
    # A legend leaves out what starts with an underscore.
    is_plain = all(label[:1].isalnum() and label.isprintable() for label in labels)
    if is_plain and width_of(widest) <= _PAIR_WIDTH:
        return {label: label for label in labels}
    return {label: f"#{at}" for at, label in enumerate(labels, 1)}


def _names(shown: Sequence[Evaluation]) -> list[str]:
    """Return each export's label, after its number if pairs go by that."""
    tags = _tags(shown).items()
    return [label if tag == label else f"{tag} {shorten(label, 2.5)}" for label, tag in tags]


def _pairs(result: Judged) -> list[Difference]:
    """Return the pairs to draw. A suspect's gap would dwarf the rest, and many pairs do not fit."""
    sound = [each for each in result.shown if not each.faulty]
    kept = sound if len(sound) > 1 else result.shown
    labels = {each.checkpoint for each in kept}
    pairs = [each for each in result.deciding if {each.first, each.second} <= labels]
    if len(pairs) <= _MOST_PAIRS:
        return pairs
    leader = min(kept, key=lambda each: each.kl or each.perplexity["quantized"] or 0).checkpoint
    return [each for each in pairs if leader in (each.first, each.second)]


def _rows(names: Sequence[str]) -> Scale:
    """Return an axis of names, with room for a number above the first point."""
    return Scale(limits=(len(names) - 0.5, -0.9), names=tuple(names))


def _scale(label: str, values: np.ndarray, ends: Sequence[float] = ()) -> Scale:
    """Return an axis from zero, or a logarithmic one where a few values would flatten the rest."""
    positive = values[np.isfinite(values) & (values > 0)]
    if positive.size and positive.max() > _WIDE * positive.min():
        low, high = decades([*positive, *ends])
        # A low panel would get one tick alone.
        powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
        ticks = tuple(10.0**power for power in powers[:: 1 + len(powers) // 5])
        return Scale(label, (low, high), log=True, ticks=ticks)
    return Scale(label, from_zero([*positive, *np.maximum(ends, 0)], least=1e-9))


def _within(values: Any, scale: Scale) -> np.ndarray:
    """Put what is off the scale at its end. NaN counts as inf."""
    return np.clip(np.where(np.isnan(values), np.inf, values), *scale.limits)


def _readout(name: str, value: float, interval: tuple[float, float] | None) -> dict[str, str]:
    span = " to ".join(number(end, 3) for end in interval) if interval else "none"
    return {name: number(value, 4), "95% interval": span}


def _estimate(
    axes: Axes,
    x: Scale,
    row: int,
    value: float,
    interval: tuple[float, float] | None,
    colour: str,
    spots: Spots,
    **look: Any,
) -> None:
    """Draw a point, and a line through it for its interval."""
    if interval:
        marks.line(axes, _within(interval, x), [row, row], colour, marker="|", ms=6, spots=None)
    look |= {"ms": 6, "mew": 1.2, "clip_on": False}
    marks.dots(axes, _within(value, x), row, colour, spots=spots, **look)


def _write_values(axes: Axes, x: Scale, values: Sequence[float]) -> None:
    """Write each row's value above its point, if the rows are few."""
    if len(values) <= _NUMBERED:
        places = enumerate(zip(_within(values, x), values, strict=True))
        marks.point_values(axes, ((at, row, number(value, 3)) for row, (at, value) in places))


def _by_block(export: Evaluation) -> dict[int, list[Suspect]]:
    """Return the suspects at each place. Embeddings come before the blocks, and the head after."""
    places = {block: at for at, block in enumerate(export.drift)}
    found: dict[int, list[Suspect]] = {}
    for suspect in export.suspects:
        if block := block_name(suspect.name):
            place = places.get(block, 0)
        else:
            place = -1 if is_embedding(suspect.name) else len(places)
        found.setdefault(place, []).append(suspect)
    return found


def _ring_suspects(result: Judged, axes: Axes, rings: list[_Ring]) -> None:
    """Ring each place. A click opens the worst suspect there."""
    x, y, exports, found = zip(*rings, strict=True)
    words = {
        "": [each.checkpoint for each in exports],
        "Suspect": [each[0].name for each in found],
        "Fault": [each[0].message for each in found],
        "Suspects here": [len(each) for each in found],
    }
    spots = Spots(words, lambda at: result.opening(exports[at], found[at][0].name), _OPEN)
    is_lone = sum(map(len, found)) == 1
    label = f"suspect: {_short(found[0][0].name)}" if is_lone else "has a suspect"
    marks.ring(axes, x, y, shorten(label, 2.5), spots)


def _short(layer: str) -> str:
    """Return a layer's name from its block's number on."""
    return layer.removeprefix((block_name(layer) or "").rstrip("0123456789"))
