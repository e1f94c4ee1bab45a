"""Which layers of a model do the damage, and how much does leaving them in float regain?"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, from_zero, number
from labkit.explorer.drawing.spots import Opening, Spots
from labkit.explorer.drawing.style import BLUE, GREY, RED
from labkit.explorer.drawing.text import shorten
from labkit.explorer.records import stored_result
from labkit.explorer.result import Attachment, Result, Table, db_text, measure, percent_text
from labkit.explorer.study import Study, StudySettings, control
from labkit.extras.models.block_maps import grid_of, place, size_unit
from labkit.extras.models.layer_inputs import with_maker
from labkit.extras.models.survey_result import Survey, as_survey
from labkit.files.documents import dump_json
from labkit.files.writing import SEAL
from labkit.quant.transforms import transform_words, transforms_from

_WORST = 8
_MOST = 128  # groups in the exclude list
_MENU_LAYERS = 4  # of one group; a block may have hundreds of experts
_HARM_RANGE = 1000  # of the map's colours


class Settings(StudySettings):
    exclude: int = control(
        4, "In float", "How many groups the YAML lists, from the top of the ranking",
        between=(0, _MOST), axis="Groups kept in float (count)",
    )  # fmt: skip
    map: Literal["ranking", "sqnr", "median-token"] = control(
        "ranking", "Map", "Colour by what ranks the groups, by SQNR, or by the median token's SQNR",
        role="view",
    )  # fmt: skip
    layer: str = control(
        "", "Open layer", "Runs the model up to this layer, and opens it in matmul",
        of_file=True, role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class RankedGroups(Table):
    """In the order of the ranking. NaN stands for what the survey does not hold."""

    group: list[str]
    layers: list[int]
    estimated_kl: list[float]
    share: list[float]
    sqnr_db: list[float]  # the lowest among its layers
    median_token_sqnr_db: list[float]  # likewise
    in_float: list[bool]


@dataclass(frozen=True, eq=False)
class LayerScores(Table):
    layer: list[str]  # lowest SQNR first
    sqnr_db: list[float]
    median_token_sqnr_db: list[float | None]
    block: list[int]
    projection: list[str]
    in_float: list[bool]


@dataclass(frozen=True, eq=False)
class Fallback(Table):
    groups_in_float: list[int]
    layers_in_float: list[int]
    kl: list[float]
    perplexity: list[float | None]
    size_bytes: list[int | None]


@dataclass(frozen=True, eq=False, kw_only=True)
class Surveyed(Result):
    harm_left: float = measure("Estimated KL outside the exclude list", best="lowest")
    worst_left_sqnr_db: float = measure("The lowest SQNR still quantized", "dB", "highest")
    groups_in_float: int = measure("Groups in float")
    layers_in_float: int = measure("Layers in float")
    perplexity_float: float = measure("Perplexity in float")
    perplexity_quantized: float = measure("Perplexity as surveyed")
    kl: float = measure("KL as surveyed")
    estimated_kl: float = measure("KL on the calibration text, estimated")
    calibration_kl: float = measure("KL on the calibration text, from a full pass")
    quantized_share: float = measure("Weights quantized", "%")
    ranked_by: Literal["harm", "sqnr"]
    map: str
    layer: str
    layer_group: str
    groups: RankedGroups
    layers: LayerScores
    fallback: Fallback
    to_open: list[str]  # of each group: the layer that a click opens, if there is one
    opening: Callable[[str], Opening]


def _survey(context: Context) -> Survey:
    return stored_result(context, "survey", as_survey)


def _ranked(context: Context) -> dict[str, list[str]]:
    return {group.name: group.layers for group in _survey(context).ranking}


def run(context: Context, settings: Settings) -> Surveyed:
    survey, ranked = _survey(context), _ranked(context)
    sqnr_db, spared = survey.sqnr_db, set(survey.exclude(settings.exclude))
    if settings.layer and settings.layer not in sqnr_db:
        raise LabError(f"The survey has no layer {settings.layer!r}. Its `sqnr_db` lists them.")
    groups = _groups(survey, ranked, spared)
    places = context.cached("places", None, lambda: [place(name) for name in sqnr_db])
    quantized = [not in_float for in_float in groups.in_float]
    harm_left = float(np.sum(groups.estimated_kl, where=quantized)) + (survey.kv_cache_kl or 0)
    return Surveyed(
        title=_title(survey),
        summary=_summary(survey, groups, settings.layer),
        origin=survey.origin,
        data=f"{survey.label}, judged on {survey.tokens:,} tokens",
        files={"yaml": Attachment(partial(_yaml, survey, settings.exclude))},
        remember={"exclude": min(settings.exclude, _most(survey))},
        openings={"layer": _opening(context, settings.layer)} if settings.layer else {},
        harm_left=harm_left,
        worst_left_sqnr_db=min(
            (v for k, v in sqnr_db.items() if k not in spared), default=math.inf
        ),
        groups_in_float=sum(groups.in_float),
        layers_in_float=len(spared),
        perplexity_float=survey.perplexity["float"],
        perplexity_quantized=survey.perplexity["quantized"],
        kl=survey.kl,
        estimated_kl=_or_nan(survey.estimated_kl),
        calibration_kl=_or_nan(survey.calibration_kl),
        quantized_share=_or_nan(survey.quantized_share),
        ranked_by=survey.ranked_by,
        map=twins(context, settings)["map"].get(settings.map, settings.map),
        layer=settings.layer,
        layer_group=next((name for name in ranked if settings.layer in ranked[name]), ""),
        groups=groups,
        layers=LayerScores(
            layer=list(sqnr_db),
            sqnr_db=list(sqnr_db.values()),
            median_token_sqnr_db=list(survey.median_token_sqnr_db.values()),
            block=[block for block, _ in places],
            projection=[projection for _, projection in places],
            in_float=[name in spared for name in sqnr_db],
        ),
        fallback=_fallback(survey, groups),
        to_open=[_to_open(names, sqnr_db, settings.layer) for names in ranked.values()],
        opening=partial(_opening, context),
    )


def _to_open(names: list[str], sqnr_db: Mapping[str, float], chosen: str) -> str:
    """Return the chosen layer if this group has it, and else the one of lowest SQNR."""
    measured = (name for name in names if name in sqnr_db)
    return chosen if chosen in names else min(measured, key=sqnr_db.__getitem__, default="")


def _opening(context: Context, layer: str) -> Opening:
    def values() -> dict[str, Any]:
        return with_maker(_survey(context).layer(layer), context.inputs["survey"], layer)

    return Opening("matmul", lambda: context.cached("layer", layer, values), inherits=False)


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _most(survey: Survey) -> int:
    """Return the count past which the exclude list grows no more."""
    last = survey.ranking[-1].listed_from if survey.ranking else None
    return min(last or len(survey.ranking), _MOST)


def _yaml(survey: Survey, count: int, path: Path, inputs: bool) -> dict[Path, bytes]:
    return {path: f"{survey.exclude_yaml(count)}# {SEAL}\n".encode()}


def _groups(survey: Survey, ranked: dict[str, list[str]], spared: set[str]) -> RankedGroups:
    def lowest(values: Mapping[str, float | None]) -> list[float]:
        # An expert that no token reached has no value.
        known = ([v for v in map(values.get, names) if v is not None] for names in ranked.values())
        return [min(found, default=math.nan) for found in known]

    kl = [group.kl for group in survey.ranking]
    return RankedGroups(
        group=list(ranked),
        layers=[len(names) for names in ranked.values()],
        estimated_kl=kl,
        share=[part / (survey.estimated_kl or 1) for part in kl],
        sqnr_db=lowest(survey.sqnr_db),
        median_token_sqnr_db=lowest(survey.median_token_sqnr_db),
        in_float=[names[0] in spared for names in ranked.values()],
    )


def _fallback(survey: Survey, groups: RankedGroups) -> Fallback:
    layers = [point.layers_in_float for point in survey.curve]
    return Fallback(
        groups_in_float=np.cumsum(groups.layers).searchsorted(layers, "right").tolist(),
        layers_in_float=layers,
        kl=[point.kl for point in survey.curve],
        perplexity=[point.perplexity for point in survey.curve],
        size_bytes=[point.size_bytes for point in survey.curve],
    )


def _title(survey: Survey) -> str:
    settings = survey.settings
    words = [*map(str, settings.get("pre_steps", [])), *transform_words(transforms_from(settings))]
    if settings.get("asymmetric") and "static" in settings["recipe"]:
        words.append("asymmetric")
    if settings.get("kv_cache"):
        words.append("int8 KV cache")
    return ", ".join([f"Survey of {settings.get('recipe')}", *words])


def _summary(survey: Survey, groups: RankedGroups, layer: str) -> str:
    spared = np.array(groups.in_float, dtype=bool)
    listed = (
        f"The exclude list has {spared.sum():,} of {len(spared):,} groups, which is "
        f"{sum(np.compress(spared, groups.layers)):,} of {sum(groups.layers):,} layers"
    )
    if math.isfinite(sum(groups.share)):
        listed += (
            f", with {percent_text(float(np.sum(groups.share, where=spared)))} of the estimate"
        )
    listed += "."
    if survey.in_float:
        listed += f" It also has the layers that were left in float: {len(survey.in_float):,}."
    if survey.kv_cache_kl is not None:
        listed += (
            f" The KV cache has {percent_text(survey.kv_cache_kl / (survey.estimated_kl or 1))}."
        )
    lines = [survey.summary, listed, *survey.notes]
    if layer:
        words = f"{layer} has an SQNR of {db_text(survey.sqnr_db[layer])}"
        if (median := survey.median_token_sqnr_db[layer]) is not None:
            words += f", and its median token {db_text(median)}"
        if survey.inputs is None:
            words += ". This survey was stored without its tokens, so the layer cannot open"
        lines.append(f"{words}.")
    return "\n".join(lines)


def contents(context: Context, settings: Settings) -> Iterator[str]:
    survey = _survey(context)
    yield dump_json([survey.model, survey.settings, survey.kl, survey.sqnr_db])
    estimated = [group for group in survey.ranking if not math.isnan(group.kl)]
    if estimated:
        yield dump_json([group.model_dump(exclude_none=True) for group in estimated])


def twins(context: Context, settings: Settings) -> dict[str, dict[str, str]]:
    by_sqnr = "survey" in context.inputs and _survey(context).ranked_by == "sqnr"
    return {"map": {"sqnr": "ranking", "median-token": "ranking"} if by_sqnr else {}}


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    def menu() -> list[str]:
        sqnr_db, found = _survey(context).sqnr_db, []
        for names in _ranked(context).values():
            measured = [name for name in names if name in sqnr_db]
            found += sorted(measured, key=sqnr_db.__getitem__)[:_MENU_LAYERS]
        return found

    counts = [str(count) for count in range(_most(_survey(context)) + 1)]
    return {"exclude": counts, "layer": context.cached("menu", None, menu)}


def _spots(result: Surveyed, groups: np.ndarray) -> Spots:
    """Describe a mark whose spots are these groups, by rank. A map's empty cells have -1."""
    table = result.groups

    def column(values: Iterable[Any], words: Callable[[Any], str]) -> np.ndarray:
        texts = ["" if _is_nan(value) else words(value) for value in values]
        return np.array([*texts, ""])[groups]

    def values() -> dict[str, np.ndarray]:
        lines = {
            "": column(table.group, str),
            "Share of the estimated KL": column(table.share, percent_text),
            "Lowest SQNR": column(table.sqnr_db, db_text),
            "Median token": column(table.median_token_sqnr_db, db_text),
            "Layer": column(result.to_open, str),
        }
        return {name: texts for name, texts in lines.items() if (texts != "").any()}

    return Spots(
        values,
        lambda *at: result.opening(result.to_open[groups[at]]),
        "open this layer",
        can_open=np.array([*map(bool, result.to_open), False])[groups],
    )


def group_map(result: Surveyed, axes: Axes) -> Frame:
    table, grid = result.groups, grid_of(result.groups.group)
    if result.map == "ranking" and result.ranked_by == "harm":
        values = 100 * np.array(table.share)
        top = float(values[np.isfinite(values)].max(initial=0)) or 100
        title = "Harm of each fused group (bright is worse)"
        colour = Scale("Share of the KL (%)", (top / _HARM_RANGE, top), log=True)
    else:
        median = result.map == "median-token"
        values = np.array(table.median_token_sqnr_db if median else table.sqnr_db)
        what = "median-token SQNR" if median else "SQNR"
        title = f"Lowest {what} among each group's layers (dark is worse)"
        colour = Scale("SQNR (dB)", fitted(values, span=2))
    groups = np.full((len(grid.y.names) or 1, math.ceil(grid.x.limits[1])), -1)
    for at, (block, row) in grid.cells.items():
        groups[row, block] = at
    cells = np.append(values, np.nan)[groups]
    marks.heat_map(axes, cells, grid.x.limits, grid.y.limits, _spots(result, groups))
    spared = [cell for at, cell in grid.cells.items() if table.in_float[at]]
    x, y = np.reshape(spared, (-1, 2)).T
    marks.dots(axes, x, y, RED, mew=1.1, mfc="white", ms=4, label="in the exclude list", spots=None)
    for at, cell in grid.cells.items():
        if table.group[at] == result.layer_group:
            look: dict[str, Any] = {"mew": 1.3, "mfc": "none", "ms": 10, "marker": "s"}
            marks.dots(axes, *cell, RED, label="opened", spots=None, **look)
    return Frame(title + grid.left_out, grid.x, grid.y, colour)


def worst_groups(result: Surveyed, axes: Axes) -> Frame:
    table = result.groups
    names = [shorten("{}.{}".format(*place(name)), 2.2) for name in table.group[:_WORST]]
    colours = [RED if spared else BLUE for spared in table.in_float[:_WORST]]
    spots = _spots(result, np.arange(len(names)))
    if result.ranked_by == "sqnr":
        values = table.sqnr_db[:_WORST]
        y = marks.bars(axes, names, values, list(map(db_text, values)), colours, spots)
        x = Scale("Lowest SQNR among its layers (dB)", from_zero(values))
        return Frame("The groups of lowest SQNR (red: in the exclude list)", x, y)
    values = [100 * share for share in table.share[:_WORST]]
    notes = [_bar_note(table, at) for at in range(len(values))]
    y = marks.bars(axes, names, values, notes, colours, spots)
    title = "The most harmful groups, with their lowest SQNRs (red: in the exclude list)"
    return Frame(title, Scale("Share of the estimated KL (%)", from_zero(values)), y)


def _bar_note(table: RankedGroups, at: int) -> str:
    sqnr, median = table.sqnr_db[at], table.median_token_sqnr_db[at]
    share = percent_text(table.share[at])
    if math.isnan(sqnr):
        return share
    return f"{share};  SQNR {db_text(sqnr)}, median token {db_text(median)}"


def _steps(counts: list[int]) -> Scale:
    """The counts double, so they stand at equal steps."""
    return Scale("Groups in float", (-0.5, len(counts) - 0.5), names=tuple(map(str, counts)))


def kl_regained(result: Surveyed, axes: Axes) -> Frame:
    counts, kl = result.fallback.groups_in_float, result.fallback.kl
    steps = np.arange(len(counts))
    look: dict[str, Any] = {"marker": "o", "ms": 4, "clip_on": False}
    marks.line(axes, steps, kl, BLUE, label="on the start of the text", **look)
    listed = np.interp(result.groups_in_float, counts, steps)
    marks.dots(
        axes, listed, 0, RED, marker="^", ms=9, clip_on=False, label="exclude list", spots=None
    )
    marks.point_values(axes, ((step, value, number(value, 2)) for step, value in enumerate(kl)))
    y = Scale("KL (nats/token)", from_zero(1.15 * np.array(kl)))
    return Frame("KL with the worst groups in float", _steps(counts), y)


def perplexity_regained(result: Surveyed, axes: Axes) -> Frame:
    table, title = result.fallback, "Perplexity and size, at the same points"
    sizes = [size for size in table.size_bytes if size is not None]
    if not sizes:
        marks.listing(axes, [["This survey was stored without them."]], [0], [GREY])
        return Frame(title)
    (unit, name), values = size_unit(max(sizes)), np.array(table.perplexity, dtype=float)
    steps, label = np.arange(len(sizes)), f"labelled with the model's size in {name}"
    marks.line(axes, steps, values, BLUE, marker="o", ms=4, label=label, clip_on=False)
    texts = [number(size / unit, 3) for size in sizes]
    marks.point_values(axes, zip(steps, values, texts, strict=True))
    y = Scale("Perplexity", fitted(values, headroom=0.2, footroom=0.2))
    return Frame(title, _steps(table.groups_in_float), y)


PANELS = [[group_map], [worst_groups], [kl_regained, perplexity_regained]]
STUDY = Study(
    "survey",
    Settings,
    run,
    PANELS,
    paths=("survey",),
    choices=choices,
    twins=twins,
    contents=contents,
    stored=_survey,
)
