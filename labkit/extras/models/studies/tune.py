"""Which plan is the smallest that meets a target, and how does it compare with an export?"""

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
from labkit.explorer.drawing.text import shorten
from labkit.explorer.records import stored_result
from labkit.explorer.result import Attachment, Result, Table, measure, percent_text
from labkit.explorer.study import Study, StudySettings, control
from labkit.extras.models.block_maps import grid_of, size_axis, size_text
from labkit.extras.models.export_points import ExportPoint
from labkit.extras.models.layer_inputs import with_maker
from labkit.extras.models.plan_yaml import plan_files
from labkit.extras.models.tune_result import Tuned, TunedPoint, as_tuned
from labkit.files.documents import dump_json
from labkit.quant.transforms import transform_words

_CHOSEN = -1
_COLOURS = (BLUE, ORANGE, GREEN, PURPLE, "#56B4E9", "#F0E442", RED)
_ANSWERS = {True: "yes", False: "no", None: "unknown"}
_FAR = 2  # a plan with this many times the KL of the target and of every export is only listed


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
    weight_only_share: list[float]
    rotates: list[bool]


@dataclass(frozen=True, eq=False)
class ExportPoints(Table):
    name: list[str]
    size_bytes: list[int]
    kl: list[float]
    weight_only_share: list[float]
    rotates: list[bool | None]
    same_text: list[bool]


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
    weight_only_share: float = measure("Weights in weight-only layers", "%")
    rotates: bool = measure("Rotated")
    float_share: float = measure("Weights in float", "%")
    smooth: float = measure("Smoothing")
    max_kl: float
    point: int
    chosen: int
    points: PlanPoints
    exports: ExportPoints
    shares: SchemeShares
    groups: GroupSchemes
    opening: Callable[[str], Opening]  # of a group's worst layer


def _tuned(context: Context) -> Tuned:
    return stored_result(context, "tuning", as_tuned)


def run(context: Context, settings: Settings) -> Planned:
    tuned = _tuned(context)
    points, at = tuned.points, tuned.chosen if settings.point == _CHOSEN else settings.point
    if at >= len(points):
        raise LabError(f"point is {at}, but must lie in 0..{len(points) - 1}.")
    point = points[at]
    schemes = list(dict.fromkeys(label for each in points for label in each.shares))
    schemes.sort(key=lambda label: label == "float")
    cost = f"{size_text(point.size_bytes)}, {percent_text(point.weight_only_share)} weight-only"
    rotation = "rotated" if _rotates(point) else "not rotated"
    return Planned(
        title=f"Plan {at}: KL {point.kl:.3g} at {cost}, {rotation}",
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
        weight_only_share=point.weight_only_share,
        rotates=_rotates(point),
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
            weight_only_share=[each.weight_only_share for each in points],
            rotates=[_rotates(each) for each in points],
        ),
        exports=ExportPoints(
            name=[each.name for each in tuned.exports],
            size_bytes=[each.size_bytes for each in tuned.exports],
            kl=[each.kl for each in tuned.exports],
            weight_only_share=[each.weight_only_share for each in tuned.exports],
            rotates=[each.rotated for each in tuned.exports],
            same_text=[each.same_text for each in tuned.exports],
        ),
        shares=SchemeShares(schemes, [point.shares.get(label, 0.0) for label in schemes]),
        groups=GroupSchemes(list(point.groups), list(point.groups.values())),
        opening=partial(_opening, context, at),
    )


def _rotates(point: TunedPoint) -> bool:
    return any(step.type == "quarot" for step in point.plan.pre_steps)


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
    text += f" It is {', '.join(transform_words(point.plan.transforms)) or 'unsmoothed'}."
    if point.plan.kv_cache:
        length = f", checked at {tuned.window:,} tokens" if tuned.window else ""
        text += f" Its KV cache is int8{length}."
    if point.weight_only_share:
        text += " Its weight-only layers save memory, but multiply in 16 bits."
    if not tuned.bundled:
        text += " Its YAML brings your calibration texts only if you export with inputs."
    if tuned.exports:
        text += "".join(f" {_export_summary(tuned, export)}" for export in tuned.exports)
        text += " An export's size also counts its scales."
    if tuned.notes:
        text += "\nNotes on the search and the chosen plan: " + "\n".join(tuned.notes)
    return text


def _export_summary(tuned: Tuned, export: ExportPoint) -> str:
    text = f'The export "{export.name}" has KL {export.kl:.3g}'
    if (export.origin, export.dtype) != (tuned.origin, tuned.dtype):
        text += f" in {export.dtype}, {export.origin},"
    if export.same_text:
        text += " on the plans' text."
    else:
        text += (
            f" on {export.tokens:,} tokens that are not known to be the plans', so do not compare "
            "them. Tune and evaluate with the same text, tokens and window."
        )
    return text + (" Its evaluation suspects a fault in it." if export.faulty else "")


def contents(context: Context, settings: Settings) -> Iterator[str]:
    """Leave out what only says where the texts are, and what a figure does not show."""
    tuned = _tuned(context)
    skipped: dict[str, Any] = dict.fromkeys(
        ["calibration_sha256", "calibration_file", "bundled", "source"], True
    )
    # Records hold a hash of this, so a key that stored tunings lack must not change it.
    skipped |= dict.fromkeys(["max_weight_only_share", "window", "judged_sha256"], True)
    skipped |= {"points": {"__all__": {"calibration_kl", "weight_only_share"}}}
    if not tuned.exports:
        skipped["exports"] = True
    if tuned.calibration_sha256:  # the texts may or may not have been found
        skipped["calibration"] = True
    shown = tuned.model_dump(exclude=skipped)
    for point in shown["points"]:
        if not point["plan"].get("pre_steps"):
            point["plan"].pop("pre_steps", None)
    yield dump_json(shown)


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    return {"point": [str(at) for at in range(len(_tuned(context).points))]}


def _export_names(exports: ExportPoints) -> list[str]:
    pairs = zip(exports.name, exports.same_text, strict=True)
    return [shorten(name, 1.2) + ("" if same else " (other text)") for name, same in pairs]


def _readout(table: PlanPoints | ExportPoints) -> dict[str, list[str]]:
    """Return the columns that plans and exports share, in words."""
    return {
        "KL": [f"{kl:.3g}" for kl in table.kl],
        "Size": list(map(size_text, table.size_bytes)),
        "Weight-only": list(map(percent_text, table.weight_only_share)),
        "Rotated": [_ANSWERS[rotates] for rotates in table.rotates],
    }


def _near_exports(result: Planned) -> PlanPoints:
    """Return the plans to draw. Far worse ones would squeeze the exports into a corner."""
    table, kept = result.points, (result.point, result.chosen)
    if not result.exports.name:
        return table
    most = _FAR * max(result.max_kl, *result.exports.kl)
    rows = [at for at in table.point if table.kl[at] <= most or at in kept]
    return PlanPoints(**{name: [column[at] for at in rows] for name, column in vars(table).items()})


def kl_against_size(result: Planned, axes: Axes) -> Frame:
    table, exports = _near_exports(result), result.exports
    count, at, chosen = len(table.point), *map(table.point.index, (result.point, result.chosen))
    sizes, x = size_axis(table.size_bytes + exports.size_bytes)
    limits = decades([*table.kl, *exports.kl, result.max_kl])
    kl = np.clip(table.kl + exports.kl, *limits)
    plans = Spots(
        {"Plan": table.point, **_readout(table)},
        lambda row: Opening("tune", {"point": table.point[int(row)]}),
        "show this plan",
    )
    look: dict[str, Any] = {"marker": "o", "ms": 4, "lw": 1, "clip_on": False, "spots": plans}
    marks.line(axes, sizes[:count], kl[:count], BLUE, **look)
    marks.level(axes, max(result.max_kl, limits[0]), GREEN, "target")
    marks.star(axes, sizes[chosen], kl[chosen], ORANGE, "chosen")
    hollow: dict[str, Any] = {"mew": 1.5, "mfc": "none", "clip_on": False}
    marks.dots(axes, sizes[at], kl[at], RED, label="shown", ms=13, spots=None, **hollow)
    for row, (name, marker) in enumerate(zip(_export_names(exports), cycle("sD^vPX"))):
        spot = Spots({"": name} | {key: words[row] for key, words in _readout(exports).items()})
        place = sizes[count + row], kl[count + row]
        marks.dots(axes, *place, INK, label=name, marker=marker, ms=7, spots=spot, **hollow)
    others = [(sizes[row], kl[row], str(n)) for row, n in enumerate(table.point) if row != at]
    marks.point_values(axes, others, below=True)
    subject = "near the exports" if exports.name else "by plan"
    return Frame(f"Error against size, {subject}", x, Scale("KL (nats/token)", limits, log=True))


def plan_list(result: Planned, axes: Axes) -> Frame:
    table, exports = result.points, result.exports
    names = [f"Plan {at}" for at in table.point]
    rows = [
        ("", *_readout(table)),
        *zip(names, *_readout(table).values(), strict=True),
        *zip(_export_names(exports), *_readout(exports).values(), strict=True),
    ]
    colours = [RED if at == result.point else BLUE for at in table.point]
    colours = [INK, *colours, *[INK] * len(exports.name)]
    marks.listing(axes, rows, (0, 0.26, 0.44, 0.64, 0.88), colours)
    return Frame("What each one costs")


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
    [[kl_against_size, plan_list]],
    # A comparison with exports needs the whole height.
    more_panels=lambda result: [] if result.exports.name else [[plan_map]],
    paths=("tuning",),
    choices=choices,
    contents=contents,
    stored=_tuned,
)
