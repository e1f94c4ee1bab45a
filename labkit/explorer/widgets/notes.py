"""The explorer's HTML. Every value is escaped, since names come from users' files."""

from html import escape
from typing import Any

from labkit.errors import LabError
from labkit.explorer.study import UnmetError


def code_note(code: str) -> str:
    return f"<code>{escape(code, quote=False)}</code>"


def error_note(error: BaseException) -> str:
    text = str(error) if isinstance(error, LabError) else f"{type(error).__name__}: {error}"
    style = "" if isinstance(error, UnmetError) else ' class="labkit-error" role="alert"'
    return f"<div{style}>{escape(text)}</div>"


def pinned_note(code: str, pinned: dict[str, Any], now: dict[str, Any]) -> str:
    """The numbers that differ from the pinned ones."""
    rows = [
        "".join(f"<td>{_cell(cell)}</td>" for cell in (name, value, now.get(name, "")))
        for name, value in pinned.items()
        if _cell(value) != _cell(now.get(name, ""))
    ]
    body = "".join(f"<tr>{row}</tr>" for row in ["<th></th><th>pinned</th><th>now</th>", *rows])
    table = f"<table>{body}</table>" if rows else "<br>Now change a setting."
    return f"<b>Pinned:</b> {code_note(code)}{table}"


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else escape(str(value))
