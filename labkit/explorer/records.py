"""An export's JSON record: all that `labkit run` needs to make the same figure again."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any

from safetensors.torch import save

from labkit.data.documents import dump_json, read_json, stamp, stored
from labkit.errors import LabError
from labkit.explorer.inputs import Given, fingerprint, given_path, given_tensor
from labkit.explorer.study import Result
from labkit.explorer.view import View

VERSION = 1


def write_record(view: View, result: Result, path: Path) -> dict[str, bytes]:
    """The record's bytes, and those of each tensor that has no file of its own, by file name."""
    files, inputs = {}, {}
    for name, given in view.context.inputs.items():
        entry: dict[str, Any] = {"label": given.label}
        if name in view.study.tensors:
            entry |= {"sha256": fingerprint(given.value), "options": given.options}
        if given.file is not None:
            relative = os.path.relpath(given.file, path.resolve().parent)
            entry["paths"] = list(dict.fromkeys([relative, str(given.file), given.file.name]))
        elif "sha256" in entry:
            entry |= {"paths": [f"{name}-{entry['sha256'][:12]}.safetensors"], "options": {}}
            files[entry["paths"][0]] = save({name: given.value.contiguous()})
        else:
            entry["inline"] = (
                given.value if isinstance(given.value, dict) else given.value.to_dict()
            )
        inputs[name] = entry
    document = stamp("record", VERSION) | {
        "study": view.study.name,
        "settings": view.settings.model_dump(),
        "inputs": inputs,
        **{key: getattr(result, key) for key in ("origin", "data", "summary", "numbers")},
        "versions": {name: metadata.version(name) for name in ("labkit", "torch", "matplotlib")},
    }
    return files | {path.name: dump_json(document).encode()}


def read_record(path: Path, replaced: set[str]) -> tuple[str, dict[str, Any]]:
    """The study's name, and its settings and inputs. Inputs in `replaced` are not looked for."""
    document = read_json(path)
    with stored(document, "record", VERSION, path):
        wanted = {name: e for name, e in document["inputs"].items() if name not in replaced}
        inputs = {name: _find(name, entry, path) for name, entry in wanted.items()}
        return str(document["study"]), dict(document["settings"]) | inputs


def _find(name: str, entry: dict[str, Any], record: Path) -> Given:
    if "inline" in entry:
        return given_path(name, dict(entry["inline"]))
    places = [record.parent / place for place in entry["paths"]]
    present = [place for place in places if place.exists()]
    for place in present:
        if "sha256" not in entry:
            return given_path(name, place)
        given = given_tensor(name, place, entry["label"], **entry["options"])
        if fingerprint(given.value) == entry["sha256"]:
            return given
    problem = f"{present[0]} has changed since" if present else f"{places[0]} is missing"
    raise LabError(f"{record} took {name} from a file, and {problem}. Give --set {name}=FILE.")
