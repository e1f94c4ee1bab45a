"""Choose a study's input: a path on the server, or an upload from the browser."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ipywidgets as w

from labkit.data.documents import write_file
from labkit.explorer.inputs import FILE_OPTIONS, Given, given_path, given_tensor
from labkit.explorer.study import Study
from labkit.explorer.widgets.controls import row_style

_HINTS = {"name": "if the file has several", "dtype": "for raw .bin", "shape": "such as 512x4096"}


class Picker(w.Accordion):
    """`apply` gets a function that reads the chosen inputs, and reports whatever it raises."""

    def __init__(self, study: Study, apply: Callable[[Callable[[], dict[str, Any]]], None]) -> None:
        self._study, self._uploads = study, TemporaryDirectory(prefix="labkit-")
        names = [*study.paths, *study.tensors]
        self.target = w.Dropdown(options=names, description="Input", **row_style())
        self.path = w.Text(description="Path", placeholder="on the server", **row_style())
        self.options = {
            key: w.Text(description=key.title(), placeholder=_HINTS[key], **row_style())
            for key in FILE_OPTIONS * bool(study.tensors)
        }
        self.upload = w.FileUpload(description="Upload", layout=w.Layout(width="38%"))
        self.load, self.clear = (
            w.Button(description=text, layout=w.Layout(width="30%")) for text in ("Load", "Clear")
        )
        self.load.on_click(lambda _: apply(self._read))
        self.clear.on_click(lambda _: apply(lambda: dict.fromkeys(names)))
        self.upload.observe(lambda change: apply(self._receive) if change["new"] else None, "value")
        self.target.observe(self._forget, "value")
        buttons = w.HBox([self.load, self.upload, self.clear])
        form = w.VBox([self.target, self.path, *self.options.values(), buttons])
        super().__init__([form], titles=["Your own files"])

    def close(self) -> None:
        self._uploads.cleanup()
        super().close()

    def _forget(self, _: Any) -> None:
        """The next input may be in the same file, but under another name."""
        for key in self.options.keys() & {"name", "shape"}:
            self.options[key].value = ""

    def _receive(self) -> dict[str, Any]:
        (file,), self.upload.value = self.upload.value, ()
        path = Path(self._uploads.name, Path(file["name"]).name)
        write_file(path, bytes(file["content"]))
        self.path.value = str(path)
        return self._read()

    def _read(self) -> dict[str, Given]:
        # Windows' "Copy as path" adds quotes.
        name, path = self.target.value, self.path.value.strip().strip("\"'")
        if name in self._study.paths:
            return {name: given_path(name, path)}
        options = {key: field.value.strip() for key, field in self.options.items()}
        given = given_tensor(name, path, **options)
        # An upload goes when the explorer closes, so its exports must carry the tensor.
        uploaded = Path(path).parent == Path(self._uploads.name)
        return {name: replace(given, file=None) if uploaded else given}
