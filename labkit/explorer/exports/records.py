"""An export's JSON record: all that `labkit run` needs to make the same figure again."""

import hashlib
import os
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator
from safetensors.torch import save

from labkit.data.documents import dump_json, read_json, read_stored, stamp
from labkit.errors import LabError
from labkit.explorer.inputs import FILE_OPTIONS, Given, fingerprint, given_path, given_tensor
from labkit.explorer.study import Study
from labkit.explorer.view import View

VERSION = 2  # version 1 has no "pinned", "sweep", "contents", "transposed" or "copy"


def versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in ("labkit", "torch", "matplotlib")}


def write_record(view: View, path: Path) -> dict[str, bytes]:
    """The record's bytes, and those of each input that has no file of its own, by file name."""
    files: dict[str, bytes] = {}
    document = stamp("record", VERSION) | {"study": view.study.name}
    document |= _side(view, path.resolve().parent, files)
    if view.over:
        document["sweep"] = view.over
    if view.pinned:
        document["pinned"] = _side(view.pinned, path.resolve().parent, files)
    return files | {path.name: dump_json(document | {"versions": versions()}).encode()}


def _side(view: View, folder: Path, files: dict[str, bytes]) -> dict[str, Any]:
    sheet, inputs = view.own_sheet(whole=True), {}
    for name, given in view.context.inputs.items():
        inputs[name], attached = _entry(name, given, name in view.study.tensors, folder)
        files |= attached
        if view.study.document and isinstance(given.value, Path):
            inputs[name]["copy"] = view.study.document(view.context)
    return {
        "settings": view.settings.model_dump(),
        "inputs": inputs,
        "contents": _contents(view),
        "origin": sheet.origin,
        "data": sheet.data,
        "summary": sheet.summary,
        "numbers": sheet.numbers,
    }


def _entry(
    name: str, given: Given, is_tensor: bool, folder: Path
) -> tuple[dict[str, Any], dict[str, bytes]]:
    entry: dict[str, Any] = {"label": given.label}
    if is_tensor:
        entry |= {"sha256": fingerprint([given.value]), "options": {}}
    if given.file is not None:
        places = [os.path.relpath(given.file, folder), str(given.file), given.file.name]
        entry["paths"] = list(dict.fromkeys(places))
        if is_tensor:
            entry |= {"options": given.options, "transposed": given.transposed}
        return entry, {}
    if is_tensor:
        file = f"{name}-{entry['sha256'][:12]}.safetensors"
        return entry | {"paths": [file]}, {file: save({name: given.value.contiguous()})}
    if isinstance(given.value, Path):  # an upload
        data = given.value.read_bytes()
        file = f"{name}-{hashlib.sha256(data).hexdigest()[:12]}.upload"
        return entry | {"paths": [file]}, {file: data}
    inline = given.value if isinstance(given.value, dict) else given.value.to_dict()
    return entry | {"inline": inline}, {}


def _contents(view: View) -> str | None:
    """A hash of what the study read from files and folders."""
    if not any(isinstance(given.value, Path) for given in view.context.inputs.values()):
        return None
    return fingerprint(view.study.contents(view.context, view.settings))


class Input(BaseModel):
    label: str = ""
    paths: list[str] = []  # the places to look, from the record's folder
    sha256: str | None = None  # of a tensor
    options: dict[str, str] = {}
    transposed: bool = False
    inline: dict[str, Any] | None = None  # a document that had no file
    copied: dict[str, Any] | None = Field(None, validation_alias="copy")  # of one that had

    @model_validator(mode="after")
    def _can_be_found(self) -> "Input":
        if self.inline is None and not self.paths:
            raise ValueError("it needs paths or inline")
        if self.options.keys() - set(FILE_OPTIONS):
            raise ValueError(f"options may hold only {', '.join(FILE_OPTIONS)}")
        return self


class Side(BaseModel):
    settings: dict[str, Any]
    inputs: dict[str, Input]
    contents: str | None = None


class Document(Side):
    study: str
    sweep: dict[str, list[Any]] = {}
    pinned: Side | None = None


@dataclass(frozen=True)
class Record:
    path: Path
    document: Document

    @property
    def study(self) -> str:
        return self.document.study

    def open(self, study: Study, changes: dict[str, Any]) -> View:
        """The recorded view with these changes. An input among them is not looked for."""
        view, over = self._open_side(study, self.document, changes), self.document.sweep
        view.sweep({name: over[name] for name in over if name not in changes} or None)
        if pinned := self.document.pinned:
            shared = {
                name: changes[name]
                for name, entry in pinned.inputs.items()
                if name in changes and entry == self.document.inputs.get(name)
            }
            view.pinned = self._open_side(study, pinned, shared)
            view.pinned.sweep(view.over or None)
        return view

    def _open_side(self, study: Study, side: Side, changes: dict[str, Any]) -> View:
        entries = {name: entry for name, entry in side.inputs.items() if name not in changes}
        inputs = {name: self.find(name, entry) for name, entry in entries.items()}
        view = View(study, **side.settings | inputs)
        kept = [name for name in study.paths if name in inputs]
        replaced = changes.keys() & set(study.paths)
        if side.contents and kept and not replaced and _contents(view) != side.contents:
            raise self._lost(kept[0], f"{inputs[kept[0]].file} has changed since")
        view.update(**side.settings | changes)
        return view

    def find(self, name: str, entry: Input) -> Given:
        if entry.inline is not None:
            return given_path(name, entry.inline)
        places = [self.path.parent / place for place in entry.paths]
        present = list(filter(os.path.exists, places))
        for place in present:
            if entry.sha256 is None:
                return given_path(name, place, entry.label)
            given = given_tensor(name, place, entry.label, **entry.options)
            if entry.transposed:
                given = replace(given.turned(), label=given.label)
            if fingerprint([given.value]) == entry.sha256:
                return given
        problem = f"{present[0]} has changed since" if present else f"{places[0]} is missing"
        raise self._lost(name, problem)

    def _lost(self, name: str, problem: str) -> LabError:
        return LabError(
            f"{self.path} took {name} from a file, and {problem}. Give --set {name}=FILE."
        )


def unwrapped(source: Any, name: str) -> Any:
    """The input `name` of a record, if `source` is one's file or JSON object. Else `source`."""
    document = read_json(source) if isinstance(source, Path) else source
    if not isinstance(document, dict) or document.get("format") != "labkit-record":
        return source
    path = source if isinstance(source, Path) else Path("record")
    record = Record(path, read_stored(document, Document, "record", VERSION, path))
    if (entry := record.document.inputs.get(name)) is None:
        raise LabError(f"{path} is a record of the {record.study} study, and holds no {name}.")
    return entry.copied or record.find(name, entry).value


def read_record(path: Path) -> Record:
    return Record(path, read_stored(path, Document, "record", VERSION))
