"""labkit.report: explorers, results and the user's own figures and words, on one page."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from labkit.errors import LabError
from labkit.explorer.drawing.style import DRAWING
from labkit.explorer.exports import write_report
from labkit.explorer.view import View
from labkit.explorer.widgets.explorer import Explorer, view_of
from labkit.jupyter.results import STUDIES, Explorable
from labkit.studies import study_named

Part = Explorer | Explorable | Figure | str


def report(
    explorers: Part | Iterable[Part], path: str | os.PathLike[str], inputs: bool = False
) -> Path:
    """Write explorers and sweeps, as they stand now, to one .html file that opens offline.

    Surveys, tunings, audits and evaluations may stand among them as they are, and so may your own
    matplotlib figures and paragraphs of plain text. Passages of your texts need `inputs`.
    """
    is_list = isinstance(explorers, Iterable) and not isinstance(explorers, str | Explorable)
    listed: Any = explorers if is_list else [explorers]
    parts = [_shown(part) for part in listed]
    if not parts:
        raise LabError(
            "The report would be empty. Pass what labkit.explore or labkit.sweep returns."
        )
    with DRAWING:
        return write_report(parts, Path(path), inputs)


def _shown(part: Part) -> View | Figure | str:
    if isinstance(part, Figure | str):
        return part
    if isinstance(part, Explorable):
        study = study_named(STUDIES[part.kind])
        return View(study, **{study.paths[0]: part})
    return view_of(part, "Besides results, matplotlib figures and text, a report")
