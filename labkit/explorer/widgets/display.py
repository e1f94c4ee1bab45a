"""The part of an explorer that shows a sheet, or says why there is none."""

from html import escape

import ipywidgets as w

from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.exports.pages import html_table
from labkit.explorer.sheets.sheet import Sheet
from labkit.explorer.widgets.parts import note, reveal, row_style


class Display:
    """The save hook finds the picture, the code and the status by their classes."""

    def __init__(self) -> None:
        self.sheet: Sheet | None = None  # None while the picture is out of date
        self._canvas = Canvas()
        self.picture = w.Image().add_class("labkit-picture")
        self.code, self.table = note().add_class("labkit-code"), note().add_class("labkit-table")
        self.status = note().add_class("labkit-status")
        self.progress = w.FloatProgress(max=1, **row_style())
        self.figure = w.VBox([self.picture, self.code, self.table]).add_class("labkit-figure")
        self.messages = w.VBox([self.progress, self.status]).add_class("labkit-messages")
        reveal(self.picture, False)
        reveal(self.progress, False)

    def show(self, sheet: Sheet, *, with_table: bool) -> None:
        self.picture.value, self.sheet = self._canvas.render(sheet), sheet
        self.picture.remove_class("labkit-stale")
        self.status.value = sheet.preview and "This is a preview. Exports use the whole data."
        self.table.value = html_table(sheet.overview) if with_table else ""
        reveal(self.picture, True)
        _mark_unsaved()

    def show_code(self, code: str) -> None:
        self.code.value = escape(code, quote=False)

    def show_progress(self, share: float) -> None:
        self.progress.value, self.progress.description = share, f"Working: {share:.0%}"
        reveal(self.progress, True)

    def go_stale(self, markup: str) -> None:
        self.sheet, self.status.value, self.table.value = None, markup, ""
        self.picture.add_class("labkit-stale")
        _mark_unsaved()


def _mark_unsaved() -> None:
    """JupyterLab's autosave ignores a widget that changes, but notices one that opens."""
    w.Layout().close()
