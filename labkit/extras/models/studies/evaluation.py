"""How far is each export from the float model, where does it depart, and which is nearest?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pandas import DataFrame

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing.spots import Opening
from labkit.explorer.records import stored_result
from labkit.explorer.result import Columns, Listing, Table, measure, percent_text
from labkit.explorer.study import Study, StudySettings, control
from labkit.extras.models.block_maps import size_text
from labkit.extras.models.evaluation import display
from labkit.extras.models.evaluation.comparison import Comparison, as_evaluated
from labkit.extras.models.evaluation.panels import Judged, panels_of
from labkit.extras.models.evaluation.result import PROMPT, Evaluation
from labkit.files.documents import dump_json

_LISTED = 100  # rows of a listing; the CSV has them all


class Settings(StudySettings):
    export: str = control(
        "", "Export", "Shows one export of a comparison alone", of_file=True, role="view"
    )
    suspect: str = control(
        "", "Open suspect", "Runs the model up to this layer, and shows what it does to its block",
        of_file=True, role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Rows(Table):
    by_name: Columns


@dataclass(frozen=True, eq=False, kw_only=True)
class Tabled(Judged):
    exports: Rows
    drift: Rows
    windows: Rows
    suspects: Rows
    tokens: int = measure("Tokens")
    float_perplexity: float = measure("Perplexity in float")


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluated(Tabled):
    """NaN stands for what needs a float model, or a second window."""

    kl: float = measure("KL", "nats/token", "lowest")
    kl_low: float = measure("KL's 95% interval, from", "nats/token")
    kl_high: float = measure("KL's 95% interval, to", "nats/token")
    top1: float = measure("Top-1 agreement", "%", "highest")
    perplexity: float = measure("Perplexity", best="lowest")
    size_bytes: int = measure("Size", "bytes")
    weight_only_share: float = measure("Weights in weight-only layers", "%")
    suspect_count: int = measure("Suspects")


@dataclass(frozen=True, eq=False, kw_only=True)
class Compared(Tabled):
    best: str = measure("Nearest the float model, beyond doubt")
    differences: Rows


def evaluated(context: Context) -> Evaluation | Comparison:
    """Return the evaluation or comparison that a view was given."""
    return stored_result(context, "evaluation", as_evaluated)


def exports_of(context: Context, label: str = "") -> list[Evaluation]:
    """Return the view's exports, or only the one with this label."""
    found = evaluated(context)
    exports = found.exports if isinstance(found, Comparison) else [found]
    if chosen := [each for each in exports if label in ("", each.checkpoint)]:
        return chosen
    labels = ", ".join(repr(each.checkpoint) for each in exports)
    raise LabError(f"There is no export {label!r} in this evaluation. Choose from {labels}.")


def holder_of(suspect: str, exports: Sequence[Evaluation]) -> Evaluation:
    """Return the first of the exports that has this suspect."""
    for export in exports:
        if any(each.name == suspect for each in export.suspects):
            return export
    raise LabError(f"{suspect!r} is not among the suspects, which each export's `suspects` lists.")


def run(context: Context, settings: Settings) -> Tabled:
    found, shown = evaluated(context), exports_of(context, settings.export)
    shared = _tables(shown) | {
        "origin": "; ".join(dict.fromkeys(each.origin for each in shown)),
        "data": _data(shown),
        "shown": shown,
        "opening": partial(_opening, context),
        "tokens": shown[0].tokens,
        "float_perplexity": _or_nan(shown[0].perplexity.get("float")),
    }
    if settings.suspect:
        holder = holder_of(settings.suspect, [*shown, *exports_of(context)])
        shared["openings"] = {"suspect": _opening(context, holder, settings.suspect)}
    if isinstance(found, Comparison) and len(shown) > 1:
        return _compared(found, shared)
    return _alone(shown[0], shared)


def _opening(context: Context, export: Evaluation, suspect: str) -> Opening:
    values = context.inputs | {"export": export.checkpoint, "layer": suspect}
    return Opening("suspect", values, inherits=False)


def _alone(export: Evaluation, shared: dict[str, Any]) -> Evaluated:
    low, high = export.kl_interval or (math.nan, math.nan)
    return Evaluated(
        **shared,
        title=f"Evaluation of {export.checkpoint}",
        summary="\n".join([f"{_figures(export)} {export.verdict}", *export.notes]),
        listings=(*_faults([export]), *_continuations([export]), *_passages([export], None)),
        deciding=[],
        kl=_or_nan(export.kl),
        kl_low=low,
        kl_high=high,
        top1=_or_nan(export.top1),
        perplexity=_or_nan(export.perplexity["quantized"]),
        size_bytes=export.size_bytes,
        weight_only_share=export.weight_only_share,
        suspect_count=len(export.suspects),
    )


def _compared(found: Comparison, shared: dict[str, Any]) -> Compared:
    exports, against = found.exports, found.exports[0].against
    own = {"Export": [each.checkpoint for each in exports]}
    own["Verdict"] = [" ".join([each.verdict, *display.as_meant_words(each)]) for each in exports]
    notes = [f"{each.checkpoint}: {note}" for each in exports for note in found.own_notes(each)]
    return Compared(
        **shared,
        title=f"{len(exports)} exports of {against}" if against else f"{len(exports)} exports",
        summary="\n".join([found.verdict, *found.notes, *notes]),
        listings=(
            *(_listing(*table) for table in display.captioned_tables(found)),
            Listing("Each export on its own", own),
            *_faults(exports),
            *_continuations(exports),
            *_passages(exports, 1),
        ),
        deciding=found.deciding,
        best=found.best or "none",
        differences=Rows(_columns(found.pairs.astype({"tokens_needed": float}))),
    )


def _or_nan(value: float | None) -> float:
    return math.nan if value is None else value


def _data(shown: Sequence[Evaluation]) -> str:
    first = shown[0]
    against = f"against {first.against}" if first.against else "with no float model"
    dtypes = " and ".join(dict.fromkeys(each.dtype for each in shown))
    text = "labkit's own text" if first.sources.reading.bundled else "your text"
    return f"{text}, {display.extent_of(first)}; served in {dtypes}, {against}"


def _figures(export: Evaluation) -> str:
    cost = f"{size_text(export.size_bytes)}, {percent_text(export.weight_only_share)} weight-only"
    return " ".join([f"{display.scores_of(export)}; {cost}.", *display.as_meant_words(export)])


def _tables(shown: Sequence[Evaluation]) -> dict[str, Any]:
    drift = [(each.checkpoint, *row) for each in shown for row in each.drift.items()]
    suspects = [(e.checkpoint, each.name, each.message) for e in shown for each in e.suspects]
    windows = []
    for each in shown:
        means, missing = each.windows, [math.nan] * len(each.windows.loss)
        columns = means.predictions, means.kl or missing, means.top1 or missing, means.loss
        rows = enumerate(zip(*columns, strict=True), 1)
        windows += [(each.checkpoint, number, *row) for number, row in rows]
    return {
        "exports": Rows(_columns(display.table_of(shown).reset_index())),
        "drift": Rows(_named(drift, "export", "block", "relative_error")),
        "windows": Rows(_named(windows, "export", "window", "predictions", "kl", "top1", "loss")),
        "suspects": Rows(_named(suspects, "export", "layer", "fault")),
    }


def _named(rows: Sequence[Sequence[Any]], *names: str) -> Columns:
    return {name: [row[at] for row in rows] for at, name in enumerate(names)}


def _columns(frame: DataFrame) -> Columns:
    return {str(name): column.tolist() for name, column in frame.items()}


def _listing(title: str, frame: DataFrame) -> Listing:
    return Listing(title, _columns(frame))


def _faults(shown: Sequence[Evaluation]) -> Iterator[Listing]:
    suspects = [(e.checkpoint, each.name, each.message) for e in shown for each in e.suspects]
    errors = [(each.checkpoint, error) for each in shown for error in each.audit_errors]
    for title, rows, names in (
        ("Suspects, worst first", suspects, ("Export", "Layer", "Fault")),
        ("Errors that the audit finds", errors, ("Export", "Error")),
    ):
        if len(rows) > _LISTED:
            title += f": the first {_LISTED} of {len(rows):,}"
        if rows:
            yield Listing(title, _named(rows[:_LISTED], *names))


def _continuations(shown: Sequence[Evaluation]) -> Iterator[Listing]:
    if (prompt := shown[0].prompt) is not None:
        rows = [(each.checkpoint, repr(each.generated)) for each in shown]
        columns = _named(rows, "Export", "Its words")
        yield Listing(f"What follows {prompt!r}", columns, private=prompt != PROMPT)


def _passages(shown: Sequence[Evaluation], most: int | None) -> Iterator[Listing]:
    """Yield each export's worst passages. The tokens at which the models differ stand out."""
    for export in shown:
        for passage in export.passages[:most]:
            caption, frame = display.passage_table(passage)
            marked = tuple(at for at, each in enumerate(passage.predictions) if not each.agrees)
            title = f"Where {export.checkpoint} departs most. {caption}"
            yield Listing(title, _columns(frame), marked, private=True)


def contents(context: Context, settings: Any) -> Iterator[str]:
    """Leave out what a stored copy may lack: the user's texts, and where things are."""
    skipped = {"sources", "passages", "prompt", "generated"}
    yield dump_json([each.model_dump(exclude=skipped) for each in exports_of(context)])


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    exports = exports_of(context)
    shown = [each for each in exports if each.checkpoint == settings.export] or exports
    suspects = dict.fromkeys(suspect.name for each in shown for suspect in each.suspects)
    return {"export": [each.checkpoint for each in exports], "suspect": list(suspects)}


STUDY = Study(
    "evaluation",
    Settings,
    run,
    [],
    more_panels=panels_of,
    paths=("evaluation",),
    choices=choices,
    contents=contents,
    stored=evaluated,
)
