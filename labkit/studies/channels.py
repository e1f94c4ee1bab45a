"""Which input channels and tokens are the outliers, and what do smoothing and rotation do?"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades, from_zero, number
from labkit.explorer.drawing.spots import Spots
from labkit.explorer.drawing.style import BLUE, GREY, ORANGE, PALE, RED
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Preset, Study, control
from labkit.quant.transforms import (
    TRANSFORMS,
    Transforms,
    fit_transforms,
    transform_words,
    transforms_from,
)
from labkit.quant.transforms.base import FittedTransform
from labkit.quant.weights import in_pieces, map_pieces
from labkit.studies.core.data import TENSORS, Matrix, layer_tensors, matrix, size_control
from labkit.studies.core.layer import operands, transform_settings
from labkit.studies.core.outliers import (
    OUTLIER_RATIO,
    median_peak,
    outliers,
    peak_ratio,
    times_text,
)
from labkit.studies.core.tokens import MAX_INDEX, UNCHOSEN, checked_index, index_menu, index_scale

_NAMED = 5  # outliers named in words and on the figure; the CSV marks them all
_FITTED_TO = ("calibration", "weight_peak", "x_peak")  # inputs that decide smoothing, as in matmul
_WITH_WEIGHT = [0, 2, 3, 4, 5]  # numbers of inputs


class Settings(transform_settings(fitted_with_inputs=_WITH_WEIGHT)):  # type: ignore[misc]
    """The data, a control for each transform, and the channel to single out."""

    m: int = size_control("m", "tokens", 2**14)
    k: int = size_control("k", "input channels", 2**16)
    n: int = size_control("n", "output channels", 2**15, with_inputs=_WITH_WEIGHT)
    channel: int = control(
        UNCHOSEN, "Channel", "The input channel to single out, from 0; −1 is none",
        between=(UNCHOSEN, MAX_INDEX), role="view", axis="Input channel (number)",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Peaks(Table):
    index: np.ndarray
    peak: np.ndarray  # the largest magnitude, as given
    peak_after: np.ndarray  # after the chosen transforms
    outlier: np.ndarray  # as given


@dataclass(frozen=True, eq=False)
class Remedies(Table):
    transform: list[str]
    chosen: list[bool]
    channel_ratio: list[float]
    token_ratio: list[float]
    weight_ratio: list[float]


@dataclass(frozen=True, eq=False)
class Chosen(Table):
    """The channel that is singled out, in each token, after the chosen transforms."""

    channel: np.ndarray
    token: np.ndarray
    magnitude: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Channels(Result):
    # None has a best value: what x loses in range, the weight gains. `matmul` judges the output.
    channel_ratio: float = measure("x's largest channel over its median")
    weight_ratio: float = measure("The weight's largest channel over its median")
    token_ratio: float = measure("x's largest token over its median")
    outlier_channels: str  # their numbers, largest first
    outlier_tokens: str
    transformed: bool
    channels: Peaks
    tokens: Peaks
    weight: Peaks | None
    remedies: Remedies
    chosen: Chosen | None


@dataclass(frozen=True, eq=False)
class _Profile:
    """The largest magnitude in each line."""

    channels: np.ndarray
    tokens: np.ndarray
    weight: np.ndarray | None  # by input channel
    transform: FittedTransform


def run(context: Context, settings: Settings) -> Channels:
    """Find each channel's and token's peak, as given and under each transform."""
    x, weight, label = _tensors(context, settings)

    def profile(transforms: Transforms) -> _Profile:
        def make() -> _Profile:
            x_peak = weight_peak = None
            if transforms and context.inputs.keys() & set(_FITTED_TO):
                x_peak, weight_peak = operands(context, settings).peaks
            elif transforms and weight is not None:
                given = profile(())
                x_peak, weight_peak = torch.tensor(given.channels), torch.tensor(given.weight)
            return _profile(x, weight, fit_transforms(transforms, x_peak, weight_peak))

        key = x.key, weight and weight.key, transforms
        return context.cached(("profile", *map(type, transforms)), key, make)

    kinds = [kind for kind in TRANSFORMS if weight is not None or not kind.needs_peaks]
    chosen = tuple(each for each in transforms_from(dict(settings)) if type(each) in kinds)
    profiles: dict[Transforms, _Profile] = {(): profile(())}
    for kind in kinds:
        alone = (kind(getattr(settings, kind.keyword) or kind.usual),)
        with suppress(LabError):  # it cannot take this K, which matters only if it is chosen
            profiles[alone] = profile(alone)
    profiles[chosen] = profile(chosen)
    before, after, words = profiles[()], profiles[chosen], transform_words(chosen)
    summary = f"{_named('channel', after.channels)} {_named('token', after.tokens)}"
    if words:
        summary = (
            f"Once {' and '.join(words)}: {summary} As given, the largest channel was "
            f"{times_text(peak_ratio(before.channels))} the median, and the largest token "
            f"{times_text(peak_ratio(before.tokens))}."
        )
    singled_out = None
    if settings.channel != UNCHOSEN:
        channel = checked_index("channel", settings.channel, len(after.channels))
        singled_out = _single_out(x, after, channel)
        once = " after the transforms" if words else ""
        summary = f"{_chosen_words(singled_out, after, once)} {summary}"
    for kind in TRANSFORMS:
        if kind not in kinds:
            summary += f" {kind.noun.capitalize()} is left out, since it needs the weight too."

    def tensors() -> dict[str, Tensor]:
        peaks = {"channel_peak": after.channels, "token_peak": after.tokens}
        if after.weight is not None:
            peaks["weight_peak"] = after.weight
        return {name: torch.from_numpy(values) for name, values in peaks.items()}

    return Channels(
        make_tensors=tensors,
        title="Magnitudes by input channel and by token",
        summary=summary,
        origin="modelled in plain arithmetic, on no chip: nothing is quantized here",
        data=label,
        channel_ratio=peak_ratio(after.channels),
        token_ratio=peak_ratio(after.tokens),
        weight_ratio=_weight_ratio(after),
        outlier_channels=" ".join(map(str, outliers(before.channels))),
        outlier_tokens=" ".join(map(str, outliers(before.tokens))),
        transformed=bool(words),
        channels=_peaks(before.channels, after.channels),
        tokens=_peaks(before.tokens, after.tokens),
        weight=None
        if before.weight is None or after.weight is None
        else _peaks(before.weight, after.weight),
        remedies=Remedies(
            transform=[_remedy_name(choice) for choice in profiles],
            chosen=[choice == chosen for choice in profiles],
            channel_ratio=[peak_ratio(found.channels) for found in profiles.values()],
            token_ratio=[peak_ratio(found.tokens) for found in profiles.values()],
            weight_ratio=[_weight_ratio(found) for found in profiles.values()],
        ),
        chosen=singled_out,
    )


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    return {"channel": index_menu(_tensors(context, settings)[0].values.shape[1])}


def _tensors(context: Context, settings: Settings) -> tuple[Matrix, Matrix | None, str]:
    """Return x, the weight if there is one, and their label. Only x can be studied alone."""
    if set(context.inputs) == {"x"}:
        x = matrix(context, settings, "x")
        return x, None, x.label
    if context.inputs.keys() >= set(TENSORS) or not context.inputs:
        return layer_tensors(context, settings)
    data = operands(context, settings)  # which has a stand-in for the other
    return data.whole_x, data.whole_weight, data.label


def _single_out(x: Matrix, profile: _Profile, channel: int) -> Chosen:
    change = profile.transform.activations
    sizes = map_pieces(lambda piece: change(piece.float())[:, channel].abs(), x.values).numpy()
    return Chosen(np.full(len(sizes), channel), np.arange(len(sizes)), sizes)


def _chosen_words(chosen: Chosen, profile: _Profile, once: str) -> str:
    channel, sizes = chosen.channel[0], chosen.magnitude
    ratio = times_text(float(sizes.max() / median_peak(profile.channels)))
    loudest = int(((sizes == profile.tokens) & (sizes > 0)).sum())
    return (
        f"Channel {channel} peaks at {number(float(sizes.max()), 4)} in token {sizes.argmax()}"
        f"{once}, which is {ratio} the median channel's peak. It holds the largest value "
        f"of {loudest:,} of the {len(sizes):,} tokens."
    )


def _profile(x: Matrix, weight: Matrix | None, transform: FittedTransform) -> _Profile:
    by_channel, by_token = _line_peaks(x.values, transform.activations)
    of_weight = None if weight is None else _line_peaks(weight.values, transform.weight)[0]
    return _Profile(by_channel, by_token, of_weight, transform)


def _line_peaks(
    values: Tensor, change: Callable[[Tensor], Tensor]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the peak of each column and of each row of the changed values, in float32."""
    by_column, by_row = torch.zeros(values.shape[1]), torch.empty(len(values))
    done = 0
    for piece in in_pieces(values):
        sizes = change(piece.float()).abs()
        torch.maximum(by_column, sizes.amax(0), out=by_column)
        by_row[done : done + len(piece)] = sizes.amax(1)
        done += len(piece)
    return by_column.numpy(), by_row.numpy()


def _peaks(before: np.ndarray, after: np.ndarray) -> Peaks:
    index = np.arange(len(before))
    return Peaks(index, before, after, np.isin(index, outliers(before)))


def _weight_ratio(profile: _Profile) -> float:
    return math.nan if profile.weight is None else peak_ratio(profile.weight)


def _remedy_name(transforms: Transforms) -> str:
    match transforms:
        case ():
            return "as given"
        case (only,):
            return f"{only.keyword} {only.value:.2f}" if only.between else only.participle
    return "both" if len(TRANSFORMS) == 2 else "together"


def _named(noun: str, peaks: np.ndarray) -> str:
    found, ratio = outliers(peaks), times_text(peak_ratio(peaks))
    if not len(found):
        return f"No {noun} is over {OUTLIER_RATIO}× the median; the largest is {ratio}."
    if len(found) == 1:
        return f"{noun.capitalize()} {found[0]} is an outlier, at {ratio} the median."
    listed = ", ".join(map(str, found[:_NAMED]))
    more = f" and {len(found) - _NAMED:,} more" if len(found) > _NAMED else ""
    return f"{noun.capitalize()}s {listed}{more} are outliers, at up to {ratio} the median."


def _draw_peaks(axes: Axes, result: Channels, peaks: Peaks, title: str, noun: str) -> Frame:
    transformed, chosen = result.transformed, result.chosen
    own = chosen.magnitude if chosen and noun == "token" else np.empty(0)
    limits = decades(np.concatenate([peaks.peak, peaks.peak_after, own]))
    values = {noun.capitalize(): peaks.index, "Largest magnitude": peaks.peak_after}
    spots = Spots(values | ({"As given": peaks.peak} if transformed else {}))
    before, after = peaks.peak.clip(*limits), peaks.peak_after.clip(*limits)
    if transformed:
        marks.dots(axes, peaks.index, before, PALE, label="as given", spots=None)
    marks.dots(
        axes, peaks.index, after, BLUE, label="after" if transformed else "as given", spots=spots
    )
    if chosen:
        channel = int(chosen.channel[0])
        label = f"channel {channel}"
        if noun == "token":
            spots = Spots({"Token": chosen.token, f"Magnitude in {label}": own})
            marks.dots(
                axes, chosen.token, np.clip(own, *limits), ORANGE, ms=1.8, label=label, spots=spots
            )
        else:
            marks.rule(axes, channel, ORANGE, ":", label)
    largest = outliers(peaks.peak_after)[:_NAMED]
    if len(largest):
        marks.ring(axes, largest, after[largest], "largest outliers")
        marks.point_values(axes, [(at, after[at], str(at)) for at in largest])
    return Frame(
        title, index_scale(noun, len(before)), Scale("Largest magnitude", limits, log=True)
    )


def by_channel(result: Channels, axes: Axes) -> Frame:
    title = "x by input channel"
    return _draw_peaks(axes, result, result.channels, title, "input channel")


def by_token(result: Channels, axes: Axes) -> Frame:
    return _draw_peaks(axes, result, result.tokens, "x by token", "token")


def weight_by_channel(result: Channels, axes: Axes) -> Frame:
    title = "The weight by input channel"
    if result.weight is None:
        marks.listing(axes, [("No weight was given.",)], (0,), [GREY])
        return Frame(title)
    return _draw_peaks(axes, result, result.weight, title, "input channel")


def remedy_bars(result: Channels, axes: Axes) -> Frame:
    table = result.remedies
    notes = [
        times_text(ratio) + ("" if math.isnan(weight) else f" (weight {times_text(weight)})")
        for ratio, weight in zip(table.channel_ratio, table.weight_ratio, strict=True)
    ]
    colours = [RED if chosen else BLUE for chosen in table.chosen]
    y = marks.bars(axes, table.transform, table.channel_ratio, notes, colours)
    x = Scale("x's largest channel over its median", from_zero(table.channel_ratio))
    return Frame("What each transform leaves (red: chosen)", x, y)


PRESETS = [
    Preset(
        "Smooth",
        "Smoothing shrinks x's outlier channels, and the same channels grow in the weight.",
        {"smooth": 0.5},
    ),
    Preset(
        "Rotate",
        "Rotation spreads each outlier over many channels, until none stands out.",
        {"rotate": True},
    ),
    Preset(
        "An outlier token",
        "Token 0 is over 1,000 times the median. Rotation mixes channels, never tokens, so it "
        "stays an outlier.",
        {"data": "outlier-tokens", "rotate": True},
    ),
]
PANELS = [[by_channel, by_token], [weight_by_channel, remedy_bars]]
STUDY = Study(
    "channels", Settings, run, PANELS, (*TENSORS, *_FITTED_TO), presets=PRESETS, choices=choices
)
