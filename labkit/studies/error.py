"""Where does one tensor's quantization error come from, and how much should be clipped?"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import Format, RoundingRule
from labkit.ascend.formats.rounding import grid
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, next_round_number
from labkit.explorer.drawing.spots import Spots, X, Y
from labkit.explorer.drawing.style import BLUE, GREEN, INK, ORANGE, RED
from labkit.explorer.result import Table, db_text, measure, percent_text
from labkit.explorer.study import Preset, Study, control
from labkit.metrics import decibels
from labkit.quant.distribution import (
    Distribution,
    distribution,
    flushed_share,
    levels,
    predicted_noise,
    rounding_noise,
)
from labkit.quant.quantizer import Quantizer, Scaling
from labkit.quant.scales import row_peaks
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control, one_tensor
from labkit.studies.core.maps import PeakMap, blank_map, cell_shape
from labkit.studies.core.outliers import OUTLIER_RATIO
from labkit.studies.core.routes import (
    FormatSettings,
    backend_for,
    origin,
    refusal,
    whole_tensors,
    with_scales,
)
from labkit.studies.core.sampling import Sample, matrix_pieces, rows_within, sample_rows
from labkit.studies.core.tokens import Accuracy, health_sentence, token_health

_CLIPS = torch.arange(1, 101, dtype=torch.float64, device="cpu") / 100
_STEP_BINS, _STEP_RANGE = 48, 1.5
_STEP_WIDTH = 2 * _STEP_RANGE / _STEP_BINS
_MOST_TICKS = 256  # levels drawn; more would only darken the line
_INT4_WORD = 8  # codes in an int32. Pieces keep to it, so that the operator takes all or none.
_RULES = {
    "even": "ties to even",
    "away": "ties away",
    "up": "ties up",
    "zero": "truncated",
    "floor": "rounded down",
    "stochastic": "stochastic",
}


class Settings(FormatSettings):
    clip: float = control(
        1.0, "Clip", "The share of the range that the grid covers",
        between=(0.01, 1), step=0.01, axis="Clip (share of the range kept)",
    )  # fmt: skip
    symmetric: bool = control(True, "Symmetric", "Off adds a zero point", when={"format": ["int"]})
    chip: ChipChoice = chip_control()


@dataclass(frozen=True, eq=False)
class Values(Table):
    from_value: np.ndarray
    count: np.ndarray


@dataclass(frozen=True, eq=False)
class Grid(Table):
    level: np.ndarray


@dataclass(frozen=True, eq=False)
class Errors(Table):
    from_steps: np.ndarray
    percent: np.ndarray


@dataclass(frozen=True, eq=False)
class Clips(Table):
    clip: np.ndarray
    sqnr_db: np.ndarray
    theory_db: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Error(Accuracy):
    clipped_share: float = measure("Clipped", "%")
    flushed_share: float = measure("Flushed to zero", "%")
    theory_db: float
    clip: float
    best_clip: float
    best_sqnr_db: float
    scale: float
    zero_point: float
    peak: float
    rows: int
    columns: int
    values: Values
    grid: Grid
    errors: Errors
    map: PeakMap
    sweep: Clips


@dataclass(frozen=True, eq=False)
class Tally:
    """What a round trip did to some rows."""

    noise: Tensor  # the energy of each row's error
    flushed: int  # values that became zero
    errors: Errors
    map: PeakMap
    operator: str | None


def run(context: Context, settings: Settings) -> Error:
    data, quantizer = one_tensor(context, settings), _quantizer(settings)
    fmt, rounding = quantizer.number_format, _rule(quantizer)
    backend = backend_for(context, quantizer, settings.chip)
    values = context.cached("sorted", data.key, lambda: distribution(data.values))
    unclipped = quantizer.changed(clip=1, seed=0)  # a stochastic curve is the mean over all seeds
    sweep = context.cached("sweep", (data.key, unclipped), lambda: _sweep(values, unclipped))
    context.progress_of_whole(0.4)
    count = rows_within(data.budget(context), data.values.shape[1])
    key = data.key, count
    sample = context.cached("sample", key, lambda: sample_rows(row_peaks(data.values), count))
    x = context.cached("rows", key, lambda: sample.take(data.values))

    scale, zero_point = quantizer.clipped(
        values, torch.tensor([settings.clip], dtype=torch.float64)
    )
    scaling = quantizer.stored(scale, zero_point if zero_point else None)
    tally = _tally(backend, quantizer, scaling, x, sample, data.name)
    noise, real = tally.noise, levels(fmt, scale, zero_point)[0]
    signal = context.cached("signal", key, lambda: _signal(x))
    health = token_health(signal, noise, sample.weight)
    context.progress_of_whole(0.8)
    # The margin keeps a peak that the scale's rounding puts just outside the grid from counting.
    margin = real.abs().max() * real.new_tensor([-1e-6, 1e-6])
    inside = int(values.below(real[[0, -1]] + margin).diff())
    if sample.is_whole:
        all_noise, flushed = sample.sum(noise), tally.flushed / x.numel()
    else:  # the sorted values answer for the whole tensor
        all_noise = float(rounding_noise(values, fmt, real[None], rounding))
        flushed = flushed_share(values, fmt, real, rounding)
    best = np.flatnonzero(sweep.sqnr_db == sweep.sqnr_db.max())[-1]  # of equals, the least clipping
    sqnr_db, clipped = decibels(values.energy, all_noise), 1 - inside / data.values.numel()
    kind = fmt.name if quantizer.symmetric else f"asymmetric {fmt.name}"
    return Error(
        title=f"Quantization error of {data.name} as {kind}, one scale, {_RULES[rounding]}",
        summary=f"SQNR {db_text(sqnr_db)}. {health_sentence(sample, signal, noise, data.line)} "
        f"Of the values, {percent_text(clipped)} are clipped and {percent_text(flushed)} flushed "
        f"to zero. SQNR is highest at clip {sweep.clip[best]:.2f} "
        f"({db_text(sweep.sqnr_db[best])}).",
        origin=origin(backend, tally.operator, "the curves are modelled"),
        data=data.label,
        preview="" if sample.is_whole else f"{len(x):,} of {sample.total:,} rows",
        refusal=refusal(settings.chip, backend, tally.operator),
        sqnr_db=sqnr_db,
        median_token_sqnr_db=health.median_db,
        ruined_share=health.ruined_share,
        line=data.line,
        clipped_share=clipped,
        flushed_share=flushed,
        theory_db=decibels(values.energy, float(predicted_noise(values, real[None], rounding))),
        clip=settings.clip,
        best_clip=float(sweep.clip[best]),
        best_sqnr_db=float(sweep.sqnr_db[best]),
        scale=float(scale),
        zero_point=float(zero_point),
        peak=values.peak,
        rows=len(x),
        columns=x.shape[1],
        values=context.cached("histogram", data.key, lambda: _histogram(values)),
        grid=Grid(real.numpy()),
        errors=tally.errors,
        map=tally.map if sample.is_whole else replace(tally.map, sampled=sample.index.numpy()),
        sweep=sweep,
        make_tensors=lambda: whole_tensors(backend, quantizer, data),
    )


def _quantizer(settings: Settings) -> Quantizer:
    symmetric = settings.symmetric or settings.format != "int"
    return Quantizer(
        granularity="tensor", clip=settings.clip, symmetric=symmetric, **settings.code_settings()
    )


def _rule(quantizer: Quantizer) -> RoundingRule:
    return "stochastic" if quantizer.is_stochastic else quantizer.rounding_rule


def _tally(
    backend: Backend, quantizer: Quantizer, scaling: Scaling, x: Tensor, sample: Sample, name: str
) -> Tally:
    """Quantize x [M, K] a piece at a time. It holds the sampled rows of the tensor `name`."""
    weights, width, draws = sample.weight, x.shape[1], None
    noise, counts = torch.zeros_like(weights), torch.zeros(_STEP_BINS, dtype=torch.float64)
    flushed, operators, error_map = 0, set(), blank_map(x.shape, "largest_error")
    tall, wide = cell_shape(x.shape)
    for rows, columns in matrix_pieces(x.shape, (tall, math.lcm(wide, _INT4_WORD))):
        piece = x[rows, columns].float().contiguous()
        if quantizer.is_stochastic:
            positions = sample.index[rows, None] * width + torch.arange(width)[columns]
            draws = quantizer.draws(positions, name)
        copy = with_scales(backend, quantizer, piece, scaling, draws)
        error = copy.values - piece
        noise[rows] += _row_energies(error)
        flushed += int(((copy.values == 0) & (piece != 0)).sum())
        bins = _step_bins(error, piece, scaling.scale, quantizer.number_format)
        for weight in weights[rows].unique():
            counts += weight * bins[weights[rows] == weight].view(-1).bincount(minlength=_STEP_BINS)
        error_map.fill(error.abs_(), rows.start, columns.start)
        operators.add(copy.operator)
    starts = np.arange(_STEP_BINS) * _STEP_WIDTH - _STEP_RANGE
    errors = Errors(starts, 100 * counts.numpy() / float(weights.sum() * x.shape[1]))
    return Tally(noise, flushed, errors, error_map, None if None in operators else copy.operator)


def _signal(x: Tensor) -> Tensor:
    signal = torch.zeros(len(x), dtype=torch.float64)
    for rows, columns in matrix_pieces(x.shape, (1, 1)):
        signal[rows] += _row_energies(x[rows, columns])
    return signal


def _row_energies(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64).square()


def _sweep(values: Distribution, quantizer: Quantizer) -> Clips:
    def in_db(noises: Tensor) -> np.ndarray:
        return np.array([decibels(values.energy, noise) for noise in noises.tolist()])

    fmt, rounding = quantizer.number_format, _rule(quantizer)
    real = levels(fmt, *quantizer.clipped(values, _CLIPS))
    return Clips(
        clip=_CLIPS.numpy(),
        sqnr_db=in_db(rounding_noise(values, fmt, real, rounding)),
        theory_db=in_db(predicted_noise(values, real, rounding)),
    )


def _histogram(values: Distribution) -> Values:
    edges = torch.linspace(-1.1, 1.1, 121, dtype=torch.float64) * (values.peak or 1.0)
    return Values(edges[:-1].numpy(), values.below(edges).diff().numpy())


def _step_bins(error: Tensor, x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """Return each error's bin, measuring it in the grid's step where its value lies."""
    in_steps = error / scale
    if not fmt.is_integer:
        steps = grid(fmt).float()
        in_steps /= steps.diff()[torch.bucketize(x / scale, steps[1:-1])]
    return (in_steps / _STEP_WIDTH + _STEP_BINS / 2).clamp_(0, _STEP_BINS - 1).byte()


def values_and_grid(result: Error, axes: Axes) -> Frame:
    values, level = result.values, result.grid.level
    top, reach = 3.0 * max(values.count.max(), 10), -float(values.from_value[0])
    marks.histogram(axes, values.from_value, values.count, 0.2, label="values")
    every = math.ceil(len(level) / _MOST_TICKS)
    ticks, label = level[::every], "grid" if every == 1 else f"grid (1 level in {every})"
    heights, spots = np.full_like(ticks, 0.33), Spots({X: ticks})
    marks.dots(axes, ticks, heights, INK, marker="|", mew=0.7, ms=8, label=label, spots=spots)
    marks.rule(axes, level[[0, -1]], RED, label="clip")
    x, y = Scale("Value", (-reach, reach)), Scale("Values in bin", (0.2, top), log=True)
    return Frame("The values against the grid", x, y)


def error_distribution(result: Error, axes: Axes) -> Frame:
    errors, floor, even = result.errors, 1e-4, 100 * _STEP_WIDTH
    marks.histogram(axes, errors.from_steps, errors.percent, floor, label="errors (ends: beyond)")
    box = [-0.5, -0.5, 0.5, 0.5], [floor, even, even, floor]
    marks.line(axes, *box, ORANGE, ls="--", label="even spread", spots=None)
    x = Scale("Error (grid steps)", (-_STEP_RANGE, _STEP_RANGE))
    return Frame("The error's distribution", x, Scale("Values in bin (%)", (floor, 100), log=True))


def error_map(result: Error, axes: Axes) -> Frame:
    x, y = result.map.draw(axes, result.map.peaks, "Sampled row" if result.preview else "Row")
    title, peaks = "Where the error sits", result.map.peaks
    if peaks.max() > OUTLIER_RATIO * np.median(peaks):
        marks.ring(axes, *result.map.where(peaks.argmax()))
        title += " (circle: the largest)"
    top = next_round_number(result.peak)
    depth = 1e4 if len(result.grid.level) <= 2**8 else 1e6  # wide codes have smaller errors
    colour = Scale("Largest |error|", (top / depth, top), log=True)
    return Frame(title, x, y, colour)


def clipping_curve(result: Error, axes: Axes) -> Frame:
    sweep = result.sweep
    limits = fitted([sweep.sqnr_db, sweep.theory_db], span=2, headroom=0.25)
    best, now = np.clip([result.best_sqnr_db, result.sqnr_db], *limits)
    marks.line(axes, sweep.clip, sweep.sqnr_db, BLUE, label="actual")
    marks.line(axes, sweep.clip, sweep.theory_db, ORANGE, ls="--", label="noise theory")
    marks.star(axes, result.best_clip, best, GREEN, "best")
    spots = Spots({X: result.clip, Y: result.sqnr_db})
    marks.dots(axes, result.clip, now, RED, ms=6, label="now", clip_on=False, spots=spots)
    points = [(result.clip, now, db_text(result.sqnr_db))]
    if result.clip != result.best_clip:
        points.insert(0, (result.best_clip, best, db_text(result.best_sqnr_db)))
    marks.point_values(axes, points)
    x = Scale("Clip (share of the range kept)", (0, 1.04))
    return Frame("SQNR against clipping", x, Scale("SQNR (dB)", limits))


_FOUR_BIT_WEIGHT = {"tensor": "weight", "bits": 4}
PRESETS = [
    Preset(
        "Clip",
        "At four bits, clipping 2% of the values buys a finer grid for the rest, and gains 8 dB.",
        _FOUR_BIT_WEIGHT | {"clip": 0.2},
        against={"clip": 1},
    ),
    Preset(
        "FP4",
        "FP4 has the same four bits as int4, but flushes fewer values to zero, and has less error.",
        _FOUR_BIT_WEIGHT | {"format": "fp4"},
        against={"format": "int"},
    ),
    Preset(
        "Two bits",
        "At clip 1, the noise theory lies 11 dB under the actual SQNR: most values are near "
        "zero, so their errors are not spread evenly over a step.",
        {"tensor": "weight", "bits": 2},
    ),
    Preset(
        "Truncate",
        "Truncating to 8 bits, as a bare cast does, costs about 6 dB.",
        {"tensor": "weight", "rounding": "zero"},
        against={"rounding": "chip"},
    ),
    Preset(
        "One loud token",
        "SQNR looks fine, since one token has most of the energy. All the others are ruined.",
        {"data": "outlier-tokens"},
    ),
    Preset(
        "Heavy tails",
        "With heavy tails, E4M3 beats int8 by 22 dB.",
        {"data": "heavy-tailed", "tail": 2, "format": "e4m3"},
        against={"format": "int"},
    ),
    Preset(
        "No tails",
        "On normal values it is the other way round: int8 beats E4M3 by 8 dB.",
        {"data": "normal", "format": "e4m3"},
        against={"format": "int"},
    ),
]
PANELS = [[values_and_grid, error_distribution], [error_map, clipping_curve]]
STUDY = Study("error", Settings, run, PANELS, TENSORS, presets=PRESETS)
