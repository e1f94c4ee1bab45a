"""Tie explorers to the notebook cell that opened them, which frees them when it is run again."""

from dataclasses import dataclass, field
from typing import Any

from IPython.core.getipython import get_ipython

from labkit.explorer.widgets.explorer import Explorer

_RUN_AGAIN = (
    "This explorer closed when its cell was run again, perhaps in another tab. Run the cell here "
    "for the sliders."
)


@dataclass
class _Run:
    request_id: str
    opened: list[Explorer] = field(default_factory=list)
    # Those of the run before. They are freed, but another tab may still show why.
    ended: list[Explorer] = field(default_factory=list)


_LATEST_RUNS: dict[str, _Run] = {}  # by cell


def tie_to_cell(explorer: Explorer) -> None:
    """End what the cell's last run opened, and offer the view that was saved with the cell."""
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)() or {}
    metadata = request.get("metadata", {})  # JupyterLab sends the cell's own with its id
    cell = metadata.get("cellId") or request.get("content", {}).get("code")
    if not cell:
        return
    request_id = request["header"]["msg_id"]
    run = _LATEST_RUNS.setdefault(cell, _Run(request_id))
    if run.request_id != request_id:
        for old in run.ended:
            old.close()
        for old in run.opened:
            old._end(_RUN_AGAIN)
        run = _LATEST_RUNS[cell] = _Run(request_id, ended=run.opened)
    place = len(run.opened)
    run.opened.append(explorer)
    saved = None
    match metadata:
        case {"labkit": {"views": list(views)}} if place < len(views):
            saved = views[place]
    explorer._session.settle_in(metadata.get("cellId", ""), place, saved)
