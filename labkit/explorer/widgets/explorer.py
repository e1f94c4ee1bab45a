"""The explorer: controls beside a figure that is redrawn as they move."""

import base64
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as w

from labkit.errors import LabError
from labkit.explorer.drawing.style import DRAWING
from labkit.explorer.exports.files import KINDS, export, files_of
from labkit.explorer.study import Link, Preset, UnmetError
from labkit.explorer.view import View
from labkit.explorer.widgets.controls import Controls
from labkit.explorer.widgets.display import Display
from labkit.explorer.widgets.downloads import Downloads
from labkit.explorer.widgets.lifetime import close_parts
from labkit.explorer.widgets.parts import button, error_note, note, reveal
from labkit.explorer.widgets.presets import Presets
from labkit.explorer.widgets.slots import Slots
from labkit.explorer.widgets.sweeper import Sweeper

OpenView = Callable[[str, dict[str, Any]], View]


class Explorer(w.VBox):
    """Use `set`, `reset`, `pin`, `export` and `close`, and read `settings`, `numbers` and `code`.

    It draws in the observer itself. The browser merges the moves of a drag, and a thread or
    asyncio would leave a stale picture when a notebook is run without one.
    """

    _state: tuple[View, Display] | None = None

    def __init__(self, view: View, open_view: OpenView) -> None:
        waiting = None
        try:
            view.sheet()  # bad input raises before any widget is made
        except UnmetError as error:
            waiting = error
        self._state, self._open_view = (view, Display()), open_view
        empty = dict.fromkeys((*view.study.tensors, *view.study.paths))
        self._start = view.settings.model_dump() | empty | view.context.inputs
        self._start_over = view.over
        self._link_key: object = None
        super().__init__(self._build(view))
        self.add_class("labkit-explorer")
        view.context = replace(view.context, progress=self._display.show_progress)
        self._follow()
        if waiting:
            self._slots.selected_index = 0
            self._go_stale(error_note(waiting))
        else:
            self._show()

    @property
    def settings(self) -> dict[str, Any]:
        return self._view.settings.model_dump()

    @property
    def numbers(self) -> dict[str, Any]:
        """The headline figures on the whole data. For a sweep, those of its best point."""
        with self._working():
            return dict(self._view.own_sheet(whole=True).numbers)

    @property
    def code(self) -> str:
        """The line of Python that opens this view."""
        return self._view.code

    def set(self, /, **values: Any) -> None:
        """Change settings or inputs, and draw once."""
        with DRAWING:
            self._view.update(**values)
            self._refresh()

    def reset(self) -> None:
        """Go back to the settings and inputs that it opened with."""
        self._view.sweep(self._start_over or None)
        self.set(**self._start)

    def pin(self) -> None:
        """Keep this view beside the next ones, in one figure. Pinning again lets it go."""
        with DRAWING:
            if self._view.pinned:
                self._view.pinned = None
            elif self._display.sheet:
                self._view.pin()
            self._refresh()

    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write a .png, .svg, .pdf or .html, with a .csv and .json beside it. Returns the files."""
        with self._working():
            return export(self._view, Path(path))

    def close(self) -> None:
        """Free its widgets, tensors and caches."""
        if self._state is not None:
            self._display.picture.value = b""
            self._slots.release()
            self._state, self._link_key, self._start = None, None, {}
            close_parts(self)
            self.children = ()
        super().close()

    def __repr__(self) -> str:
        if self._state is None:
            return "<closed explorer>"
        sheet = self._display.sheet
        return sheet.summary if sheet else f"{self.code} has no figure yet."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle = super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}
        bundle["application/vnd.labkit.explorer+json"] = {}  # tells the save hook whose it is
        if self._state and self._display.sheet:  # for viewers without widgets
            bundle["image/png"] = base64.b64encode(self._display.picture.value).decode()
        return bundle

    @property
    def _view(self) -> View:
        return self._open_state[0]

    @property
    def _display(self) -> Display:
        return self._open_state[1]

    @property
    def _open_state(self) -> tuple[View, Display]:
        if self._state is None:
            raise LabError("This explorer is closed. Open another with labkit.explore.")
        return self._state

    def _build(self, view: View) -> list[Any]:
        study, display = view.study, self._display
        self._buttons = {
            "run": button("Run", self._refresh),
            "compute all": button("Compute all", self._compute_all),
            "pin": button("Pin", self.pin, "Keep this view beside the next ones"),
            "reset": button("Reset", self.reset),
        }
        self._controls, self._downloads = Controls(view, self._moved), Downloads(self._files)
        self._presets, self._sweeper = Presets(study.presets, self._try), Sweeper(view, self._sweep)
        self._slots = Slots(study, self.set, self._reporting)
        self._linked = w.VBox()
        reveal(self._buttons["compute all"], False)
        reveal(self._sweeper, bool(study.settings.model_fields))
        reveal(self._slots, bool(study.tensors or study.paths))
        buttons = w.HBox(list(self._buttons.values())).add_class("labkit-fill")
        tools = [buttons, self._downloads, self._sweeper]
        parts = [self._presets, self._controls, display.messages, display.figure]
        if study.slots:  # a form is read from top to bottom
            self._slots.selected_index = 0
            parts.insert(2, self._slots)
        else:
            tools.append(self._slots)
        desk = w.VBox([*parts, w.VBox(tools).add_class("labkit-tools")])
        return [desk.add_class("labkit-form" if study.slots else "labkit-desk"), self._linked]

    def _moved(self, name: str, value: Any) -> None:
        with self._reporting():
            self._view.update(**{name: value})
            if self._is_slow:
                self._go_stale("Press Run to use these settings.")
            else:
                self._show()
        self._follow(name)  # after the picture, which then leaves for the browser first

    def _try(self, preset: Preset) -> None:
        with DRAWING:
            self._view.apply(preset)
            self._refresh()
            self._presets.show(preset)

    def _sweep(self, over: Mapping[str, str] | None) -> None:
        with self._reporting():
            self._view.sweep(over)
            self._refresh()

    def _compute_all(self) -> None:
        with self._reporting():
            self._display.show_progress(0)
            self._show(whole=True)

    def _refresh(self) -> None:
        with self._reporting():
            self._show()
        self._follow()

    def _files(self, kind: str) -> dict[str, bytes]:
        with self._reporting():
            self._display.show_progress(0)
            return files_of(self._view, kind, Path(f"{self._view.study.name}.{kind}"))
        return {}

    @property
    def _is_slow(self) -> bool:
        return self._view.study.slow or bool(self._view.over)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with DRAWING:
            display = self._display
            try:
                yield
            finally:
                reveal(display.progress, False)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """An exception in a callback would go to a log that nobody reads."""
        with self._working():
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                self._go_stale(error_note(error))

    def _follow(self, moving: str = "") -> None:
        """Bring the controls into line with the view."""
        view = self._view
        with DRAWING:
            self._controls.show(view, moving)
        self._slots.show(view)
        self._display.show_code(view.code)
        self._presets.show(None)
        self._buttons["pin"].description = "Unpin" if view.pinned else "Pin"
        self._sweeper.show(view)
        reveal(self._presets, bool(view.study.presets) and view.study.suits_presets(view.context))
        reveal(self._buttons["run"], self._is_slow)

    def _show(self, *, whole: bool = False) -> None:
        sheet = self._view.sheet(whole=whole)
        self._display.show(sheet, with_table=bool(self._view.over))
        self._downloads.kinds, self._downloads.disabled = [*KINDS, *sheet.files], False
        reveal(self._buttons["compute all"], bool(sheet.preview))
        self._open_link()

    def _go_stale(self, markup: str) -> None:
        self._display.go_stale(markup)
        if self._view.study.slots:  # even dimmed, it would name a cause for other files
            reveal(self._display.picture, False)
        self._downloads.disabled = True
        self._open_link()

    def _open_link(self) -> None:
        view, link = self._view, None
        if self._display.sheet and view.study.link:
            link = view.study.link(view.context, view.settings)
        if link is not self._link_key:  # a study caches its link while it stays the same
            for old in self._linked.children:
                old.close()
            self._linked.children, self._link_key = (), link
            if link:
                self._linked.children = [self._opened(link)]

    def _opened(self, link: Link) -> Any:
        """A failure shows in the linked explorer's place, since this one's figure still holds."""
        study, values = link
        self._linked.children = [waiting := note("Opening…")]
        try:
            return Explorer(self._open_view(study, values()), self._open_view)
        except (Exception, KeyboardInterrupt) as error:
            return note(error_note(error))
        finally:
            waiting.close()


def view_of(explorer: object) -> View:
    if not isinstance(explorer, Explorer):
        raise LabError(
            f"A report takes what labkit.explore and labkit.sweep return, but got a "
            f"{type(explorer).__name__}."
        )
    return explorer._view
