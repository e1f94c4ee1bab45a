"""Small widgets that the explorer's parts share. Text is escaped, since names come from files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from html import escape
from typing import Any

import ipywidgets as w

from labkit.errors import LabError
from labkit.explorer.study import IncompleteError

# Opens a block whose exception is shown to the user, and goes no further.
Reporting = Callable[[], AbstractContextManager[None]]


def row_style() -> dict[str, Any]:
    return {"layout": w.Layout(width="auto"), "style": {"description_width": "88px"}}


def note(markup: str = "") -> Any:
    return w.HTML(markup).add_class("labkit-note")


def button(text: str, action: Callable[[], None], tooltip: str = "") -> Any:
    widget = w.Button(description=text, tooltip=tooltip or None)
    widget.on_click(lambda _: action())
    return widget


def text_field(title: str, hint: str, on_enter: Callable[[], None]) -> Any:
    def answer(_: Any, message: dict[str, Any], buffers: Any) -> None:
        if message.get("event") == "submit":
            on_enter()

    widget = w.Text(description=title, placeholder=hint, **row_style())
    widget.on_msg(answer)
    return widget


def reveal(widget: Any, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


def error_note(error: BaseException) -> str:
    text = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
    if isinstance(error, KeyboardInterrupt):
        text = "Interrupted."
    style = "" if isinstance(error, IncompleteError) else ' class="labkit-error" role="alert"'
    return f"<div{style}>{escape(text)}</div>"
