"""Which layers of a model suffer most, and how much does leaving them in float regain?"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.data.documents import dump_json
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, from_zero, named
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.drawing.text import shorten
from labkit.explorer.inputs import given_tensor
from labkit.explorer.result import Result, Table, measure
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.models.report import Survey, as_survey
from labkit.studies.core.layer import transform_words

_WORST, _MAX_PROJECTIONS = 8, 12


class Settings(StudySettings):
    exclude: int = control(
        4, "In float", "How many of the worst layers the YAML lists", between=(0, 128)
    )
    layer: str = control(
        "", "Layer", "Opens below, in the matmul explorer; worst first", of_file=True
    )


@dataclass(frozen=True, eq=False)
class Layers(Table):
    layer: list[str]  # worst first
    sqnr_db: list[float]
    block: list[int]
    projection: list[str]
    in_float: list[bool]


@dataclass(frozen=True, eq=False)
class Fallback(Table):
    layers_in_float: list[int]
    kl: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Surveyed(Result):
    worst_left_sqnr_db: float = measure("The worst layer still quantized", "dB", "highest")
    layers_in_float: int = measure("Layers in float")
    perplexity_float: float = measure("Perplexity in float")
    perplexity_quantized: float = measure("Perplexity, all quantized")
    kl: float = measure("KL, all quantized")
    layer: str
    layers: Layers
    fallback: Fallback


def _survey(context: Context) -> Survey:
    if "survey" not in context.inputs:
        raise UnmetError("Give survey: what labkit.survey returned, or a file that it saved.")
    return context.cached("survey", None, lambda: as_survey(context.inputs["survey"].value))


def run(context: Context, settings: Settings) -> Surveyed:
    survey = _survey(context)
    names, spared = list(survey.sqnr_db), survey.exclude(settings.exclude)
    if settings.layer and settings.layer not in names:
        raise LabError(f"The survey has no layer {settings.layer!r}. Its worst is {names[0]}.")
    places = [_place(name) for name in names]
    summary = (
        f"{survey.summary} The exclude list has {len(spared)} layers, with those fused to them."
    )
    if settings.layer and not survey.tensors:
        summary += " A saved survey has no tensors, so the layer cannot open."
    words = transform_words(survey.settings.get("smooth", 0), survey.settings.get("rotate", False))
    left = [value for name, value in survey.sqnr_db.items() if name not in spared]
    return Surveyed(
        title=", ".join([f"Every linear layer as {survey.settings.get('recipe')}", *words]),
        summary=summary,
        origin=survey.origin,
        data=f"{survey.model}, judged on {survey.tokens:,} tokens",
        files={"yaml": survey.exclude_yaml(settings.exclude)},
        worst_left_sqnr_db=min(left, default=math.inf),
        layers_in_float=len(spared),
        perplexity_float=survey.perplexity["float"],
        perplexity_quantized=survey.perplexity["quantized"],
        kl=survey.kl,
        layer=settings.layer,
        layers=Layers(
            layer=names,
            sqnr_db=list(survey.sqnr_db.values()),
            block=[block for block, _ in places],
            projection=[projection for _, projection in places],
            in_float=[name in spared for name in names],
        ),
        fallback=Fallback(
            layers_in_float=[count for count, _ in survey.fallback],
            kl=[kl for _, kl in survey.fallback],
        ),
    )


def contents(context: Context, settings: Settings) -> Iterator[str]:
    survey = _survey(context)
    yield dump_json([survey.model, survey.settings, survey.kl, survey.sqnr_db])


def choices(context: Context) -> dict[str, list[str]]:
    return {"layer": list(_survey(context).sqnr_db)}


def link(context: Context, settings: Settings) -> tuple[str, dict[str, Any]] | None:
    survey, layer = _survey(context), settings.layer
    if layer not in survey.tensors:
        return None

    def values() -> tuple[str, dict[str, Any]]:
        parts = zip(("x", "weight"), survey.tensors[layer], strict=True)
        return "matmul", survey.settings | {k: given_tensor(k, t, f"{layer} {k}") for k, t in parts}

    return context.cached("link", layer, values)


def _place(name: str) -> tuple[int, str]:
    """A layer's block, and its name within that. Experts share a row."""
    found = re.fullmatch(r"(?:.*?\.)??(\d+)\.(.+)", name)
    return (int(found[1]), re.sub(r"\.\d+\.", ".*.", found[2])) if found else (0, name)


def layer_map(result: Surveyed, axes: Axes) -> Frame:
    table = result.layers
    rows = sorted(list(dict.fromkeys(table.projection))[:_MAX_PROJECTIONS])
    limits = fitted(table.sqnr_db, span=2)
    cells = np.full((len(rows), max(table.block) + 1), np.nan)
    spared, chosen = [], []
    for at, name in enumerate(table.layer):
        if table.projection[at] in rows:
            block, row = table.block[at], rows.index(table.projection[at])
            cells[row, block] = np.fmin(cells[row, block], np.clip(table.sqnr_db[at], *limits))
            if table.in_float[at]:
                spared.append((block, row))
            if name == result.layer:
                chosen.append((block, row))
    x = Scale("Block", (-0.5, cells.shape[1] - 0.5), whole=True)
    y = named(shorten(row, 1.8) for row in rows)
    marks.heat_map(axes, cells, x.limits, y.limits)
    look: dict[str, Any] = {"colour": RED, "mew": 1.3}
    marks.dots(
        axes, *np.reshape(spared, (-1, 2)).T, mfc="white", ms=5, label="in the exclude list", **look
    )
    marks.dots(
        axes, *np.reshape(chosen, (-1, 2)).T, mfc="none", ms=10, marker="s", label="chosen", **look
    )
    title = "SQNR of each layer alone, on the float model's inputs"
    return Frame(title, x, y, Scale("SQNR (dB)", limits))


def worst_layers(result: Surveyed, axes: Axes) -> Frame:
    table = result.layers
    values = table.sqnr_db[:_WORST]
    names = [shorten(f"{table.block[at]}.{table.projection[at]}", 1.8) for at in range(len(values))]
    colours = [RED if spared else BLUE for spared in table.in_float[:_WORST]]
    y = marks.bars(axes, names, values, [f"{value:.1f}" for value in values], colours)
    x = Scale("SQNR (dB)", from_zero(values))
    return Frame("The worst layers (red: in the exclude list)", x, y)


def accuracy_regained(result: Surveyed, axes: Axes) -> Frame:
    counts, kl = result.fallback.layers_in_float, result.fallback.kl
    marks.line(
        axes, counts, kl, BLUE, marker="o", ms=4, label="on up to 1,024 tokens", clip_on=False
    )
    marks.rule(axes, result.layers_in_float, RED, label="the exclude list")
    marks.point_values(
        axes, ((n, value, f"{value:.2g}") for n, value in zip(counts, kl, strict=True))
    )
    x = Scale(
        "Worst layers left in float", (-0.03 * counts[-1], 1.03 * max(counts[-1], 1)), whole=True
    )
    y = Scale("KL (nats per token)", from_zero(1.15 * np.array(kl)))
    return Frame("Accuracy regained", x, y)


PANELS = [[layer_map], [worst_layers, accuracy_regained]]
STUDY = Study(
    "survey",
    Settings,
    run,
    PANELS,
    paths=("survey",),
    choices=choices,
    link=link,
    contents=contents,
)
