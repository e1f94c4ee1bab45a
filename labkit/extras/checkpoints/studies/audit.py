"""Where in an export did the audit find what, and how far did it look?"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Limits, Scale, named
from labkit.explorer.drawing.labels import Cells, Label, add_labels
from labkit.explorer.drawing.spots import Opening, Spots, X, Y, note
from labkit.explorer.drawing.style import BLUE, GREY, INK, ORANGE, PURPLE, RED
from labkit.explorer.drawing.text import shorten
from labkit.explorer.records import stored_result
from labkit.explorer.result import Listing, Result, Table, measure
from labkit.explorer.study import Study, StudySettings, control
from labkit.extras.checkpoints.census import block_of, kind_of
from labkit.extras.checkpoints.finding_map import Cell, FindingMap, map_findings
from labkit.extras.checkpoints.report import SEVERITIES, AuditReport, Finding, as_audit, layers_text
from labkit.files.documents import dump_json
from labkit.quant.server_rules import RELEASE

# Errors are filled and other findings hollow, and each has a shape of its own.
_LOOKS: list[dict[str, Any]] = [
    {"colour": RED, "marker": "X"},
    {"colour": PURPLE, "marker": "d", "mec": INK, "mew": 0.5},
    {"colour": ORANGE, "marker": "o", "mec": INK, "mew": 0.5},
    {"colour": INK, "marker": "^", "mfc": "white", "mew": 0.9},
    {"colour": BLUE, "marker": "s", "mfc": "white", "mew": 0.9},
]
_TILES = {
    "quantized": ("#BFDCEE", "quantized"),
    "float": ("#E4E4E4", "float"),
    "unread": (GREY, "not read"),
}
_POINTS, _MAP_POINTS = 7.5, 340  # the largest marker, and the width that a row of them shares
_INDENT = "\N{NO-BREAK SPACE}" * 6  # of a caption, which follows its marker
_SMALL = 0.6  # of a marker, where only some of a cell's layers have a finding


class Settings(StudySettings):
    fault: int = control(
        0, "Fault", "Show one fault alone, by its number in the list; 0 shows all",
        between=(0, 10**6), of_file=True, role="view", axis="Fault (number in the list)",
    )  # fmt: skip
    layer: str = control(
        "", "Open layer", "Opens this layer of the export in the checkpoint study",
        of_file=True, role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Findings(Table):
    fault: list[int]
    severity: list[str]
    effect: list[str | None]
    layer: list[str]
    block: list[int | None]
    kind: list[str]
    message: list[str]


@dataclass(frozen=True, eq=False)
class Faults(Table):
    fault: list[int]
    severity: list[str]
    effect: list[str | None]
    count: list[int]
    layer: list[str]  # the first, whose message this is
    message: list[str]


@dataclass(frozen=True, eq=False)
class Checks(Table):
    check: list[str]
    done: list[bool]


@dataclass(frozen=True, eq=False, kw_only=True)
class Audited(Result):
    errors: int = measure("Errors")
    warnings: int = measure("Warnings")
    notes: int = measure("Notes")
    loads: bool = measure("The server would load it")
    bytes_per_card: float = measure("Weights on each card", "bytes")
    chip: str
    dtype: str
    tp: int
    ep: bool
    fault: int
    findings: Findings
    faults: Faults
    checks: Checks
    map: FindingMap
    opening: Callable[[str], Opening]


def _audit(context: Context) -> AuditReport:
    return stored_result(context, "audit", lambda source, folder, _: as_audit(source, folder))


def _faults(context: Context) -> list[list[Finding]]:
    """Return the faults in the order of their numbers, the worst first."""

    def ranked() -> list[list[Finding]]:
        return sorted(_audit(context).faults, key=lambda fault: SEVERITIES.index(fault[0].label))

    return context.cached("faults", None, ranked)


def run(context: Context, settings: Settings) -> Audited:
    """Lay out an audit's findings, or those of one fault."""
    audit, faults = _audit(context), _faults(context)
    subject, counts = audit.subject, Counter(finding.severity for finding in audit)
    if settings.fault > len(faults):
        raise LabError(f"fault is {settings.fault}, but must lie in 0..{len(faults)}.")
    shown, otherwise = (faults[settings.fault - 1], "") if settings.fault else (audit, "no finding")
    errors = f"{counts['error']:,} error(s)" if counts["error"] else "no error found"
    return Audited(
        title=f"Audit for {_server(audit)}: {errors}",
        summary=_summary(audit, faults, settings.fault),
        origin=f"modelled from the rules of vllm-ascend {RELEASE}; no server or device was run",
        data=_label(audit),
        listings=(_listing(faults, settings.fault),) if faults else (),
        openings={"layer": _chosen(audit, settings.layer)} if settings.layer else {},
        errors=counts["error"],
        warnings=counts["warning"],
        notes=counts["note"],
        loads=audit.loads,
        bytes_per_card=math.nan if audit.bytes_per_card is None else audit.bytes_per_card,
        chip=subject.chip or "",
        dtype=subject.dtype or "",
        tp=subject.tp,
        ep=subject.ep,
        fault=settings.fault,
        findings=context.cached("findings", None, lambda: _finding_table(faults)),
        faults=_fault_table(faults),
        checks=Checks(
            check=[*audit.checked, *audit.not_checked],
            done=[True] * len(audit.checked) + [False] * len(audit.not_checked),
        ),
        map=context.cached(
            "map", settings.fault, partial(map_findings, subject.layers, shown, otherwise)
        ),
        opening=partial(_opening, audit),
    )


def _server(audit: AuditReport) -> str:
    subject = audit.subject
    target = f"{subject.chip} in {subject.dtype}" if subject.chip else "any chip and dtype"
    return f"{target}, tp {subject.tp}, ep {'on' if subject.ep else 'off'}"


def _label(audit: AuditReport) -> str:
    """Describe the export without its folder's name, as a figure may be shared."""
    label = " ".join(filter(None, ["a local", audit.subject.model_type, "export"]))
    quantized = [each for each in audit.subject.layers if each.state == "quantized"]
    count = sum(each.count * (len(each.blocks) or 1) for each in quantized)
    return f"{label} with {count:,} quantized layer(s)" if count else label


def _summary(audit: AuditReport, faults: list[list[Finding]], number: int) -> str:
    verdict = f"{audit.verdict} No server was run."
    if faults:
        number = number or 1
        fault = faults[number - 1]
        verdict += (
            f" Fault {number} of {len(faults):,}, in {layers_text(fault, 1)}: {fault[0].message}"
        )
    lines = [
        " ".join(verdict.splitlines()),
        f"Checked: {'. '.join(map(_sentence, audit.checked))}.",
        f"Not checked: {'. '.join(map(_sentence, audit.not_checked))}.",
    ]
    return "\n".join(lines)


def _sentence(phrase: str) -> str:
    return phrase[:1].upper() + phrase[1:].removesuffix(".")


def _listing(faults: list[list[Finding]], number: int) -> Listing:
    columns = {
        "Fault": [str(at) for at in range(1, len(faults) + 1)],
        "Severity": [fault[0].label for fault in faults],
        "Count": [f"{len(fault):,}" for fault in faults],
        "Layers": [layers_text(fault, 3) for fault in faults],
        "Cause and fix": [fault[0].message for fault in faults],
    }
    return Listing("Every fault", columns, marked=(number - 1,) if number else ())


def _finding_table(faults: list[list[Finding]]) -> Findings:
    found = [finding for fault in faults for finding in fault]
    return Findings(
        fault=[number for number, fault in enumerate(faults, 1) for _ in fault],
        severity=[finding.severity for finding in found],
        effect=[finding.effect for finding in found],
        layer=[finding.layer for finding in found],
        block=[block_of(finding.layer) for finding in found],
        kind=[kind_of(finding.layer) for finding in found],
        message=[finding.message for finding in found],
    )


def _fault_table(faults: list[list[Finding]]) -> Faults:
    firsts = [fault[0] for fault in faults]
    return Faults(
        fault=list(range(1, len(faults) + 1)),
        severity=[first.severity for first in firsts],
        effect=[first.effect for first in firsts],
        count=list(map(len, faults)),
        layer=[first.layer for first in firsts],
        message=[first.message for first in firsts],
    )


def _chosen(audit: AuditReport, layer: str) -> Opening:
    if not any(finding.layer == layer and finding.opens for finding in audit):
        raise LabError(f"The audit has no finding in a layer {layer!r} that can be run.")
    return _opening(audit, layer)


def _opening(audit: AuditReport, layer: str) -> Opening:
    def values() -> dict[str, Any]:
        if not audit.folder.is_dir():
            raise LabError("The export is no longer where it was audited. Audit it again.")
        served = {"chip": audit.subject.chip, "dtype": audit.subject.dtype}
        return {"folder": audit.folder, "layer": layer} | served

    return Opening("checkpoint", values, inherits=False)


def contents(context: Context, settings: Settings) -> Iterator[str]:
    """Yield what the audit says, without where its export is."""
    audit = _audit(context)
    yield dump_json([_server(audit), list(map(repr, audit)), audit.checked, audit.not_checked])


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    """Return the faults' numbers, and one layer of each block and kind that can be opened."""

    def menu() -> list[str]:
        layers = [finding.layer for finding in _audit(context) if finding.opens]
        firsts: dict[tuple[int | None, str], str] = {}
        for layer in layers:
            firsts.setdefault((block_of(layer), kind_of(layer)), layer)
        return list(firsts.values())

    numbers = [str(number) for number in range(len(_faults(context)) + 1)]
    return {"fault": numbers, "layer": context.cached("menu", None, menu)}


def _spots(result: Audited, cells: list[Cell]) -> Spots:
    worst = [cell.findings[0] for cell in cells]
    values = {
        "": [layers_text(cell.findings, 1) for cell in cells],
        "Cause and fix": [finding.message for finding in worst],
    }
    return Spots(
        values,
        lambda at: result.opening(worst[at].layer),
        "open this layer",
        can_open=[finding.opens for finding in worst],
    )


def findings_by_layer(result: Audited, axes: Axes) -> Frame:
    """Draw a tile for each block and kind of layer, with a marker for its worst finding."""
    found = result.map
    x = Scale("Block", (-0.5, len(found.blocks) - 0.5), whole=True)
    if not found.blocks:
        x = Scale(hidden=True)
    _draw_layers(axes, found)
    _draw_captions(axes, found, x.limits)
    for severity, look in zip(SEVERITIES, _LOOKS, strict=True):
        if cells := [cell for cell in found.cells if cell.findings[0].label == severity]:
            marks.dots(axes, [], [], label=severity, ms=_POINTS, spots=None, **look)
            _draw_markers(axes, cells, x.limits, look)
            spans = [x.limits if c.block is None else (c.block - 0.5, c.block + 0.5) for c in cells]
            rows = np.array([cell.row for cell in cells])
            boxes = np.transpose(spans), (rows - 0.5, rows + 0.5)
            note(axes, "boxes", *boxes, _spots(result, cells), severity)
    return Frame(_panel_title(result), x, named(shorten(row, 2.2) for row in found.rows))


def _draw_layers(axes: Axes, found: FindingMap) -> None:
    marked = {(cell.block, cell.row) for cell in found.cells}
    for state, (colour, label) in _TILES.items():
        if places := [place for place, each in found.states.items() if each == state]:
            marks.tiles(axes, places, colour, label, spots=None)
        if plain := [place for place in places if place not in marked]:
            blocks, rows = np.transpose(plain)
            spots = Spots({X: blocks, Y: rows, "Stored layers": label})
            note(
                axes, "boxes", (blocks - 0.5, blocks + 0.5), (rows - 0.5, rows + 0.5), spots, label
            )


def _draw_captions(axes: Axes, found: FindingMap, limits: Limits) -> None:
    """Write out the rows that have no block, on a band that hides the blocks' grid lines."""
    (low, high), count = limits, len(found.captions)
    axes.add_artist(Rectangle((low, -0.5), high - low, count, color="white", zorder=0.6))
    if found.blocks:
        marks.level(axes, count - 0.5, GREY, "")
    lines = [[Label(low, row, _INDENT + text)] for row, text in enumerate(found.captions)]
    add_labels(axes, Cells(lines))


def _draw_markers(axes: Axes, cells: list[Cell], limits: Limits, look: dict[str, Any]) -> None:
    low, high = limits
    size = min(_POINTS, _MAP_POINTS / (high - low))
    by_size: defaultdict[float, list[tuple[float, int]]] = defaultdict(list)
    for cell in cells:
        if cell.block is None:
            by_size[_POINTS].append((low + 0.02 * (high - low), cell.row))
        else:
            by_size[size if cell.is_whole else _SMALL * size].append((cell.block, cell.row))
    for points, places in by_size.items():
        x, y = np.transpose(places)
        marks.dots(axes, x, y, ms=points, spots=None, clip_on=False, **look)


def _panel_title(result: Audited) -> str:
    cells = result.map.cells
    if not cells:
        return "The layers that were audited, by block and kind: no finding"
    subject = f"Fault {result.fault}" if result.fault else "The worst finding"
    legend = "" if all(cell.is_whole for cell in cells) else " (small: in only some of its layers)"
    return f"{subject}, by block and kind of layer{legend}"


STUDY = Study(
    "audit", Settings, run, [[findings_by_layer]], paths=("audit",), tall=True,
    choices=choices, contents=contents, stored=_audit,
)  # fmt: skip
