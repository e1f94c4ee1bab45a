"""labkit.explore and labkit.sweep."""

import copy
import traceback
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.view import View
from labkit.explorer.widgets.explorer import Explorer, tie_to_cell, view_of
from labkit.progress import reporting_shares
from labkit.studies import study_named


def explore(study: str, /, *, pinned: Explorer | None = None, **values: Any) -> Explorer:
    """Open a study with sliders: "error", "scales", "channels", "matmul", "recipes" and more.

    Keywords are its settings and inputs. x [..., K] and weight [N, K] may be torch tensors,
    NumPy arrays or paths; with neither, it uses a bundled layer of SmolLM2-135M. `pinned` is an
    explorer of the same study, whose present view is kept beside this one.
    """
    return _open(_open_view(study, values), pinned)


def sweep(
    study: str,
    /,
    over: Mapping[str, Iterable[Any]],
    *,
    cases: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | None = None,
    y: str | None = None,
    pinned: Explorer | None = None,
    **values: Any,
) -> Explorer:
    """Run a study at each value of one or two settings, such as over={"smooth": [0, 0.5, 1]}.

    Each of `cases` is a name with its changes to the settings, and gets a curve. Each point is run
    with so many `seeds`, whose mean and standard deviation make a band. `y` names the number to
    plot. Other keywords are as for `explore`, and the result shows and exports as an explorer
    does. Its `table` has a row for each run, of which there may be 1,000.
    """
    view = _open_view(study, values)
    view.sweep(over or {}, cases, seeds, y)
    return _open(view, pinned)


def _open(view: View, pinned: Explorer | None) -> Explorer:
    if pinned is not None:
        view.pinned = _pin_for(view, view_of(pinned, "pinned"))
    try:
        with reporting_shares(view.study.name) as progress:
            view.context = replace(view.context, progress=progress)
            explorer = Explorer(view, _open_view)
    except KeyboardInterrupt as interrupt:
        # IPython keeps the last traceback, whose frames would keep the tensors.
        traceback.clear_frames(interrupt.__traceback__)
        view.context, view.pinned = Context({}), None
        view.update()  # which drops its sheets, as a result may keep its inputs
        raise
    tie_to_cell(explorer)
    return explorer


def _pin_for(view: View, other: View) -> View:
    if other.study is not view.study:
        raise LabError(
            f"pinned shows {other.study.name}, and cannot stand beside {view.study.name}. "
            "Pin an explorer of the same study."
        )
    pin = copy.copy(other)
    pin.pinned = None
    return pin


def _open_view(study: str, values: dict[str, Any]) -> View:
    return View(study_named(study), **values)
