"""How far is a quantized matmul from the float64 product, and which step is to blame?"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.backends.base import Backend
from labkit.data.tensors import read_dtype
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, ORANGE, RED
from labkit.explorer.result import Table, db_text, exported_as, measure
from labkit.explorer.study import Preset, Study, control
from labkit.linear.recipes import RECIPES, Options
from labkit.quant.weights import WeightMethod
from labkit.studies.core.advice import Situation, advice
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control
from labkit.studies.core.layer import (
    Evaluation,
    LayerSettings,
    Operands,
    describe_transform,
    evaluate,
    method_control,
    method_words,
    operands,
)
from labkit.studies.core.tokens import Accuracy, Lines, draw_lines

_STATIC = {"recipe": [name for name, recipe in RECIPES.items() if recipe.scheme.is_static]}
_GROUPED = {"recipe": [name for name, recipe in RECIPES.items() if recipe.grouped]}
_INTEGER = {"recipe": [name for name, recipe in RECIPES.items() if recipe.takes_methods]}
_BINS = 40  # of the accumulator's size in bits


class Settings(LayerSettings):
    recipe: Literal[tuple(RECIPES)] = control("w8a8-static", "Recipe", "The chain of operators")  # type: ignore[valid-type]
    clip: float = control(
        1.0, "Clip", "The share of the calibrated range that the static scale covers",
        between=(0.01, 1), step=0.01, when=_STATIC,
    )  # fmt: skip
    asymmetric: bool = control(False, "Asymmetric", "Give x a zero point", when=_STATIC)
    group_size: Literal[32, 64, 128, 256] = control(
        128, "Group size", "Weights that share a scale", when=_GROUPED
    )
    method: WeightMethod = method_control(when=_INTEGER)
    chip: ChipChoice = chip_control()


@dataclass(frozen=True, eq=False)
class Terms(Table):
    term: list[str]
    share: list[float]
    sqnr_db: list[float]  # were it the only error


@dataclass(frozen=True, eq=False)
class Sums(Table):
    magnitude_bits: np.ndarray
    percent: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Accuracy):
    largest_cause: str = measure("Largest cause")
    bits_per_weight: float = measure("Bits per weight")
    servable: bool = measure("Servable by vllm-ascend")
    shares: dict[str, float]
    accumulator: str
    headroom_bits: float
    tokens: int
    channels: int
    budget: Terms
    by_token: Lines = exported_as("tokens")
    by_channel: Lines = exported_as("channels")
    sums: Sums = exported_as("accumulator")


def run(context: Context, settings: Settings) -> Matmul:
    data, recipe = operands(context, settings), RECIPES[settings.recipe]
    backend = context.backend(settings.chip, recipe.scheme.home_chip)
    method = settings.method if recipe.takes_methods else "min-max"
    options = Options(
        read_dtype(settings.dtype), settings.clip, settings.asymmetric, settings.group_size, method
    )
    found = evaluate(context, data, settings, recipe, backend, options)
    accumulator, shares, largest = found.accumulator, found.shares, found.largest_cause
    peak = max(float(accumulator.amax()), -float(accumulator.amin()), 1.0)
    is_float = accumulator.is_floating_point()
    summary = "The output is exact."
    if found.sqnr_db < math.inf:
        summary = (
            f"SQNR {db_text(found.sqnr_db)} against float64. {found.health.sentence()} The "
            f"largest cause is {largest}, with {shares[largest]:.0%} of the error. "
            + advice(largest, _situation(settings, data, found, backend))
        )
    if found.unservable:
        summary += f"\nThe server could not serve this layer: {found.unservable}"
    origin = backend.label + method_words(method, data)
    if backend.measured:
        origin += "; the budget's inner steps are modelled"
    return Matmul(
        title=f"Error of the {recipe.name} matmul ({describe_transform(settings)})",
        summary=summary,
        origin=origin,
        data=data.label,
        preview=data.preview,
        sqnr_db=found.sqnr_db,
        median_token_sqnr_db=found.health.median_db,
        ruined_share=found.health.ruined_share,
        largest_cause=largest,
        bits_per_weight=found.weight.bits_per_value,
        servable=not found.unservable,
        shares={f"{name.replace(' ', '_')}_share": share for name, share in shares.items()},
        accumulator="float32" if is_float else "int32",
        headroom_bits=(128 if is_float else 31) - math.log2(peak),
        tokens=data.tokens.total,
        channels=data.channels.total,
        budget=Terms(
            term=list(shares),
            share=list(shares.values()),
            sqnr_db=[data.sqnr_db(term) for term in found.budget.terms.values()],
        ),
        by_token=found.by_token,
        by_channel=found.by_channel,
        sums=_bits_used(accumulator),
    )


def _situation(
    settings: Settings, data: Operands, found: Evaluation, backend: Backend
) -> Situation:
    return Situation(
        smooth=settings.smooth,
        rotate=settings.rotate,
        can_rotate=data.x.shape[1] % 2 == 0,
        is_static=settings.recipe in _STATIC["recipe"],
        clip=settings.clip,
        dtype=settings.dtype,
        chip=backend.chip.name,
        weight_format=found.weight.format,
        group_size=settings.group_size if settings.recipe in _GROUPED["recipe"] else None,
        outlier_channels=data.has_outlier_channels,
        outlier_tokens=data.has_outlier_tokens,
    )


def _bits_used(accumulator: Tensor) -> Sums:
    exponent_field = accumulator.float().abs_().view(torch.int32) >> 23
    bits = exponent_field.sub_(126).clamp_(0, _BINS - 1)  # as frexp, at a tenth of its cost
    counts = bits.view(-1).bincount(minlength=_BINS).numpy()
    return Sums(np.arange(_BINS), 100 * counts / bits.numel())


def budget_bars(result: Matmul, axes: Axes) -> Frame:
    terms = result.budget
    percents = 100 * np.array(terms.share)
    notes = [
        "none" if alone == math.inf else f"{round(percent)}%, {db_text(alone)}".replace("-", "−")
        for percent, alone in zip(percents, terms.sqnr_db, strict=True)
    ]
    colours = [RED if name == result.largest_cause else BLUE for name in terms.term]
    y = marks.bars(axes, terms.term, percents, notes, colours)
    x = Scale("Share of the error (%)", from_zero(percents.round(), 100))
    return Frame("Error budget, with each term's SQNR alone", x, y)


def headroom(result: Matmul, axes: Axes) -> Frame:
    sums = result.sums
    marks.histogram(axes, sums.magnitude_bits - 1, sums.percent, label="sums")
    marks.rule(axes, 16, ORANGE, ":", "float16's limit")
    if result.accumulator == "int32":
        marks.rule(axes, 31, RED, "--", "int32's limit")
    marks.corner_note(axes, [f"{result.headroom_bits:.1f} bits", "to spare"], 0.77)
    x = Scale("log₂ of the sum's magnitude", (-1, _BINS - 1), whole=True)
    y = Scale("Outputs (%)", from_zero(sums.percent))
    return Frame(f"Headroom of the {result.accumulator} accumulator", x, y)


def by_token(result: Matmul, axes: Axes) -> Frame:
    return draw_lines(axes, result.by_token, result.tokens, "token")


def by_channel(result: Matmul, axes: Axes) -> Frame:
    return draw_lines(axes, result.by_channel, result.channels, "output channel")


PRESETS = [
    Preset(
        "Smooth",
        "Smoothing at 0.5 moves range from x into the weight, and gains 11 dB.",
        {"smooth": 0.5},
        against={"smooth": 0},
    ),
    Preset(
        "Too smooth",
        "At 1, weight rounding takes over, and the layer is worse than at 0.7.",
        {"smooth": 1},
        against={"smooth": 0.7},
    ),
    Preset(
        "Rotate",
        "Rotation spreads each outlier over many channels, and gains 14 dB.",
        {"rotate": True},
        against={"rotate": False},
    ),
    Preset("Clip hard", "With 20% of the range kept, clipping is the largest term.", {"clip": 0.2}),
    Preset(
        "One loud token",
        "The SQNR is over 30 dB, yet all tokens but one are ruined: it sets the static scale.",
        {"data": "outlier-tokens"},
    ),
    Preset(
        "Per token",
        "A scale for each token rescues them all: the median token gains over 30 dB.",
        {"data": "outlier-tokens", "recipe": "w8a8-dynamic", "dtype": "bfloat16"},
        against={"recipe": "w8a8-static"},
    ),
    Preset(
        "GPTQ",
        "On this layer at four bits, GPTQ gains over 3 dB on tokens that it has not seen.",
        {"recipe": "w4a16", "group_size": 64, "method": "gptq-ordered"},
        against={"method": "min-max"},
    ),
    Preset(
        "bfloat16",
        "The output cast is about 18 dB coarser in bfloat16, but still under 1% of the error.",
        {"dtype": "bfloat16"},
        against={"dtype": "float16"},
    ),
]
PANELS = [[budget_bars, headroom], [by_token, by_channel]]
STUDY = Study("matmul", Settings, run, PANELS, (*TENSORS, "calibration", "bias"), presets=PRESETS)
