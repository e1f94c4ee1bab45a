"""How far is a quantized matmul from the float64 product, and which step is to blame?"""

import math
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.data.tensors import read_dtype
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, snapped
from labkit.explorer.study import Result, Study, Table, control
from labkit.explorer.style import BLUE, ORANGE, RED
from labkit.quant.sampling import Sample
from labkit.recipes import recipe_named, recipes
from labkit.recipes.core.budget import ADVICE
from labkit.recipes.core.layer import Options
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control
from labkit.studies.core.formats import db_text
from labkit.studies.core.layer import LayerSettings, describe_transform, evaluate, operands

_STATIC = {"recipe": [name for name, recipe in recipes().items() if recipe.is_static]}
_BINS = 40  # of the accumulator's size in bits


class Settings(LayerSettings):
    recipe: Literal[tuple(recipes())] = control("w8a8-static", "Recipe", "The chain of operators")  # type: ignore[valid-type]
    clip: float = control(
        1.0, "Clip", "The share of x's range that the static scale covers",
        between=(0.01, 1), step=0.01, when=_STATIC,
    )  # fmt: skip
    asymmetric: bool = control(False, "Asymmetric", "Give x a zero point", when=_STATIC)
    group_size: Literal[32, 64, 128, 256] = control(
        128, "Group size", "Weights that share a scale", when={"recipe": ["w4a16"]}
    )
    chip: ChipChoice = chip_control()


def run(context: Context, settings: Settings) -> Result:
    data, recipe = operands(context, settings), recipe_named(settings.recipe)
    backend = context.backend(settings.chip, recipe.home_chip)
    options = Options(
        read_dtype(settings.dtype), settings.clip, settings.asymmetric, settings.group_size
    )
    found = evaluate(context, data, settings, recipe, backend, options)
    budget, accumulator = found.budget, found.trace["accumulator"]
    shares, noise = budget.shares(data.counts), budget.error.square()
    largest, sqnr_db = max(shares, key=lambda name: shares[name]), data.sqnr_db(budget.error)
    peak = max(float(accumulator.amax()), -float(accumulator.amin()), 1.0)
    ceiling = 128 if accumulator.is_floating_point() else 31
    numbers = {
        "sqnr_db": sqnr_db,
        "largest_cause": largest if sqnr_db < math.inf else "none",
        **{f"{name.replace(' ', '_')}_share": share for name, share in shares.items()},
        "accumulator": "float32" if ceiling == 128 else "int32",
        "headroom_bits": ceiling - math.log2(peak),
        "bits_per_weight": found.layer.weight.bits_per_value,
    }
    tables = {
        "budget": {
            "term": list(shares),
            "share": list(shares.values()),
            "sqnr_db": [data.sqnr_db(term) for term in budget.terms.values()],
        },
        "tokens": _by_line(data.signal, noise, data.tokens, data.channels),
        "channels": _by_line(data.signal.T, noise.T, data.channels, data.tokens),
        "accumulator": _bits_used(accumulator),
    }
    cause = (
        f"The largest cause is {largest}, with {shares[largest]:.0%} of the error: "
        f"{ADVICE[largest]}."
    )
    return Result(
        f"Error of the {recipe.name} matmul ({describe_transform(settings)})",
        f"SQNR {db_text(sqnr_db)} against float64. {cause}"
        if sqnr_db < math.inf
        else "The output is exact.",
        backend.label + "; the budget's inner steps are modelled" * backend.measured,
        data.label,
        numbers | {"tokens": data.tokens.total, "channels": data.channels.total},
        tables,
        data.preview,
    )


def _by_line(signal: Tensor, noise: Tensor, lines: Sample, across: Sample) -> Table:
    signal, noise = signal @ across.weight, noise @ across.weight
    sqnr_db = (10 * (signal / noise).log10()).where(noise > 0, torch.inf)
    return {"index": lines.index.numpy(), "sqnr_db": sqnr_db.numpy()}


def _bits_used(accumulator: Tensor) -> Table:
    bits = torch.frexp(accumulator.float()).exponent.clamp_(0, _BINS - 1)
    counts = bits.view(-1).bincount(minlength=_BINS).numpy()
    return {"magnitude_bits": np.arange(_BINS), "percent": 100 * counts / bits.numel()}


def budget_bars(result: Result, axes: Axes) -> Frame:
    table = result.tables["budget"]
    percents = 100 * np.array(table["share"])
    notes = [
        "none"
        if alone == math.inf
        else f"{round(percent, 1) + 0.0:.1f}%, {db_text(alone)}".replace("-", "−")
        for percent, alone in zip(percents, table["sqnr_db"], strict=True)
    ]
    colours = [RED if name == result.numbers["largest_cause"] else BLUE for name in table["term"]]
    limits = (-10, 110) if -10 <= percents.min() <= percents.max() <= 110 else snapped(percents, 50)
    y = marks.bars(axes, table["term"], percents, notes, colours, limits)
    return Frame(
        "Error budget, with each term's SQNR alone", Scale("Share of the error (%)", limits), y
    )


def headroom(result: Result, axes: Axes) -> Frame:
    table, numbers = result.tables["accumulator"], result.numbers
    marks.histogram(axes, table["magnitude_bits"] - 1, table["percent"], label="sums")
    top = 50 if table["percent"].max() < 45 else 100
    axes.plot([16, 16], [0, top], ":", color=ORANGE, label="float16's limit")
    if numbers["accumulator"] == "int32":
        axes.plot([31, 31], [0, top], "--", color=RED, label="int32's limit")
    spare = f"{numbers['headroom_bits']:.1f} bits\nto spare"
    axes.text(0.77, 0.95, spare, transform=axes.transAxes, ha="right", va="top")
    x = Scale("log₂ of the sum's magnitude", (-1, _BINS - 1), whole=True)
    return Frame(
        f"Headroom of the {numbers['accumulator']} accumulator", x, Scale("Outputs (%)", (0, top))
    )


def _lines(result: Result, axes: Axes, table: str, name: str) -> Frame:
    both = np.concatenate([result.tables[key]["sqnr_db"] for key in ("tokens", "channels")])
    limits = snapped(both[np.isfinite(both)].clip(-20, 99), 20, least=(0, 59))
    index, values = result.tables[table]["index"], result.tables[table]["sqnr_db"].clip(*limits)
    axes.plot(index, values, ".", color=BLUE, ms=3, mew=0, label=f"each {name}")
    axes.plot(index[values.argmin()], values.min(), "o", color=RED, mfc="none", label="the worst")
    count = result.numbers[table]
    x = Scale(name.capitalize(), (-0.02 * count - 0.5, 1.02 * count - 0.5), whole=True)
    return Frame(f"Error by {name}", x, Scale("SQNR (dB)", limits))


def by_token(result: Result, axes: Axes) -> Frame:
    return _lines(result, axes, "tokens", "token")


def by_channel(result: Result, axes: Axes) -> Frame:
    return _lines(result, axes, "channels", "output channel")


STUDY = Study("matmul", Settings, run, [[budget_bars, headroom], [by_token, by_channel]], TENSORS)
