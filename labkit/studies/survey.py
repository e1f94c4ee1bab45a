"""Which layers of a model suffer most, and how much does leaving them in float regain?"""

import re
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.errors import LabError
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, named, round_up, snapped
from labkit.explorer.inputs import given_tensor
from labkit.explorer.study import Result, Study, StudySettings, Table, UnmetError, control
from labkit.explorer.style import BLUE, RED, shorten
from labkit.models.report import Survey, as_survey

_WORST, _MAX_PROJECTIONS = 8, 12


class Settings(StudySettings):
    exclude: int = control(
        4, "In float", "How many of the worst layers the YAML lists", between=(0, 128)
    )
    layer: str = control("", "Layer", "Opens below, in the matmul explorer; worst first")


def _survey(context: Context) -> Survey:
    if "survey" not in context.inputs:
        raise UnmetError("Give survey: what labkit.survey returned, or a file that it saved.")
    return context.cached("survey", None, lambda: as_survey(context.inputs["survey"].value))


def run(context: Context, settings: Settings) -> Result:
    survey = _survey(context)
    names, spared = list(survey.sqnr_db), survey.exclude(settings.exclude)
    if settings.layer and settings.layer not in names:
        raise LabError(f"The survey has no layer {settings.layer!r}. Its worst is {names[0]}.")
    places = [_place(name) for name in names]
    tables: dict[str, Table] = {
        "layers": {
            "layer": names,
            "sqnr_db": list(survey.sqnr_db.values()),
            "block": [block for block, _ in places],
            "projection": [projection for _, projection in places],
            "in_float": [name in spared for name in names],
        },
        "fallback": dict(
            zip(("layers_in_float", "kl"), zip(*survey.fallback, strict=True), strict=True)
        ),
    }
    summary = (
        f"{survey.summary} The exclude list has {len(spared)} layers, with those fused to them."
    )
    if settings.layer and not survey.tensors:
        summary += " A saved survey has no tensors, so the layer cannot open."
    smooth = survey.settings.get("smooth")
    extras = f", smoothed at α = {smooth}" * bool(smooth) + ", rotated" * bool(
        survey.settings.get("rotate")
    )
    perplexities = {f"perplexity_{kind}": value for kind, value in survey.perplexity.items()}
    return Result(
        f"Every linear layer as {survey.settings.get('recipe')}{extras}",
        summary,
        survey.origin,
        f"{survey.model}, judged on {survey.tokens:,} tokens",
        {**perplexities, "kl": survey.kl, "layers_in_float": len(spared), "layer": settings.layer},
        tables,
        files={"yaml": survey.exclude_yaml(settings.exclude)},
    )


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


def layer_map(result: Result, axes: Axes) -> Frame:
    table = result.tables["layers"]
    rows = sorted(list(dict.fromkeys(table["projection"]))[:_MAX_PROJECTIONS])
    limits = snapped(np.clip(table["sqnr_db"], -20, 79), 10)
    cells = np.full((len(rows), max(table["block"]) + 1), np.nan)
    marked: dict[str, list[tuple[int, int]]] = {"in the exclude list": [], "chosen": []}
    for name, value, block, projection, spared in zip(*table.values(), strict=True):
        if projection in rows:
            row = rows.index(projection)
            cells[row, block] = np.fmin(cells[row, block], np.clip(value, *limits))
            marked["in the exclude list"] += [(block, row)] * spared
            marked["chosen"] += [(block, row)] * (name == result.numbers["layer"])
    x = Scale("Block", (-0.5, cells.shape[1] - 0.5), whole=True)
    y, colour = named(shorten(row, 24) for row in rows), Scale("SQNR (dB)", limits)
    marks.heat_map(axes, cells, x, y, colour)
    for (label, points), marker, size in zip(marked.items(), "os", (4, 10), strict=True):
        face = "white" if marker == "o" else "none"
        axes.plot(*np.reshape(points, (-1, 2)).T, marker, color=RED, mfc=face, ms=size, label=label)
    return Frame("SQNR of each layer alone, on the float model's inputs", x, y, colour)


def worst_layers(result: Result, axes: Axes) -> Frame:
    table = {key: column[:_WORST] for key, column in result.tables["layers"].items()}
    names = [
        shorten(f"{b}.{p}", 24) for b, p in zip(table["block"], table["projection"], strict=True)
    ]
    limits = snapped(np.clip(table["sqnr_db"], -20, 99), 10, least=(0, 0))
    notes, colours = (
        [f"{v:.1f}" for v in table["sqnr_db"]],
        [RED if f else BLUE for f in table["in_float"]],
    )
    y = marks.bars(axes, names, table["sqnr_db"], notes, colours, limits)
    return Frame("The worst layers (red: in the exclude list)", Scale("SQNR (dB)", limits), y)


def accuracy_regained(result: Result, axes: Axes) -> Frame:
    counts, kl = result.tables["fallback"].values()
    top = round_up(1.05 * np.nan_to_num(kl, posinf=0).max())
    axes.plot(counts, kl, "o-", color=BLUE, ms=4, label="on up to 1,024 tokens", clip_on=False)
    axes.plot(
        [result.numbers["layers_in_float"]] * 2,
        [0, top],
        "--",
        color=RED,
        lw=1,
        label="the exclude list",
    )
    x = Scale(
        "Worst layers left in float", (-0.02 * counts[-1], 1.02 * max(counts[-1], 1)), whole=True
    )
    return Frame("Accuracy regained", x, Scale("KL (nats per token)", (0, top)))


PANELS = [[layer_map], [worst_layers, accuracy_regained]]
STUDY = Study("survey", Settings, run, PANELS, paths=("survey",), choices=choices, link=link)
