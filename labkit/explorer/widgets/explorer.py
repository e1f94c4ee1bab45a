"""The explorer: controls beside a figure that is redrawn as they move."""

import base64
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as w

from labkit.errors import LabError
from labkit.explorer.canvas import Canvas
from labkit.explorer.export import download, export
from labkit.explorer.study import Result, UnmetError
from labkit.explorer.style import DRAWING
from labkit.explorer.view import View
from labkit.explorer.widgets.controls import Controls
from labkit.explorer.widgets.downloads import KINDS, Downloads
from labkit.explorer.widgets.lifetime import close_parts
from labkit.explorer.widgets.notes import code_note, error_note, pinned_note
from labkit.explorer.widgets.picker import Picker


class Explorer(w.VBox):
    """Use `set`, `reset`, `pin`, `export` and `close`, and read `settings`, `numbers` and `code`.

    It draws in the observer itself. The browser merges the moves of a drag, and a thread or
    asyncio would leave a stale picture when a notebook is run without one.
    """

    _state: tuple[View, Canvas] | None = None

    def __init__(self, view: View, open_view: Callable[[str, dict[str, Any]], View]) -> None:
        try:
            first: Result | UnmetError = view.compute()
        except UnmetError as error:
            first = error
        self._state, self._open_view = (view, Canvas(view.study.panels)), open_view
        self._start = view.settings.model_dump()
        self._result: Result | None = None
        self._pinned: tuple[str, dict[str, Any]] | None = None
        self._link_key: object = None
        super().__init__(self._build(view))
        view.context = replace(view.context, progress=self._show_progress)
        self._follow()
        if isinstance(first, Result):
            self._show(first)
        else:
            self._picker.selected_index = 0
            self._go_stale(error_note(first))

    @property
    def settings(self) -> dict[str, Any]:
        return self._view.settings.model_dump()

    @property
    def numbers(self) -> dict[str, Any]:
        """The headline figures of the current settings, computed on the whole data."""
        with DRAWING:
            return dict(self._whole().numbers)

    @property
    def code(self) -> str:
        """The line of Python that opens this view."""
        return self._view.code

    def set(self, /, **values: Any) -> None:
        """Change settings or inputs, and draw once."""
        with DRAWING:
            self._view.update(**values)
            self._follow()
            self._refresh()

    def reset(self) -> None:
        """Go back to the settings that it opened with."""
        self.set(**self._start)

    def pin(self) -> None:
        """Keep the picture and its numbers below the next ones. Pinning again lets them go."""
        with DRAWING:
            result = None if self._pinned else self._result
            self._pinned = (self.code, result.numbers) if result else None
            self._pinned_picture.value = self._picture.value if result else b""
            self._buttons["pin"].description = "Unpin" if result else "Pin"
            _reveal(self._pinned_box, bool(result))
            self._compare()

    def export(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write a .png, .svg or .pdf, with its .csv and .json beside it. Returns the files."""
        with DRAWING:
            return export(self._view, Path(path))[1]

    def close(self) -> None:
        """Free its widgets, tensors and caches."""
        if self._state is not None:
            self._state = self._result = self._link_key = None
            self._picture.value = self._pinned_picture.value = b""
            close_parts(self)
            self.children = ()
        super().close()

    def __repr__(self) -> str:
        if self._state is None:
            return "<closed explorer>"
        return self._result.summary if self._result else f"{self.code} has no figure yet."

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle = super()._repr_mimebundle_(**options) | {"text/plain": repr(self)}
        if self._result is not None:  # for viewers without widgets
            bundle["image/png"] = base64.b64encode(self._picture.value).decode()
        return bundle

    @property
    def _view(self) -> View:
        if self._state is None:
            raise LabError("This explorer is closed. Open another with labkit.explore.")
        return self._state[0]

    def _build(self, view: View) -> list[Any]:
        actions: dict[str, Callable[[], None]] = {
            "run": self._refresh,
            "compute all": lambda: self._refresh(whole=True),
            "pin": self.pin,
            "reset": self.reset,
        }
        self._buttons = {name: _button(name, action) for name, action in actions.items()}
        _reveal(self._buttons["run"], view.study.slow)
        self._controls, self._downloads = Controls(view, self._moved), Downloads(self._files)
        self._picker = Picker(view.study, self.set, self._reporting)
        _reveal(self._picker, bool(view.study.tensors or view.study.paths))
        self._progress = w.FloatProgress(max=1, layout=w.Layout(width="auto", display="none"))
        self._status, self._code, self._changes = (w.HTML().add_class("labkit-note") for _ in "123")
        self._picture, self._pinned_picture = (w.Image().add_class("labkit-picture") for _ in "12")
        self._pinned_box = w.VBox([self._changes, self._pinned_picture])
        self._linked = w.VBox()
        for unused in (self._picture, self._pinned_box, self._buttons["compute all"]):
            _reveal(unused, False)
        buttons = w.HBox(list(self._buttons.values()))
        parts = [
            self._controls,
            buttons,
            self._downloads,
            self._progress,
            self._status,
            self._picker,
        ]
        side = w.VBox(parts, layout=w.Layout(flex="0 0 280px")).add_class("labkit-side")
        main = w.VBox(
            [self._picture, self._code, self._pinned_box], layout=w.Layout(flex="1 1 480px")
        )
        return [w.HBox([side, main], layout=w.Layout(flex_flow="row wrap")), self._linked]

    def _moved(self, name: str, value: Any) -> None:
        with self._reporting():
            self._view.update(**{name: value})
            self._follow(name)
            if self._view.study.slow:
                self._go_stale("Press Run to use these settings.")
            else:
                self._refresh()

    def _refresh(self, *, whole: bool = False) -> None:
        with self._reporting():
            self._show(self._view.compute(whole=whole))

    def _files(self, kind: str) -> dict[str, bytes]:
        with self._reporting():
            return download(self._view, self._whole(), kind)
        return {}

    def _whole(self) -> Result:
        if self._result is not None and not self._result.preview:
            return self._result
        return self._view.compute(whole=True)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """An exception in a callback would go to a log that nobody reads."""
        with DRAWING:
            try:
                yield
            except (Exception, KeyboardInterrupt) as error:
                self._go_stale(error_note(error))
            finally:
                _reveal(self._progress, False)

    def _follow(self, moving: str = "") -> None:
        view = self._view
        menus: dict[str, list[str]] = {}
        with suppress(LabError):  # running the study reports the same fault
            menus = view.study.choices(view.context) if view.study.choices else {}
        self._controls.show(view, menus, moving)
        self._code.value = code_note(view.code)

    def _show(self, result: Result) -> None:
        assert self._state is not None
        self._picture.value, self._result = self._state[1].render(result), result
        self._picture.remove_class("labkit-stale")
        self._status.value = result.preview and "This is a preview. Exports use the whole data."
        self._downloads.kinds, self._downloads.disabled = [*KINDS, *result.files], False
        _reveal(self._picture, True)
        _reveal(self._buttons["compute all"], bool(result.preview))
        self._compare()
        self._open_link()

    def _go_stale(self, note: str) -> None:
        self._result, self._status.value, self._downloads.disabled = None, note, True
        self._picture.add_class("labkit-stale")
        self._compare()
        self._open_link()

    def _show_progress(self, share: float) -> None:
        self._progress.value = share
        _reveal(self._progress, True)

    def _compare(self) -> None:
        if self._pinned:
            now = self._result.numbers if self._result else self._pinned[1]
            self._changes.value = pinned_note(*self._pinned, now)

    def _open_link(self) -> None:
        view = self._view
        link = self._result and view.study.link and view.study.link(view.context, view.settings)
        if link is not self._link_key:  # a study caches its link while it stays the same
            for old in self._linked.children:
                old.close()
            self._linked.children, self._link_key = (), link
            if link:
                self._linked.children = [Explorer(self._open_view(*link), self._open_view)]


def _button(name: str, action: Callable[[], None]) -> Any:
    button = w.Button(description=name.capitalize(), layout=w.Layout(width="auto", flex="1 1 auto"))
    button.on_click(lambda _: action())
    return button


def _reveal(widget: Any, shown: bool) -> None:
    widget.layout.display = None if shown else "none"
