"""Which plan is the smallest that meets a target, and what do its neighbours cost?"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades
from labkit.explorer.drawing.spots import Opening, Spots
from labkit.explorer.drawing.style import BLUE, GREEN, INK, ORANGE, PURPLE, RED
from labkit.explorer.records import folder_of, unwrapped
from labkit.explorer.result import Attachment, Result, Table, measure, percent_text
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.models.block_maps import grid_of, size_axis, size_text
from labkit.extras.models.layer_inputs import with_maker
from labkit.extras.models.plan import plan_files
from labkit.extras.models.tune_result import Tuned, as_tuned
from labkit.files.documents import dump_json
from labkit.quant.transforms import transform_words

_CHOSEN = -1
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, "#56B4E9", "#F0E442", RED)


class Settings(StudySettings):
    point: int = control(
        _CHOSEN, "Plan", "The plans tried, from the smallest; it starts on the chosen one",
        between=(_CHOSEN, 999), of_file=True, role="view", axis="Plan (number, from the smallest)",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class PlanPoints(Table):
    point: list[int]
    size_bytes: list[int]
    kl: list[float]
    estimated_kl: list[float]
    perplexity: list[float]
    float_share: list[float]
    smooth: list[float]


@dataclass(frozen=True, eq=False)
class GroupSchemes(Table):
    group: list[str]
    scheme: list[str]


@dataclass(frozen=True, eq=False)
class SchemeShares(Table):
    scheme: list[str]  # those of every point, so that each keeps its colour
    share: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Planned(Result):
    kl: float = measure("KL, from a full pass", best="lowest")
    estimated_kl: float = measure("KL, estimated")
    met: bool = measure("Meets the target")
    perplexity: float = measure("Perplexity")
    size_bytes: int = measure("Size", "bytes")
    float_share: float = measure("Weights in float", "%")
    smooth: float = measure("Smoothing")
    max_kl: float
    point: int
    chosen: int
    points: PlanPoints
    shares: SchemeShares
    groups: GroupSchemes
    opening: Callable[[str], Opening]  # of a group's worst layer


def _tuned(context: Context) -> Tuned:
    if "tuning" not in context.inputs:
        raise UnmetError("Give tuning: what labkit.tune returned, or its JSON.")
    given = context.inputs["tuning"]
    return context.cached(
        "tuning", None, lambda: as_tuned(unwrapped(given.value, "tuning"), folder_of(given))
    )


def run(context: Context, settings: Settings) -> Planned:
    tuned = _tuned(context)
    points, at = tuned.points, tuned.chosen if settings.point == _CHOSEN else settings.point
    if at >= len(points):
        raise LabError(f"point is {at}, but must lie in 0..{len(points) - 1}.")
    point = points[at]
    schemes = list(dict.fromkeys(label for each in points for label in each.shares))
    schemes.sort(key=lambda label: label == "float")
    words = transform_words(point.plan.transforms) or ["unsmoothed"]
    if point.plan.kv_cache:
        words.append("int8 KV cache")
    return Planned(
        title=", ".join([f"Plan {at}: {size_text(point.size_bytes)} at KL {point.kl:.3g}", *words]),
        summary=_summary(tuned, at),
        origin=tuned.origin,
        data=f"{tuned.label} in {tuned.dtype}, judged on {tuned.tokens:,} tokens",
        files={"yaml": Attachment(partial(_files, tuned, at))},
        remember={"point": at},
        kl=point.kl,
        estimated_kl=point.estimated_kl,
        met=point.kl <= tuned.max_kl,
        perplexity=point.perplexity,
        size_bytes=point.size_bytes,
        float_share=point.float_share,
        smooth=point.plan.smooth,
        max_kl=tuned.max_kl,
        point=at,
        chosen=tuned.chosen,
        points=PlanPoints(
            point=list(range(len(points))),
            size_bytes=[each.size_bytes for each in points],
            kl=[each.kl for each in points],
            estimated_kl=[each.estimated_kl for each in points],
            perplexity=[each.perplexity for each in points],
            float_share=[each.float_share for each in points],
            smooth=[each.plan.smooth for each in points],
        ),
        shares=SchemeShares(schemes, [point.shares.get(label, 0.0) for label in schemes]),
        groups=GroupSchemes(list(point.groups), list(point.groups.values())),
        opening=partial(_opening, context, at),
    )


def _opening(context: Context, at: int, group: str) -> Opening:
    def values() -> dict[str, Any]:
        return with_maker(_tuned(context).layer(group, at), context.inputs["tuning"], group, at)

    return Opening("matmul", lambda: context.cached("layer", (at, group), values), inherits=False)


def _files(tuned: Tuned, at: int, path: Path, inputs: bool) -> dict[Path, bytes]:
    plan = tuned.plan_at(at)
    return plan_files(plan if inputs or tuned.bundled else replace(plan, calibration=()), path)


def _summary(tuned: Tuned, at: int) -> str:
    point = tuned.points[at]
    verdict = "meets" if point.kl <= tuned.max_kl else "misses"
    chosen = "this plan" if at == tuned.chosen else f"plan {tuned.chosen}"
    text = (
        f"It {verdict} the target of {tuned.max_kl:g}. Tuning chose {chosen}.{tuned.advice} "
        f"A full pass on other text gives KL {point.kl:.3g}, "
        f"and {point.estimated_kl:.3g} was estimated on the calibration text. Perplexity "
        f"{tuned.float_perplexity:.2f} in float and {point.perplexity:.2f} quantized. It quantizes "
        f"{percent_text(1 - point.float_share)} of the weights, and takes "
        f"{point.size_bytes / tuned.float_bytes:.0%} of the float model's bytes."
    )
    if "w8a16" in point.shares:
        text += " Its w8a16 layers save memory, but multiply in 16 bits."
    if not tuned.bundled:
        text += " Its YAML brings your calibration texts only if you export with inputs."
    if tuned.notes:
        text += "\nOf the chosen plan: " + "\n".join(tuned.notes)
    return text


def contents(context: Context, settings: Settings) -> Iterator[str]:
    """Leave out what only says where the texts are, and what a figure does not show."""
    tuned = _tuned(context)
    skipped: dict[str, Any] = dict.fromkeys(
        ["calibration_sha256", "calibration_file", "bundled", "source"], True
    )
    skipped |= {"points": {"__all__": {"calibration_kl"}}}
    if tuned.calibration_sha256:  # the texts may or may not have been found
        skipped["calibration"] = True
    yield dump_json(tuned.model_dump(exclude=skipped))


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    return {"point": [str(at) for at in range(len(_tuned(context).points))]}


def kl_against_size(result: Planned, axes: Axes) -> Frame:
    table, at = result.points, result.point
    sizes, x = size_axis(table.size_bytes)
    limits = decades([*table.kl, result.max_kl])
    kl = np.clip(table.kl, *limits)
    plans = Spots(
        {"Plan": table.point, "Size": list(map(size_text, table.size_bytes)), "KL": table.kl},
        lambda point: Opening("tune", {"point": int(point)}),
        "show this plan",
    )
    marks.line(
        axes, sizes, kl, BLUE, marker="o", ms=4, lw=1, label="plans", clip_on=False, spots=plans
    )
    marks.level(axes, max(result.max_kl, limits[0]), GREEN, f"the target, {result.max_kl:g}")
    marks.star(axes, sizes[result.chosen], kl[result.chosen], ORANGE, "chosen")
    look: dict[str, Any] = {"ms": 13, "mew": 1.5, "mfc": "none", "clip_on": False}
    marks.dots(axes, sizes[at], kl[at], RED, label="this plan", spots=None, **look)
    y = Scale("KL (nats/token)", limits, log=True)
    return Frame("Accuracy against size, for each plan", x, y)


def _spots(result: Planned, groups: list[str], scheme: str) -> Spots:
    values = {"": groups, "Scheme": scheme}
    if scheme == "float":
        return Spots(values)
    return Spots(values, lambda at: result.opening(groups[at]), "open its worst layer")


def plan_map(result: Planned, axes: Axes) -> Frame:
    table, grid, colours = result.groups, grid_of(result.groups.group), cycle(_COLOURS)
    for scheme, share in zip(result.shares.scheme, result.shares.share, strict=True):
        colour = INK if scheme == "float" else next(colours)
        shown = [at for at in grid.cells if table.scheme[at] == scheme]
        if shown or share:
            cells, label = [grid.cells[at] for at in shown], f"{scheme}: {percent_text(share)}"
            spots = _spots(result, [table.group[at] for at in shown], scheme)
            marks.tiles(axes, cells, colour, label, spots)
    title = "The scheme of each fused group, with its share of the weights"
    return Frame(title + grid.left_out, grid.x, grid.y)


STUDY = Study(
    "tune",
    Settings,
    run,
    [[kl_against_size], [plan_map]],
    paths=("tuning",),
    choices=choices,
    contents=contents,
    document=lambda context, folder, inputs: _tuned(context).to_dict(folder, inputs),
)
