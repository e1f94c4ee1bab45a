"""Sort an audit's findings into a map, with a column for each block and a row for each kind."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from labkit.extras.checkpoints.census import (
    FILES,
    OUTSIDE,
    LayerCount,
    State,
    block_of,
    kind_of,
)
from labkit.extras.checkpoints.report import SEVERITIES, Finding, layers_text

MAX_ROWS = 19  # DeepSeek V3 has 16 kinds of layer in its blocks
_SHORT = 24  # characters, of names that fit a caption in pairs
_OTHERS = "other layers"
_STATES: tuple[State, ...] = ("float", "quantized", "unread")  # a cell shows the last that it has


@dataclass(frozen=True, eq=False)
class Cell:
    """The findings that share a place on the map, the worst first."""

    block: int | None
    row: int
    findings: list[Finding]
    is_whole: bool = True  # each of its layers has one, and not only some experts


@dataclass(frozen=True, eq=False)
class FindingMap:
    """The first rows are for files and for what is outside the blocks, and have `captions`."""

    rows: list[str]
    captions: list[str]
    blocks: range
    states: dict[tuple[int, int], State]  # of the stored layers, by block and row
    cells: list[Cell]


def map_findings(
    layers: Sequence[LayerCount], findings: Iterable[Finding], otherwise: str
) -> FindingMap:
    """Place the findings among the audited layers. A row with none has the caption `otherwise`."""
    places: defaultdict[tuple[int | None, str], list[Finding]] = defaultdict(list)
    for finding in sorted(
        findings, key=lambda each: (SEVERITIES.index(each.label), not each.opens)
    ):
        kind = kind_of(finding.layer)
        places[None if kind == FILES else block_of(finding.layer), kind].append(finding)
    rows, captions, cells = _rows_without_blocks(layers, places, otherwise)
    in_blocks = {(block, kind): places[block, kind] for block, kind in places if block is not None}
    stored = [each for each in layers if each.blocks]
    kinds = [*(kind for _, kind in in_blocks), *(each.kind for each in stored)]
    names = _row_names(kinds, MAX_ROWS - len(rows))
    rows += sorted(set(names.values()), key=lambda name: (name == _OTHERS, name))
    row_of = {kind: rows.index(name) for kind, name in names.items()}

    states: dict[tuple[int, int], State] = {}
    counts: Counter[tuple[int, int]] = Counter()
    for each in sorted(stored, key=lambda each: _STATES.index(each.state)):
        for block in each.blocks:
            states[block, row_of[each.kind]] = each.state
            counts[block, row_of[each.kind]] += each.count
    merged: defaultdict[tuple[int, int], list[Finding]] = defaultdict(list)
    for (block, kind), found in in_blocks.items():  # in which the worst comes first
        merged[block, row_of[kind]] += found
    for place, found in merged.items():
        worst = {each.layer for each in found if each.label == found[0].label}
        cells.append(Cell(*place, found, len(worst) >= counts[place]))
    last = max((block for block, _ in [*states, *merged]), default=-1)
    return FindingMap(rows, captions, range(last + 1), states, cells)


def _rows_without_blocks(
    layers: Sequence[LayerCount],
    places: dict[tuple[int | None, str], list[Finding]],
    otherwise: str,
) -> tuple[list[str], list[str], list[Cell]]:
    """Return the names, captions and cells of the first rows: one for each severity found."""
    rows: list[str] = []
    captions, cells = [], []
    for kind in (FILES, OUTSIDE):
        found = places.get((None, kind), [])
        for label in dict.fromkeys(finding.label for finding in found):
            alike = [finding for finding in found if finding.label == label]
            cells.append(Cell(None, len(rows), alike))
            rows.append(kind)
            captions.append(layers_text(alike, 1 if len(alike[0].layer) > _SHORT else 2))
        if not found:
            rows.append(kind)
            captions.append(otherwise if kind == FILES else _outside_caption(layers, otherwise))
    return rows, captions, cells


def _outside_caption(layers: Sequence[LayerCount], otherwise: str) -> str:
    states = {each.state for each in layers if each.kind == OUTSIDE}
    if not states:
        return "no layer was read"
    return "not all was read" if "unread" in states else otherwise


def _row_names(kinds: Iterable[str], most: int) -> dict[str, str]:
    """Return the row of each kind. If there are too many, those named last share one."""
    distinct = list(dict.fromkeys(kinds))
    kept = distinct if len(distinct) <= most else distinct[: most - 1]
    return dict.fromkeys(distinct, _OTHERS) | {kind: kind for kind in kept}
