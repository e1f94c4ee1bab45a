"""One-click downloads over the kernel's connection, which work when the server is remote."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import traitlets

from labkit.explorer.exports.files import KINDS


class Downloads(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("downloads.js").read_text(encoding="utf-8")
    _css = Path(__file__).with_name("explorer.css").read_text(encoding="utf-8")
    kinds = traitlets.List(traitlets.Unicode(), KINDS).tag(sync=True)
    disabled = traitlets.Bool(False).tag(sync=True)

    def __init__(self, make_files: Callable[[str], dict[str, bytes]]) -> None:
        super().__init__()
        self._make_files = make_files
        self.on_msg(self._answer)

    def _answer(self, _: Any, message: dict[str, Any], buffers: Any) -> None:
        if message.get("kind") in self.kinds:
            files = self._make_files(message["kind"])
            self.send({"id": message["id"], "names": list(files)}, list(files.values()))
