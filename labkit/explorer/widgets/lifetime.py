"""Close widgets for good. ipywidgets keeps each one alive until then, with all that it holds."""

from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython

_BY_CELL: dict[str, tuple[str, list[Any]]] = {}  # the cell's latest run, and what that opened


def close_parts(widget: Any) -> None:
    """Close every widget below this one, and its layout and style."""
    parts = [getattr(widget, name, None) for name in ("layout", "style")]
    for part in [*getattr(widget, "children", ()), *parts]:
        if isinstance(part, w.Widget):
            close_parts(part)
            part.unobserve_all()
            part.close()


def tie_to_cell(widget: Any) -> None:
    """Close the widget when a later run of the current notebook cell opens another."""
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)() or {}
    cell = request.get("metadata", {}).get("cellId") or request.get("content", {}).get("code")
    if not cell:
        return
    run = request["header"]["msg_id"]
    earlier_run, opened = _BY_CELL.get(cell, (run, []))
    if earlier_run != run:
        for old in opened:
            old.close()
    _BY_CELL[cell] = run, [*(old for old in opened if old.comm is not None), widget]
