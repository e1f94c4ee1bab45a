"""An upload button. ipywidgets' own sends a file in one message, and so fails past 10 MiB."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anywidget

from labkit.errors import LabError
from labkit.explorer.widgets.parts import Reporting

MAX_BYTES = 2**31


class Upload(anywidget.AnyWidget):
    """Each file goes to a temporary folder of its own, which is removed on closing."""

    _esm = Path(__file__).with_name("uploads.js").read_text(encoding="utf-8")

    def __init__(self, on_file: Callable[[Path], None], reporting: Reporting) -> None:
        super().__init__()
        self._on_file, self._reporting = on_file, reporting
        self._folder = TemporaryDirectory(prefix="labkit-")
        self._count = 0
        self.on_msg(self._receive)

    def holds(self, path: str) -> bool:
        return Path(path).is_relative_to(self._folder.name)

    def close(self) -> None:
        self._folder.cleanup()
        super().close()

    def _receive(self, _: Any, piece: dict[str, Any], buffers: list[Any]) -> None:
        if piece["start"] == 0:
            self._count += 1
        path, end = Path(self._folder.name, str(self._count), Path(piece["name"]).name), None
        with self._reporting():
            if piece["size"] > MAX_BYTES:
                raise LabError(
                    f"{path.name} is over the upload limit of {MAX_BYTES >> 30} GiB. Copy it to "
                    "the server, and give its path."
                )
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.writelines(buffers)
                end = file.tell()
        self.send({"next": end if end is not None and end < piece["size"] else None})
        if end == piece["size"]:
            self._on_file(path)
