"""Which recipe gives this layer the least error for its bits, and which can the chip run?"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.backends.base import Backend
from labkit.data.tensors import read_dtype
from labkit.errors import LabError
from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, snapped
from labkit.explorer.study import Result, Study
from labkit.explorer.style import BLUE, GREY
from labkit.recipes import recipes
from labkit.recipes.core.layer import Options, Recipe
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control
from labkit.studies.core.formats import db_text
from labkit.studies.core.layer import LayerSettings, describe_transform, evaluate, operands


class Settings(LayerSettings):
    chip: ChipChoice = chip_control()


def run(context: Context, settings: Settings) -> Result:
    data, chosen = operands(context, settings), context.backend(settings.chip)
    options = Options(read_dtype(settings.dtype))

    def attempt(recipe: Recipe, backend: Backend) -> dict[str, Any]:
        row = {"sqnr_db": math.nan, "bits_per_weight": math.nan, "largest_cause": "", "refusal": ""}
        try:
            found = evaluate(context, data, settings, recipe, backend, options)
        except LabError as error:
            return row | {"refusal": str(error)}
        shares = found.budget.shares(data.counts)
        return row | {
            "sqnr_db": data.sqnr_db(found.budget.error),
            "bits_per_weight": found.layer.weight.bits_per_value,
            "largest_cause": max(shares, key=lambda name: shares[name]),
        }

    def row_on(recipe: Recipe, backend: Backend) -> dict[str, Any]:
        key = data.whole_x.key, data.preview, describe_transform(settings), backend.label
        row = context.cached(("row", recipe.name), key, lambda: attempt(recipe, backend), keep=4)
        return {"recipe": recipe.name, **row, "origin": backend.label}

    rows = []
    for recipe in recipes().values():
        row = row_on(recipe, chosen)
        if row["refusal"]:  # its place on the plot comes from a chip that runs it
            row = row_on(recipe, context.backend(recipe.home_chip)) | {"refusal": row["refusal"]}
        rows.append(row)
    usable = sorted((row for row in rows if not row["refusal"]), key=lambda row: -row["sqnr_db"])
    refused = [row["recipe"] for row in rows if row["refusal"]]
    summary = f"{chosen.chip.name} runs none of them: {rows[0]['refusal']}"
    if usable:
        summary = (
            f"The most accurate on {chosen.chip.name} is {usable[0]['recipe']} "
            f"({db_text(usable[0]['sqnr_db'])})."
        )
        summary += f" Greyed out, since it refuses them: {', '.join(refused)}." * bool(refused)
    return Result(
        f"Every recipe's error ({describe_transform(settings)})",
        summary,
        chosen.label + "; grey recipes are modelled as a chip that runs them" * bool(refused),
        data.label,
        {f"{row['recipe']}_sqnr_db": row["sqnr_db"] for row in usable},
        {"recipes": {column: [row[column] for row in rows] for column in rows[0]}},
        data.preview,
    )


def _look(result: Result) -> tuple[list[str], tuple[float, float]]:
    table = result.tables["recipes"]
    colours = [GREY if refusal else BLUE for refusal in table["refusal"]]
    return colours, snapped(np.clip(table["sqnr_db"], 0, 99), 20, least=(0, 59))


def error_against_bits(result: Result, axes: Axes) -> Frame:
    table, (colours, limits) = result.tables["recipes"], _look(result)
    bits = table["bits_per_weight"]
    x = Scale(
        "Bits per weight, scales included",
        (3, snapped(np.multiply(bits, 1.45), 2, least=(0, 11))[1]),
    )
    frame = Frame("Error against bits per weight", x, Scale("SQNR (dB)", limits))
    marks.labelled_points(axes, bits, table["sqnr_db"], table["recipe"], colours, frame)
    return frame


def causes(result: Result, axes: Axes) -> Frame:
    table, (colours, limits) = result.tables["recipes"], _look(result)
    notes = [
        f"{value:.1f}, {cause.replace('activation', 'x')}" if cause else "no chip takes this layer"
        for value, cause in zip(table["sqnr_db"], table["largest_cause"], strict=True)
    ]
    y = marks.bars(axes, table["recipe"], table["sqnr_db"], notes, colours, limits)
    return Frame("SQNR and the largest cause of error", Scale("SQNR (dB)", limits), y)


STUDY = Study("recipes", Settings, run, [[error_against_bits, causes]], TENSORS)
