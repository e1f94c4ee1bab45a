"""The explorer as Python sees it: one widget, whose script draws the controls and the figure.

It is tied to the notebook cell that opened it, which frees it when it is run again.
"""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import anywidget
import ipywidgets
import traitlets
from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure
from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.exports import export
from labkit.explorer.figures import figure_in, figure_of
from labkit.explorer.layout import Layout
from labkit.explorer.study import Remedy
from labkit.explorer.sweep_sheet import SweepSheet
from labkit.explorer.view import View
from labkit.explorer.widgets.channel import Channel
from labkit.explorer.widgets.session import OpenView, Session
from labkit.quant.quantizer import UserFunction
from labkit.torch_defaults import standard_defaults

if TYPE_CHECKING:
    import pandas

_PAGE = Path(__file__).with_name("page")
_RUN_AGAIN = (
    "This explorer closed when its cell was run again, perhaps in another tab. Run the cell here "
    "for the sliders."
)


class Explorer(anywidget.AnyWidget):
    """A study's controls beside its figure.

    Use `set`, `reset`, `pin`, `figure`, `export` and `close`, and read `settings`, `numbers`,
    `tables`, `tensors`, `panels`, `advice` and `code`.
    """

    # A module that is sent as text cannot import its neighbours, so they are joined.
    _esm = "\n".join(file.read_text(encoding="utf-8") for file in sorted(_PAGE.glob("*.js")))
    _css = (_PAGE / "explorer.css").read_text(encoding="utf-8")
    _channel = traitlets.Instance(Channel).tag(sync=True, **ipywidgets.widget_serialization)
    _id = traitlets.Unicode().tag(sync=True)  # by which the script finds its output
    _open_session: Session | None = None

    def __init__(self, view: View, open_view: OpenView) -> None:
        self._open_session = Session(view, open_view)
        try:
            model_id = uuid4().hex
            super().__init__(model_id=model_id, _id=model_id, _channel=self._session.channel)
        except BaseException:
            self.close()
            raise

    @property
    def settings(self) -> dict[str, Any]:
        """Each setting's value. A quantizer is the Quantizer, your function, or None."""
        return {
            name: value.function if isinstance(value, UserFunction) else value
            for name, value in self._view.settings
        }

    @property
    def numbers(self) -> dict[str, Any]:
        """The headline figures on the whole data. For a sweep, those of its best point."""
        with self._session.working():
            return dict(self._view.own_sheet(whole=True).numbers)

    @property
    def advice(self) -> list[Remedy]:
        """The remedies that gain on this data, best first. `set(**remedy.changes)` applies one."""
        with self._session.working():
            return list(self._view.remedies())

    @property
    def code(self) -> str:
        """The line of Python that opens this view."""
        return self._view.code

    @property
    def panels(self) -> list[str]:
        """The names by which `figure` and `export` take one panel."""
        with self._session.working():
            return self._view.sheet().panels

    @property
    def tables(self) -> dict[str, "pandas.DataFrame"]:
        """The CSV's tables, of the whole data. With a pin, `side` tells the two views apart."""
        import pandas  # which takes a third of a second

        found: dict[str, list[pandas.DataFrame]] = {}
        with self._session.working():
            for name, columns in self._view.sheet(whole=True).tables:
                found.setdefault(name, []).append(pandas.DataFrame(columns))
        return {name: pandas.concat(sides, ignore_index=True) for name, sides in found.items()}

    @property
    def table(self) -> "pandas.DataFrame":
        """A sweep's runs on the whole data: case, the swept settings, seed, and each number."""
        import pandas

        if not self._view.over:
            raise LabError("Only a sweep has one table. Use .tables, which has them by name.")
        with self._session.working():
            sheet = self._view.own_sheet(whole=True)
        assert isinstance(sheet, SweepSheet)
        table = pandas.DataFrame(sheet.points)
        table.attrs["origin"] = sheet.origin
        return table

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The study's tensors on the whole data, such as codes, scales and errors."""
        if self._view.over:
            raise LabError("A sweep keeps no tensors. Open one of its points with labkit.explore.")
        with self._session.working(), standard_defaults():
            return self._view.compute(whole=True).tensors

    def figure(
        self,
        panel: str | None = None,
        width: float | None = None,
        ax: Any = None,
        text: bool = True,
    ) -> Figure:
        """Return a matplotlib figure of one panel or all, `width` inches wide, of the whole data.

        With `ax`, one panel is drawn into those axes, in your own style; a pinned pair takes two.
        `text=False` leaves out the title, the prose and the footer.
        """
        layout = Layout(panel, width, text)
        with self._session.working():
            sheet = self._view.sheet(whole=True)
            return figure_of(sheet, layout) if ax is None else figure_in(ax, sheet, layout)

    def set(self, /, **values: Any) -> None:
        """Change settings or inputs, and draw once."""
        with self._session.working():
            self._session.set(values)

    def reset(self) -> None:
        """Go back to the settings, inputs, sweep and pin that it opened with."""
        with self._session.working():
            self._session.reset()

    def pin(self) -> None:
        """Keep this view beside the next ones, in one figure. Pinning again lets it go."""
        with self._session.working():
            self._session.pin()

    def export(
        self,
        path: str | os.PathLike[str],
        inputs: bool = False,
        *,
        panel: str | None = None,
        width: float | None = None,
        text: bool = True,
    ) -> list[Path]:
        """Write a .png, .svg, .pdf or .html, with a .csv and .json beside it. Return the files.

        `panel`, `width` and `text` are as for `figure`. Your texts, tokens and tensors are written
        only with `inputs`.
        """
        with self._session.working():
            return export(self._view, Path(path), inputs, Layout(panel, width, text))

    def close(self) -> None:
        """Free its widgets, tensors and caches."""
        self._end("This explorer is closed.")
        if self.comm is not None:
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        if self._open_session is None:
            return "<closed explorer>"
        sheet = self._session.sheet
        return sheet.summary if sheet else f"{self._view.saved_code} has no figure yet."

    def _repr_mimebundle_(self, **options: Any) -> Any:
        if self._open_session is None:
            return {"text/plain": repr(self)}, {}
        bundle, metadata = super()._repr_mimebundle_(**options)
        if self._session.sheet:  # for viewers without widgets
            bundle["image/png"] = base64.b64encode(self._channel.picture).decode()
        return bundle, metadata

    def _end(self, reason: str) -> None:
        """Free all but the output's own widget, which stays to show the reason."""
        session, self._open_session = self._open_session, None
        if session:
            session.end(reason)

    @property
    def _session(self) -> Session:
        if self._open_session is None:
            raise LabError("This explorer is closed. Open another with labkit.explore.")
        return self._open_session

    @property
    def _view(self) -> View:
        return self._session.view


def view_of(explorer: object, taker: str) -> View:
    """Return an explorer's view. Refuse anything else, in the name of `taker`."""
    if not isinstance(explorer, Explorer):
        raise LabError(
            f"{taker} takes what labkit.explore and labkit.sweep return, but got a "
            f"{type(explorer).__name__}."
        )
    return explorer._view


@dataclass
class _CellRun:
    request_id: str
    opened: list[Explorer] = field(default_factory=list)
    # Those of the run before. They are freed, but another tab may still show why.
    ended: list[Explorer] = field(default_factory=list)


_LATEST_RUNS: dict[str, _CellRun] = {}  # by cell


def tie_to_cell(explorer: Explorer) -> None:
    """End what the cell's last run opened, and offer the view that was saved with the cell."""
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)() or {}
    metadata = request.get("metadata", {})  # JupyterLab sends the cell's own with its id
    cell = metadata.get("cellId") or request.get("content", {}).get("code")
    if not cell:
        return
    request_id = request["header"]["msg_id"]
    run = _LATEST_RUNS.setdefault(cell, _CellRun(request_id))
    if run.request_id != request_id:
        for old in run.ended:
            old.close()
        for old in run.opened:
            old._end(_RUN_AGAIN)
        run = _LATEST_RUNS[cell] = _CellRun(request_id, ended=run.opened)
    place = len(run.opened)
    run.opened.append(explorer)
    saved = None
    match metadata:
        case {"labkit": {"views": list(views)}} if place < len(views):
            saved = views[place]
    explorer._session.settle_in(metadata.get("cellId", ""), place, saved)
