"""Which recipe gives this layer the least error for its bits, and which can the chip run?"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from labkit.ascend.backends.base import Backend
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, from_zero
from labkit.explorer.drawing.spots import Spots, X, Y
from labkit.explorer.drawing.style import BLUE, GREY, RED
from labkit.explorer.result import Table, db_text, measure, percent_text
from labkit.explorer.study import Preset, Study, control
from labkit.quant.layer_config import LayerConfig, quantize_layer
from labkit.quant.recipes import BASELINE, RECIPES, Recipe
from labkit.quant.weights import WeightMethod
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control
from labkit.studies.core.layer import (
    LayerSettings,
    Operands,
    describe_config,
    evaluate,
    gptq_cost,
    method_control,
    method_words,
    operands,
)
from labkit.studies.core.tokens import RUINED_DB, Accuracy, Health

_NAMES_AT = 0.5  # of the first panel's width


class Settings(LayerSettings):
    headline: Literal[("best", *RECIPES)] = control(  # type: ignore[valid-type]
        "best",
        "Headline",
        "Whose figures to headline and compare; best is of those that are served",
        role="view",
    )
    method: WeightMethod = method_control()
    chip: ChipChoice = chip_control()


@dataclass(frozen=True)
class _Row:
    recipe: str
    origin: str
    refusal: str = ""  # by the chip
    unservable: str = ""  # by vllm-ascend
    sqnr_db: float = math.nan
    health: Health = Health(math.nan, math.nan)
    bits_per_weight: float = math.nan
    largest_cause: str = ""
    accuracy: str = ""  # in words, with intervals for a preview


_NONE = _Row("none", "", unservable="vllm-ascend serves none of the recipes for this layer.")


@dataclass(frozen=True, eq=False)
class Rows(Table):
    recipe: list[str]
    sqnr_db: list[float]
    median_token_sqnr_db: list[float]
    ruined_share: list[float]
    bits_per_weight: list[float]
    largest_cause: list[str]
    refusal: list[str]
    unservable: list[str]
    origin: list[str]

    @property
    def colours(self) -> list[str]:
        pairs = zip(self.refusal, self.unservable, strict=True)
        return [GREY if refusal else RED if unservable else BLUE for refusal, unservable in pairs]


@dataclass(frozen=True, eq=False)
class Times(Table):
    recipe: list[str]
    time_us: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Recipes(Accuracy):
    """The headline figures are those of one recipe: by default, the best that can be served."""

    best_recipe: str = measure("Best recipe")
    each: dict[str, float]
    recipes: Rows
    times: Times | None  # only from a device


def cost(context: Context, settings: Settings) -> str | None:
    """Say what a run costs, if it is too slow for a slider."""
    return gptq_cost(context, settings, sum(each.takes_methods for each in RECIPES.values()))


def run(context: Context, settings: Settings) -> Recipes:
    """Run every recipe on the layer, and headline the best that can be served."""
    data, chosen = operands(context, settings), context.backend(settings.chip)
    configs = {name: data.config(settings, recipe, chosen) for name, recipe in RECIPES.items()}
    transform = describe_config(configs["w8a8-dynamic"])
    cost(context, settings)  # refuses a K that is past GPTQ's limit

    def attempt(recipe: Recipe, backend: Backend) -> _Row:
        try:
            found = evaluate(context.quiet(), data, configs[recipe.name], backend)
        except LabError as error:
            return _Row(recipe.name, backend.label, refusal=str(error))
        return _Row(
            recipe.name,
            backend.label,
            unservable=found.unservable,
            sqnr_db=found.sqnr_db,
            health=found.health,
            bits_per_weight=found.bits_per_weight,
            largest_cause=found.largest_cause,
            accuracy=f"SQNR {found.sqnr_text}, and {found.median_text} for the median token",
        )

    def row_on(recipe: Recipe, backend: Backend) -> _Row:
        key = (
            data.whole_x.key,
            data.whole_weight.key,
            data.preview,
            configs[recipe.name],
            backend.label,
        )
        return context.cached(("row", recipe.name), key, lambda: attempt(recipe, backend), keep=4)

    rows = []
    for done, recipe in enumerate(RECIPES.values()):
        context.progress_of_whole(done / len(RECIPES))
        row = row_on(recipe, chosen)
        if row.refusal:  # its place on the plot comes from a chip that runs it
            row = replace(
                row_on(recipe, context.backend(recipe.scheme.home_chip)), refusal=row.refusal
            )
        rows.append(row)
    usable = [row for row in rows if not row.refusal]
    servable = [row for row in usable if not row.unservable and row.recipe != BASELINE]
    best = max(servable, key=lambda row: row.health.median_db, default=_NONE)
    shown = next((row for row in rows if row.recipe == settings.headline), best)
    origin = chosen.label + method_words(settings.method, data)
    if settings.method != "min-max":
        origin += "; FP8 and FP4 weights keep min-max"
    if len(usable) < len(rows):
        origin += "; grey recipes are modelled as a chip that runs them"
    times = None
    if chosen.measured and usable:
        names = [row.recipe for row in usable]
        times = Times(names, [_time_us(context, data, configs[name], chosen) for name in names])
        origin += "; a time is the median of 20 calls, with launch and checks, without transforms"
    return Recipes(
        title=f"Every recipe's error ({transform})",
        summary=_summary(chosen.chip.name, rows, best, shown, is_sampled=bool(data.preview)),
        origin=origin,
        refusal=shown.refusal or shown.unservable,
        data=data.label,
        preview=data.preview,
        sqnr_db=shown.sqnr_db,
        median_token_sqnr_db=shown.health.median_db,
        ruined_share=shown.health.ruined_share,
        best_recipe=best.recipe,
        each={f"{row.recipe}_sqnr_db": row.sqnr_db for row in usable},
        times=times,
        recipes=Rows(
            recipe=[row.recipe for row in rows],
            sqnr_db=[row.sqnr_db for row in rows],
            median_token_sqnr_db=[row.health.median_db for row in rows],
            ruined_share=[row.health.ruined_share for row in rows],
            bits_per_weight=[row.bits_per_weight for row in rows],
            largest_cause=[row.largest_cause for row in rows],
            refusal=[row.refusal for row in rows],
            unservable=[row.unservable for row in rows],
            origin=[row.origin for row in rows],
        ),
    )


def _time_us(context: Context, data: Operands, config: LayerConfig, device: Backend) -> float:
    """Time the whole layer's chain of calls. Only its shape and types decide that."""
    x, weight = data.whole_x.values, data.whole_weight.values
    plain = LayerConfig(config.recipe, dtype=config.dtype)

    def measure_once() -> float:
        loaded = quantize_layer(weight, data.observed, plain, device)
        rows = device.place(loaded.operand(x))
        return device.time_us(lambda: loaded.forward(rows, False))

    key = x.shape, weight.shape, plain, device.label
    return context.cached(("time", config.recipe), key, measure_once, keep=2)


def _summary(chip: str, rows: list[_Row], best: _Row, shown: _Row, *, is_sampled: bool) -> str:
    refused = [row.recipe for row in rows if row.refusal]
    if len(refused) == len(rows):
        return f"{chip} runs none of them: {rows[0].refusal}"
    sentences = []
    if shown is not best:
        sentences.append(f"{shown.recipe} has {shown.accuracy or 'no chip that takes this layer'}.")
    if best is _NONE:
        sentences.append(f"vllm-ascend serves none of them on {chip}.")
    else:
        where = " in the sample" if is_sampled else ""
        figures = f": {best.accuracy}" if shown is best else ""
        sentences.append(
            f"Of the quantized ones that vllm-ascend serves on {chip}, the most accurate{where} "
            f"is {best.recipe}{figures}."
        )
    ruinous = [
        f"{row.recipe} {percent_text(row.health.ruined_share)}"
        for row in rows
        if row.health.ruined_share > 0
    ]
    tokens = "Sampled tokens" if is_sampled else "Tokens"
    sentences.append(f"{tokens} ruined (under {RUINED_DB} dB): {', '.join(ruinous) or 'none'}.")
    if unservable := [row.recipe for row in rows if row.unservable and not row.refusal]:
        names = ", ".join(unservable)
        sentences.append(f"Red, since it could not serve them so (the CSV says why): {names}.")
    if refused:
        sentences.append(f"Grey, since the chip refuses them: {', '.join(refused)}.")
    return " ".join(sentences)


def error_against_bits(result: Recipes, axes: Axes) -> Frame:
    table, limits = result.recipes, fitted(result.recipes.median_token_sqnr_db, span=2)
    names = [
        f"{recipe}: {'none' if math.isnan(value) else db_text(value).removesuffix(' dB')}"
        for recipe, value in zip(table.recipe, table.median_token_sqnr_db, strict=True)
    ]
    values = np.clip(table.median_token_sqnr_db, *limits)
    spots = Spots({"": table.recipe, X: table.bits_per_weight, Y: table.median_token_sqnr_db})
    marks.labelled_points(
        axes, table.bits_per_weight, values, names, table.colours, _NAMES_AT, spots
    )
    most = np.nanmax([*table.bits_per_weight, 8])
    filled = _NAMES_AT - 0.08
    x = Scale("Bits per weight, scales included", (3.5, 3.5 + (most - 3.5) / filled), filled=filled)
    return Frame("The median token against bits per weight", x, Scale("SQNR (dB)", limits))


def error_against_time(result: Recipes, axes: Axes) -> Frame:
    assert result.times is not None
    table, times = result.recipes, result.times
    places = [table.recipe.index(name) for name in times.recipe]
    median_db = [table.median_token_sqnr_db[place] for place in places]
    names = [f"{name}: {us:,.0f} µs" for name, us in zip(times.recipe, times.time_us, strict=True)]
    limits, colours = fitted(median_db, span=2), [table.colours[place] for place in places]
    spots = Spots({"": times.recipe, X: times.time_us, Y: median_db})
    marks.labelled_points(
        axes, times.time_us, np.clip(median_db, *limits), names, colours, 0.75, spots
    )
    x = Scale("Measured time of one call (µs)", (0, 1.5 * max(times.time_us)))
    return Frame("The median token against time", x, Scale("SQNR (dB)", limits))


def causes(result: Recipes, axes: Axes) -> Frame:
    table = result.recipes
    notes = [
        f"{value:.1f}, {cause.replace('activation', 'x')}" if cause else "no chip takes this layer"
        for value, cause in zip(table.sqnr_db, table.largest_cause, strict=True)
    ]
    y = marks.bars(axes, table.recipe, table.sqnr_db, notes, table.colours)
    x = Scale("SQNR (dB)", from_zero(np.multiply(table.sqnr_db, 1.5)))  # with room for the notes
    return Frame("The whole output, and its largest cause", x, y)


PRESETS = [
    Preset("950", "950 runs the FP8 and MX recipes, and refuses only w4a8.", {"chip": "950"}),
    Preset(
        "Smooth",
        "Smoothing gains w8a8-static 11 dB, and w8a8-dynamic 10.",
        {"smooth": 0.5, "headline": "w8a8-static"},
        against={"smooth": 0},
    ),
    Preset(
        "float16",
        "w8a8-dynamic turns red: vllm-ascend serves it in bfloat16, but not in float16.",
        {"dtype": "float16", "headline": "w8a8-dynamic"},
    ),
    Preset(
        "SSZ",
        "On this mild layer, searching for each scale gains w4a8 2 dB.",
        {"method": "ssz", "data": "mild", "headline": "w4a8"},
        against={"method": "min-max"},
    ),
    Preset(
        "SSZ misleads",
        "SSZ never sees x. Here it clips weights that matter, and w4a8 loses 20 dB.",
        {"method": "ssz", "data": "outlier-tokens", "headline": "w4a8"},
        against={"method": "min-max"},
    ),
    Preset(
        "One loud token",
        "Only w8a8-static ruins tokens here, though the SQNR of its whole output is over 30 dB.",
        {"data": "outlier-tokens", "headline": "w8a8-static"},
    ),
]
STUDY = Study(
    "recipes",
    Settings,
    run,
    [[error_against_bits, causes]],
    (*TENSORS, "calibration"),
    presets=PRESETS,
    cost=cost,
    more_panels=lambda result: [[error_against_time]] if result.times else [],
)
