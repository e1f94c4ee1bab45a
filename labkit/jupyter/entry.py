"""labkit.explore, labkit.sweep and labkit.report."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.explorer.drawing.style import DRAWING
from labkit.explorer.exports.files import write_report
from labkit.explorer.view import View
from labkit.explorer.widgets.explorer import Explorer, view_of
from labkit.explorer.widgets.lifetime import tie_to_cell
from labkit.progress import reporting_shares
from labkit.studies import study_named


def explore(study: str, /, **values: Any) -> Explorer:
    """Open a study with sliders: "error", "scales", "channels", "matmul", "recipes" and more.

    Keywords are its settings and inputs. x [..., K] and weight [N, K] may be torch tensors,
    NumPy arrays or paths; with neither, it uses a bundled layer of SmolLM2-135M.
    """
    return _open(_open_view(study, values))


def sweep(study: str, /, over: Mapping[str, Iterable[Any]], **values: Any) -> Explorer:
    """Run a study at each value of one or two settings, such as over={"smooth": [0, 0.5, 1]}.

    Other keywords are as for `explore`, and the result shows and exports as an explorer does.
    """
    view = _open_view(study, values)
    view.sweep(over or {})
    return _open(view)


def report(explorers: Explorer | Iterable[Explorer], path: str | os.PathLike[str]) -> Path:
    """Write explorers and sweeps, as they stand now, to one .html file that opens offline."""
    views = list(map(view_of, explorers if isinstance(explorers, Iterable) else [explorers]))
    if not views:
        raise LabError(
            "The report would be empty. Pass what labkit.explore or labkit.sweep returns."
        )
    with DRAWING:
        return write_report(views, Path(path))


def _open(view: View) -> Explorer:
    with reporting_shares(view.study.name) as progress:
        view.context = replace(view.context, progress=progress)
        explorer = Explorer(view, _open_view)
    tie_to_cell(explorer)
    return explorer


def _open_view(study: str, values: dict[str, Any]) -> View:
    return View(study_named(study), **values)
