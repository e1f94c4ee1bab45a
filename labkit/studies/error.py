"""Where does one tensor's quantization error come from, and how much should be clipped?"""

from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up, snapped
from labkit.explorer.study import Result, Study, Table, control
from labkit.explorer.style import BLUE, GREEN, INK, ORANGE, RED
from labkit.formats.records import Format, Rounding
from labkit.formats.rounding import grid
from labkit.metrics import decibels
from labkit.quant.clipping import choose_scale, levels, predicted_noise, rounding_noise
from labkit.quant.distribution import Distribution, distribution
from labkit.quant.routes import with_scale
from labkit.quant.sampling import row_peaks, sample_rows
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control, one_tensor
from labkit.studies.core.formats import FormatSettings, db_text, format_and_backend, origin

_CLIPS = torch.arange(1, 101, dtype=torch.float64) / 100
_STEP_BINS, _STEP_RANGE = 48, 1.5
_RULES = {
    "even": "ties to even",
    "away": "ties away",
    "up": "ties up",
    "zero": "truncated",
    "floor": "rounded down",
}


class Settings(FormatSettings):
    clip: float = control(
        1.0, "Clip", "The share of the range that the grid covers", between=(0.01, 1), step=0.01
    )
    symmetric: bool = control(True, "Symmetric", "Off adds a zero point", when={"format": ["int"]})
    rounding: Literal["chip", "even", "away", "up", "zero", "floor"] = control(
        "chip", "Rounding", "even, away and up differ on ties; zero and floor truncate"
    )
    chip: ChipChoice = chip_control()


def run(context: Context, settings: Settings) -> Result:
    data = one_tensor(context, settings)
    fmt, backend = format_and_backend(context, settings, settings.chip)
    rounding = fmt.rounding if settings.rounding == "chip" else settings.rounding
    values = context.cached("sorted", data.key, lambda: distribution(data.values))
    sweep = context.cached(
        "sweep",
        (data.key, fmt, rounding, settings.symmetric),
        lambda: _sweep(values, fmt, rounding, settings.symmetric),
    )
    budget = data.budget(context)
    count = budget and max(8, budget // data.values.shape[1])
    key = data.key, count
    sample = context.cached("sample", key, lambda: sample_rows(row_peaks(data.values), count))
    x = context.cached("rows", key, lambda: sample.take(data.values).float())

    kept = torch.tensor([settings.clip], dtype=torch.float64)
    scale, zero_point = choose_scale(values, fmt, kept, symmetric=settings.symmetric)
    codes = with_scale(backend.run, x, fmt, scale, zero_point if zero_point else None, rounding)
    copy = (codes.values - zero_point) * scale
    error, real = copy - x, levels(fmt, scale, zero_point)[0]
    noise = sample.sum(torch.linalg.vector_norm(error, dim=1, dtype=torch.float64).square())
    # The margin keeps a peak that the scale's rounding puts just outside the grid from counting.
    inside = int(
        values.below(real[[0, -1]] + real.abs().max() * torch.tensor([-1e-6, 1e-6])).diff()
    )
    flushed = sample.sum(((copy == 0) & (x != 0)).sum(1, dtype=torch.int32))
    size, best = data.values.numel(), len(_CLIPS) - 1 - int(sweep["sqnr_db"][::-1].argmax())
    numbers = {
        "sqnr_db": decibels(values.energy, noise),
        "theory_db": decibels(values.energy, float(predicted_noise(values, real[None], rounding))),
        "clipped_share": 1 - inside / size,
        "flushed_share": flushed / size,
        "clip": settings.clip,
        "best_clip": float(_CLIPS[best]),
        "best_sqnr_db": float(sweep["sqnr_db"][best]),
        "scale": float(scale),
        "zero_point": float(zero_point),
    }
    tables = {
        "values": context.cached("histogram", data.key, lambda: _histogram(values)),
        "grid": {"level": real.numpy()},
        "errors": _in_steps(error / scale, x / scale, fmt, sample.weight),
        "map": marks.pooled_table(error.abs(), "largest_error"),
        "sweep": sweep,
    }
    kind = "asymmetric " * (fmt.is_integer and not settings.symmetric)
    return Result(
        f"Quantization error of {data.name} as {kind}{fmt.name}, one scale, {_RULES[rounding]}",
        f"SQNR {db_text(numbers['sqnr_db'])}; {numbers['clipped_share']:.3%} clipped and "
        f"{numbers['flushed_share']:.1%} flushed to zero. The best clip is "
        f"{numbers['best_clip']:.2f} ({db_text(numbers['best_sqnr_db'])}).",
        origin(backend, codes.operator) + "; the curves are modelled" * backend.measured,
        data.label,
        numbers | {"peak": values.peak, "rows": len(x), "columns": x.shape[1]},
        tables,
        "" if sample.is_whole else f"{len(x):,} of {sample.total:,} rows",
    )


def _sweep(values: Distribution, fmt: Format, rounding: Rounding, symmetric: bool) -> Table:
    real = levels(fmt, *choose_scale(values, fmt, _CLIPS, symmetric=symmetric))
    noises = {
        "sqnr_db": rounding_noise(values, fmt, real, rounding),
        "theory_db": predicted_noise(values, real, rounding),
    }
    curves = {
        k: np.array([decibels(values.energy, n) for n in v.tolist()]) for k, v in noises.items()
    }
    return {"clip": _CLIPS.numpy(), **curves}


def _histogram(values: Distribution) -> Table:
    edges = torch.linspace(-1.1, 1.1, 121, dtype=torch.float64) * (values.peak or 1.0)
    return {"from_value": edges[:-1].numpy(), "count": values.below(edges).diff().numpy()}


def _in_steps(error: Tensor, ratio: Tensor, fmt: Format, weights: Tensor) -> Table:
    """The errors' histogram, each in units of the grid's step where its value lies."""
    if not fmt.is_integer:
        steps = grid(fmt).float()
        error = error / steps.diff()[torch.bucketize(ratio, steps[1:-1])]
    width = 2 * _STEP_RANGE / _STEP_BINS
    bins = (error / width + _STEP_BINS / 2).clamp_(0, _STEP_BINS - 1).byte()
    counts = sum(
        w * bins[weights == w].view(-1).bincount(minlength=_STEP_BINS) for w in weights.unique()
    )
    shares = 100 * np.asarray(counts) / float(weights.sum() * error.shape[1])
    return {"from_steps": np.arange(_STEP_BINS) * width - _STEP_RANGE, "percent": shares}


def values_and_grid(result: Result, axes: Axes) -> Frame:
    table, level = result.tables["values"], result.tables["grid"]["level"]
    top, reach = 3.0 * max(table["count"].max(), 10), -table["from_value"][0]
    marks.histogram(axes, table["from_value"], table["count"], 0.2, label="values")
    axes.plot(level, np.full_like(level, 0.33), "|", color=INK, mew=0.7, ms=8, label="grid")
    axes.plot(
        level[[0, 0, 0, -1, -1]], [0.2, top, np.nan, 0.2, top], "--", color=RED, lw=1, label="clip"
    )
    x, y = Scale("Value", (-reach, reach)), Scale("Values in bin", (0.2, top), log=True)
    return Frame("The values against the grid", x, y)


def error_distribution(result: Result, axes: Axes) -> Frame:
    table = result.tables["errors"]
    marks.histogram(
        axes, table["from_steps"], table["percent"], 1e-4, label="errors (ends: beyond)"
    )
    even = 100 * 2 * _STEP_RANGE / _STEP_BINS
    axes.plot(
        [-0.5, -0.5, 0.5, 0.5], [1e-4, even, even, 1e-4], "--", color=ORANGE, label="even spread"
    )
    x = Scale("Error (grid steps)", (-_STEP_RANGE, _STEP_RANGE))
    return Frame("The error's distribution", x, Scale("Values in bin (%)", (1e-4, 100), log=True))


def error_map(result: Result, axes: Axes) -> Frame:
    numbers, top = result.numbers, round_up(result.numbers["peak"])
    frame = Frame(
        "Where the error sits (circle: the largest)",
        Scale("Column", (0, numbers["columns"]), whole=True),
        Scale("Sampled row" if result.preview else "Row", (numbers["rows"], 0), whole=True),
        Scale("Largest |error|", (top / 1e4, top), log=True),
    )
    table = result.tables["map"]
    worst = table["largest_error"].argmax()
    place = table["column"][worst] + 0.5, table["row"][worst] + 0.5
    axes.plot(*place, "o", color=RED, mfc="none", mew=1.5, ms=9, clip_on=False)
    return marks.pooled_map(axes, table, "largest_error", frame)


def clipping_curve(result: Result, axes: Axes) -> Frame:
    sweep, numbers = result.tables["sweep"], result.numbers
    limits = snapped(sweep["sqnr_db"].clip(-20, 100), 20, least=(0, 39))
    axes.plot(sweep["clip"], sweep["sqnr_db"], color=BLUE, label="actual")
    axes.plot(sweep["clip"], sweep["theory_db"], "--", color=ORANGE, label="noise theory")
    axes.plot(numbers["best_clip"], numbers["best_sqnr_db"], "*", color=GREEN, ms=13, label="best")
    axes.plot(numbers["clip"], numbers["sqnr_db"], "o", color=RED, ms=5, label="now")
    x = Scale("Clip (share of the range kept)", (0, 1.04))
    return Frame("SQNR against clipping", x, Scale("SQNR (dB)", limits))


PANELS = [[values_and_grid, error_distribution], [error_map, clipping_curve]]
STUDY = Study("error", Settings, run, PANELS, TENSORS)
