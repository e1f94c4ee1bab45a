""" "Your own files": a slot for each of a study's inputs, which shows what it holds."""

from collections.abc import Callable
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
from torch import Tensor

from labkit.data.tensors import describe
from labkit.explorer.inputs import FILE_OPTIONS, Given, given_path, given_tensor
from labkit.explorer.study import Study
from labkit.explorer.view import View
from labkit.explorer.widgets.parts import Reporting, button, note, reveal, text_field
from labkit.explorer.widgets.uploads import Upload

_HINTS = {
    "name": "if the file has several",
    "dtype": "for raw .bin",
    "shape": "such as 512x4096",
    "header": "true or false, for a table",
    "index": "true or false, for a table",
}


class Slots(w.Accordion):
    def __init__(self, study: Study, on_inputs: Callable[..., None], reporting: Reporting) -> None:
        self._study, self._on_inputs, self._reporting = study, on_inputs, reporting
        self.by_name: dict[str, Slot] = {}  # each is made when it is first shown
        self._box = w.VBox().add_class("labkit-slots")
        super().__init__([self._box], titles=["Your own files"])

    def show(self, view: View) -> None:
        study = self._study
        hints = dict.fromkeys((*study.paths, *study.tensors), "")
        if study.slots:
            hints = study.slots(view.context, view.settings)
        for name in hints.keys() - self.by_name.keys():
            self.by_name[name] = Slot(name, name in study.tensors, self._on_inputs, self._reporting)
        for name, slot in self.by_name.items():
            slot.show(view.context.inputs.get(name), hints.get(name, ""))
            reveal(slot, name in hints)
        # Hidden slots stay among the children, so that closing finds them.
        self._box.children = [self.by_name[name] for name in dict.fromkeys([*hints, *self.by_name])]

    def release(self) -> None:
        for slot in self.by_name.values():
            slot.show(None)


class Slot(w.VBox):
    def __init__(
        self, name: str, is_tensor: bool, on_inputs: Callable[..., None], reporting: Reporting
    ) -> None:
        self._name, self._is_tensor = name, is_tensor
        self._on_inputs, self._reporting = on_inputs, reporting
        self._given: Given | None = None
        self._used: dict[str, str] = {}  # the options that the last file was read with
        self.holds = note()
        self.path = text_field("Path", "on the server", self._load)
        self.options = {
            key: text_field(key.title(), _HINTS[key], self._load) for key in FILE_OPTIONS
        }
        self.upload = Upload(self._uploaded, reporting)
        self.load = button("Load", self._load)
        self.clear = button("Clear", self._clear)
        self.transpose = button("Transpose", self._transpose, "Swap its last two axes")
        self.path.observe(self._forget_options, "value")
        buttons = w.HBox([self.load, self.upload, self.transpose, self.clear])
        fields = w.VBox(list(self.options.values()))
        if not is_tensor:
            fields.layout.display = self.transpose.layout.display = "none"
        super().__init__([self.holds, self.path, fields, buttons.add_class("labkit-fill")])
        self.add_class("labkit-slot").add_class(f"labkit-slot-{name}")

    def show(self, given: Given | None, hint: str = "") -> None:
        self._given, text = given, "empty"
        if given is not None:
            is_tensor = isinstance(given.value, Tensor)
            text = f"{given.label} ({describe(given.value)})" if is_tensor else given.label
        hint = f" ({hint})" if hint else ""
        lines = map(escape, [text, *(given.doubts if given else ())])
        self.holds.value = f"<b>{self._name}</b>{hint}: {'<br>'.join(lines)}"
        self.clear.disabled = self.transpose.disabled = given is None

    def _forget_options(self, _: Any) -> None:
        """What described the last file must not be applied to the next one."""
        for key, value in self._used.items():
            if self.options[key].value.strip() == value:
                self.options[key].value = ""
        self._used = {}

    def _uploaded(self, path: Path) -> None:
        self.path.value = str(path)
        self._load()

    def _clear(self) -> None:
        self.path.value = ""
        self._on_inputs(**{self._name: None})

    def _load(self) -> None:
        with self._reporting():
            path = self.path.value.strip().strip("\"'")  # Windows' "Copy as path" adds quotes
            options = {key: field.value.strip() for key, field in self.options.items()}
            if self._is_tensor:
                given = given_tensor(self._name, path, **options)
            else:
                given = given_path(self._name, path)
            self._used = options
            # An upload goes when the explorer closes, so its exports must carry it.
            uploaded = self.upload.holds(path)
            self._on_inputs(**{self._name: replace(given, file=None) if uploaded else given})

    def _transpose(self) -> None:
        with self._reporting():
            assert self._given is not None
            self._on_inputs(**{self._name: self._given.turned()})
