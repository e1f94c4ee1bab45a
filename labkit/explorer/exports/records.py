"""An export's JSON record: all that `labkit run` needs to make the same figure again."""

import hashlib
import os
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from safetensors.torch import save

from labkit.data.documents import dump_json, read_json, stamp, stored, well_formed
from labkit.errors import LabError
from labkit.explorer.inputs import Given, fingerprint, given_path, given_tensor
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


@dataclass(frozen=True)
class Record:
    path: Path
    study: str
    document: dict[str, Any]

    def open(self, study: Study, changes: dict[str, Any]) -> View:
        """The recorded view with these changes. An input among them is not looked for."""
        with well_formed(self.path):
            view = self._open_side(study, self.document, changes)
            over = self.document.get("sweep", {})
            view.sweep({name: over[name] for name in over if name not in changes} or None)
            if pinned := self.document.get("pinned"):
                inputs = self.document["inputs"]
                shared = {
                    name: changes[name]
                    for name, entry in pinned["inputs"].items()
                    if name in changes and entry == inputs.get(name)
                }
                view.pinned = self._open_side(study, pinned, shared)
                view.pinned.sweep(view.over or None)
        return view

    def _open_side(self, study: Study, side: dict[str, Any], changes: dict[str, Any]) -> View:
        entries = {name: entry for name, entry in side["inputs"].items() if name not in changes}
        inputs = {name: self.find(name, entry) for name, entry in entries.items()}
        view = View(study, **side["settings"] | inputs)
        replaced = changes.keys() & set(study.paths)
        if side.get("contents") and not replaced and _contents(view) != side["contents"]:
            name = next(name for name in study.paths if name in inputs)
            raise self._lost(name, f"{inputs[name].file} has changed since")
        view.update(**side["settings"] | changes)
        return view

    def find(self, name: str, entry: dict[str, Any]) -> Given:
        if "inline" in entry:
            return given_path(name, dict(entry["inline"]))
        places = [self.path.parent / place for place in entry["paths"]]
        present = [place for place in places if place.exists()]
        for place in present:
            if "sha256" not in entry:
                return given_path(name, place, entry["label"])
            given = given_tensor(name, place, entry["label"], **entry["options"])
            if entry.get("transposed"):
                given = replace(given.turned(), label=given.label)
            if fingerprint([given.value]) == entry["sha256"]:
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
    with stored(document, "record", VERSION, path):
        if name not in document["inputs"]:
            raise LabError(
                f"{path} is a record of the {document['study']} study, and holds no {name}."
            )
        entry = document["inputs"][name]
        return (
            entry.get("copy") or Record(path, document["study"], document).find(name, entry).value
        )


def read_record(path: Path) -> Record:
    document = read_json(path)
    with stored(document, "record", VERSION, path):
        return Record(path, str(document["study"]), document)
