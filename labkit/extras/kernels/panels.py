"""Show a comparison or a diagnosis: where tensors differ, by how much, and who lets it pass."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.operator import Stages
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero, next_round_number, number
from labkit.explorer.drawing.style import BLUE, GREEN, GREY, INK, RED
from labkit.explorer.result import Result, Table, measure
from labkit.extras.kernels.diagnosis.compare import Comparison, compare
from labkit.extras.kernels.diagnosis.diagnose import Diagnosis
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.files.digits import with_digits
from labkit.studies.core.layer import check_output_size
from labkit.studies.core.maps import PeakMap, peak_map

_EDGES = {"1": 1, "2": 2, "3 to 9": 3, "10 to 99": 10, "100 or more": 100, "NaN": torch.inf}
_LISTED, _RINGED = 8, 20


@dataclass(frozen=True, eq=False)
class Verdicts(Table):
    rule: list[str]
    passed: list[bool]
    detail: list[str]


@dataclass(frozen=True, eq=False)
class Distances(Table):
    distance: list[str]
    count: np.ndarray


@dataclass(frozen=True, eq=False)
class Worst(Table):
    place: list[str]
    observed: list[float]
    golden: list[float]
    distance: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Compared(Result):
    mismatches: int = measure("Values that differ", best="lowest")
    sqnr_db: float = measure("SQNR", "dB")
    rules_failed: int = measure("Pass rules that fail")
    largest_distance: float = measure("Largest distance")
    cosine: float
    unit: str
    warning: str
    rows: int
    columns: int
    verdicts: Verdicts
    distances: Distances
    worst: Worst
    map: PeakMap


def comparison_fields(found: Comparison, rows: Tensor | None = None) -> dict[str, Any]:
    """Return the fields of `Compared`. If only some rows are here, `rows` numbers them."""
    steps, places = found.steps, [list(mismatch.index) for mismatch in found.worst]
    if rows is not None:
        check_output_size(int(rows[-1]) + 1, steps[0].numel())
        steps = steps.new_zeros(int(rows[-1]) + 1, *steps.shape[1:]).index_copy_(0, rows, steps)
        places = [[int(rows[first]), *rest] for first, *rest in places]
    steps = torch.atleast_2d(steps).flatten(0, -2)
    at_least = [int((steps >= edge).sum()) for edge in _EDGES.values()]
    return {
        "mismatches": found.mismatches,
        "sqnr_db": found.sqnr_db,
        "rules_failed": sum(not verdict.passed for verdict in found.verdicts),
        "largest_distance": float(steps.max()),
        "cosine": found.cosine,
        "unit": found.unit,
        "warning": found.warning,
        "rows": steps.shape[0],
        "columns": steps.shape[1],
        "verdicts": Verdicts(
            rule=[verdict.rule for verdict in found.verdicts],
            passed=[verdict.passed for verdict in found.verdicts],
            detail=[verdict.detail for verdict in found.verdicts],
        ),
        "distances": Distances(list(_EDGES), -np.diff([*at_least, 0])),
        "worst": Worst(
            place=list(map(str, places)),
            observed=[mismatch.observed for mismatch in found.worst],
            golden=[mismatch.golden for mismatch in found.worst],
            distance=[mismatch.distance for mismatch in found.worst],
        ),
        "map": peak_map(steps, "largest_distance"),
    }


def difference_map(result: Compared, axes: Axes) -> Frame:
    peaks = result.map.peaks
    top = max(10, next_round_number(peaks[np.isfinite(peaks)].max(initial=0)))
    x, y = result.map.draw(axes, np.where(peaks > 0, peaks, np.nan))
    if np.count_nonzero(peaks) <= _RINGED:  # a lone cell is easy to miss
        marks.ring(axes, *result.map.where(np.flatnonzero(peaks)))
    colour = Scale(f"Distance ({result.unit})", (1, top), log=True)
    return Frame("Where they differ (white is equal)", x, y, colour)


def distance_counts(result: Compared, axes: Axes) -> Frame:
    counts = result.distances.count
    notes = [f"{count:,}" for count in counts]
    y = marks.bars(axes, result.distances.distance, counts, notes, [BLUE] * len(counts))
    x = Scale("Values", from_zero(counts, 5), whole=True)
    return Frame(f"How far apart, in {result.unit}", x, y)


def worst_list(result: Compared, axes: Axes) -> Frame:
    worst = result.worst
    lines = zip(worst.place, worst.observed, worst.golden, worst.distance, strict=True)
    rows = [(place, *(number(value, 6) for value in values)) for place, *values in lines]
    rows = [("Place", "Observed", "Golden", result.unit), *(rows[:_LISTED] or [("None.",)])]
    marks.listing(axes, rows, (0, 0.3, 0.57, 0.84), [GREY] + [INK] * _LISTED)
    return Frame("The worst places")


def verdict_list(result: Compared, axes: Axes) -> Frame:
    verdicts = result.verdicts
    words = ["pass" if passed else "FAIL" for passed in verdicts.passed]
    colours = [GREEN if passed else RED for passed in verdicts.passed]
    rows = list(zip(words, verdicts.rule, verdicts.detail, strict=True))
    marks.listing(axes, rows, (0, 0.1, 0.57), colours)
    return Frame("The vendors' pass rules")


PANELS = [[difference_map, distance_counts], [verdict_list, worst_list]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagnosed(Compared):
    causes: str = measure("Causes")
    matches: bool  # False too if the data cannot tell
    output: str  # the one that is shown


def headline(found: Diagnosis) -> str:
    """Say in one paragraph whether the output matches, and if not, why and what to do."""
    if found.matches is None:
        return f"Not shown to match: {found.verdict}"
    if found.matches:
        return f"It matches: {found.verdict}"
    causes = " or ".join(" + ".join(finding.causes) for finding in found.findings)
    best = found.findings[0]
    return f"Diagnosis: {causes}. {found.verdict} {best.evidence} {best.fix}"


def first_difference(trial: Trial, golden: Stages) -> tuple[str, Comparison]:
    """Compare the first output that differs with its golden, with packed codes decoded."""
    wrong = [name for name, mask in trial.misses(golden).items() if mask.any()]
    name = wrong[0] if wrong else next(iter(trial.observed))
    pair = [with_digits(trial.observed[name], trial.printed.get(f"observed.{name}")), golden[name]]
    if (fmt := trial.call.code_formats().get(name)) and fmt.bits == 4:
        dtype = torch.int8 if fmt.is_integer else torch.half
        pair = [trial.values(name, tensor).to(dtype) for tensor in pair]
    return name, compare(*pair)
