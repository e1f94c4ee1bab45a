"""Choose a study's input: a path on the server, or an upload from the browser."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ipywidgets as w

from labkit.explorer.inputs import FILE_OPTIONS, Given, given_path, given_tensor
from labkit.explorer.study import Study
from labkit.explorer.widgets.controls import row_style
from labkit.explorer.widgets.uploads import Reporting, Upload

_HINTS = {"name": "if the file has several", "dtype": "for raw .bin", "shape": "such as 512x4096"}


class Picker(w.Accordion):
    def __init__(self, study: Study, on_inputs: Callable[..., None], reporting: Reporting) -> None:
        self._study, self._on_inputs, self._reporting = study, on_inputs, reporting
        names = [*study.paths, *study.tensors]
        self.target = w.Dropdown(options=names, description="Input", **row_style())
        self.path = w.Text(description="Path", placeholder="on the server", **row_style())
        self.options = {
            key: w.Text(description=key.title(), placeholder=_HINTS[key], **row_style())
            for key in FILE_OPTIONS * bool(study.tensors)
        }
        self.upload = Upload(self._uploaded, reporting)
        self.load, self.clear = (w.Button(description=text) for text in ("Load", "Clear"))
        self.load.on_click(lambda _: self._load())
        self.clear.on_click(lambda _: on_inputs(**dict.fromkeys(names)))
        self.target.observe(self._forget, "value")
        buttons = w.HBox([self.load, self.upload, self.clear]).add_class("labkit-thirds")
        form = w.VBox([self.target, self.path, *self.options.values(), buttons])
        super().__init__([form], titles=["Your own files"])

    def _forget(self, _: Any) -> None:
        """The next input may be in the same file, but under another name."""
        for key in self.options.keys() & {"name", "shape"}:
            self.options[key].value = ""

    def _uploaded(self, path: Path) -> None:
        self.path.value = str(path)
        self._load()

    def _load(self) -> None:
        with self._reporting():
            self._on_inputs(**{self.target.value: self._read(self.target.value)})

    def _read(self, name: str) -> Given:
        path = self.path.value.strip().strip("\"'")  # Windows' "Copy as path" adds quotes
        if name in self._study.paths:
            return given_path(name, path)
        options = {key: field.value.strip() for key, field in self.options.items()}
        given = given_tensor(name, path, **options)
        # An upload goes when the explorer closes, so its exports must carry the tensor.
        return replace(given, file=None) if self.upload.holds(path) else given
