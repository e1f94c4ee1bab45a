"""An export's JSON record: all that `labkit run` needs to make the same figure again."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator
from safetensors.torch import save

from labkit.errors import LabError
from labkit.explorer.context import Context, Value
from labkit.explorer.inputs import FILE_OPTIONS, Given, fingerprint, given_path, given_tensor
from labkit.explorer.layout import WHOLE, Layout
from labkit.explorer.quantizer_setting import function_name, stored
from labkit.explorer.study import Study, UnmetError
from labkit.explorer.view import View
from labkit.files.digits import digits_of, with_digits
from labkit.files.documents import dump_json, read_json, read_stored, stamp
from labkit.files.places import find_place, place_of
from labkit.files.readers.tables import vouched_for
from labkit.files.writing import SEAL
from labkit.quant.quantizer import Quantizer, UserFunction
from labkit.torch_defaults import standard_defaults

# Version 1 has no "pinned", "sweep", "contents", "transposed" or "copy". Versions 1 and 2 have
# plain paths, a path or the data for every input, and no seal.
VERSION = 3


class StoredInput(BaseModel):
    """How a record names an input, and where to find it again."""

    label: str = ""
    paths: list[str] = []  # the places to look, from the record's folder
    sha256: str | None = None  # of a tensor
    options: dict[str, str] = {}
    transposed: bool = False
    digits: tuple[int | None, int] | None = None  # of a tensor that was read from a print
    inline: dict[str, Any] | None = None  # a document that had no file
    copied: dict[str, Any] | None = Field(None, validation_alias="copy")  # of one that had

    @model_validator(mode="after")
    def _has_known_options(self) -> "StoredInput":
        if self.options.keys() - set(FILE_OPTIONS):
            raise ValueError(f"options may hold only {', '.join(FILE_OPTIONS)}")
        return self


class StoredView(BaseModel):
    """A view's settings, inputs and sweep, as a record holds them."""

    settings: dict[str, Any]
    inputs: dict[str, StoredInput]
    contents: str | None = None
    sweep: dict[str, list[Any]] | None = None  # a pin of version 2 has the sweep of its partner
    cases: dict[str, dict[str, Any]] | None = None
    seeds: int | None = None
    y: str | None = None


class StoredRecord(StoredView):
    """The part of a record's JSON that a replay reads."""

    format_version: int = VERSION
    study: str
    pinned: StoredView | None = None
    layout: Layout = WHOLE


def versions() -> dict[str, str]:
    """Return the versions of the libraries that decide a figure's numbers and look."""
    return {name: metadata.version(name) for name in ("labkit", "torch", "matplotlib")}


def record_of(view: View, folder: Path) -> dict[str, Any]:
    """Describe a view with its pin and its sweep, and none of its data. Nothing is computed."""
    document = stamp("record", VERSION) | {"study": view.study.name} | _side(view, folder)
    if view.pinned:
        document["pinned"] = _side(view.pinned, folder)
    return document


@standard_defaults()
def write_record(
    view: View, path: Path, inputs: bool = False, layout: Layout = WHOLE
) -> dict[str, bytes]:
    """Return the record by its file's name, and with `inputs` a copy of each that has no file."""
    folder = path.resolve().parent
    document, copies = record_of(view, folder), {}
    for side, shown in ((document, view), (document.get("pinned", {}), view.pinned)):
        if shown is None:
            continue
        sheet = shown.own_sheet(whole=True)
        side["contents"] = _contents(shown)
        side |= {key: getattr(sheet, key) for key in ("origin", "data", "summary", "numbers")}
        for name, entry in side["inputs"].items():
            given = shown.context.inputs[name]
            if shown.study.stored and name in shown.study.paths:
                key = "copy" if given.file else "inline"
                entry[key] = shown.study.stored(shown.context).to_dict(folder, inputs)
            elif inputs and given.file is None:
                file, data = _copy(name, given)
                entry["paths"], copies[file] = [file], data
    if layout != WHOLE:
        document["layout"] = asdict(layout)
    document |= {"versions": versions(), "seal": SEAL}
    return copies | {path.name: dump_json(document).encode()}


def _side(view: View, folder: Path) -> dict[str, Any]:
    inputs = {name: _entry(given, folder) for name, given in view.context.inputs.items()}
    side = {"settings": view.settings.model_dump(), "inputs": inputs, "sweep": _stored(view.over)}
    extras = {"cases": _stored(view.cases), "seeds": view.seeds, "y": view.y}
    return side | {key: value for key, value in extras.items() if value}


def _stored(value: Any) -> Any:
    """Return a sweep's values or cases as JSON."""
    if isinstance(value, dict):
        return {key: _stored(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_stored, value))
    return stored(value) if isinstance(value, Quantizer | UserFunction) else value


def functions_of(views: Iterable[View]) -> list[UserFunction]:
    """Return the user's functions in these views' settings, sweeps and cases."""
    values: list[Any] = []
    for view in views:
        values += dict(view.settings).values()
        values += [value for listed in view.over.values() for value in listed]
        values += [value for case in view.cases.values() for value in case.values()]
    return list(dict.fromkeys(value for value in values if isinstance(value, UserFunction)))


def _entry(given: Given, folder: Path) -> dict[str, Any]:
    entry: dict[str, Any] = {"label": given.label}
    if given.file:
        entry["paths"] = list(dict.fromkeys([place_of(given.file, folder), given.file.name]))
    if given.sha256:
        entry |= {"sha256": given.sha256, "digits": digits_of(given.value)}
    if given.sha256 and given.file:
        entry |= {"options": given.options, "transposed": given.transposed}
    return entry


def _copy(name: str, given: Given) -> tuple[str, bytes]:
    """Return a name and the bytes for a tensor from memory, or for an upload."""
    if given.sha256:
        return f"{name}-{given.sha256[:12]}.safetensors", save({name: given.value.contiguous()})
    data = given.value.read_bytes()
    return f"{name}-{hashlib.sha256(data).hexdigest()[:12]}.upload", data


def _contents(view: View) -> str | None:
    """Return a hash of what the study read from files and folders."""
    if not any(isinstance(given.value, Path) for given in view.context.inputs.values()):
        return None
    return fingerprint(view.study.contents(view.context, view.settings))


@dataclass(frozen=True)
class Record:
    """A record that was read, and the place from which its inputs are looked for."""

    path: Path
    document: StoredRecord
    offered: Sequence[Given] = ()  # inputs at hand, matched by their hashes or else labels
    functions: Sequence[UserFunction] = ()  # at hand, matched by their names

    @property
    def study(self) -> str:
        return self.document.study

    @standard_defaults()
    def open(self, study: Study, changes: dict[str, Any]) -> View:
        """Return the recorded view with these changes. An input among them is not looked for."""
        view, over = self._open_side(study, self.document, changes), self.document.sweep or {}
        kept = {name: over[name] for name in over if name not in changes}
        self._sweep(view, self.document, kept)
        if pinned := self.document.pinned:
            shared = {
                name: changes[name]
                for name, entry in pinned.inputs.items()
                if name in changes and entry == self.document.inputs.get(name)
            }
            view.pinned = self._open_side(study, pinned, shared)
            same = pinned.sweep is None or pinned.sweep == over
            self._sweep(view.pinned, pinned, kept if same else pinned.sweep or {})
        return view

    def _sweep(self, view: View, side: StoredView, over: dict[str, list[Any]]) -> None:
        grid = {name: [self._value(name, value) for value in over[name]] for name in over}
        cases = {name: self._settings(case) for name, case in (side.cases or {}).items()}
        view.sweep(grid or None, cases, side.seeds, side.y)

    def _settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._value(name, value) for name, value in settings.items()}

    def _value(self, name: str, value: Any) -> Any:
        """Return a stored value, or the function at hand that it names."""
        if (wanted := function_name(value)) is None:
            return value
        found = [function for function in self.functions if function.name == wanted]
        if len(found) > 1:
            raise LabError(f"Several functions are named {wanted}. Give each a name of its own.")
        if not found:
            raise LabError(
                f"{self.path.name} needs the function {wanted} as {name}, and holds only its name. "
                f"Pass {name}={wanted} to labkit.explore or labkit.sweep, or put a format in its "
                f"place with --set {name}=FORMAT."
            )
        return found[0]

    def _open_side(self, study: Study, side: StoredView, changes: dict[str, Any]) -> View:
        entries = {name: entry for name, entry in side.inputs.items() if name not in changes}
        inputs = {name: self.find(name, entry) for name, entry in entries.items()}
        # A function that is replaced need not be found.
        anew = {name.removesuffix(".format") for name in changes}
        gone = {name: None for name in anew if function_name(side.settings.get(name))}
        settings = self._settings(side.settings | gone)
        view = View(study, **settings | inputs)
        files = [name for name in study.paths if name in inputs and inputs[name].file]
        replaced = changes.keys() & set(study.paths)
        if side.contents and files and not replaced and _contents(view) != side.contents:
            raise self._lost(files[0], f"{inputs[files[0]].file} has changed since")
        # Other settings may follow from a change, so it comes after the recorded ones.
        moves = {k: v for k, v in changes.items() if k not in (*study.tensors, *study.paths)}
        view.update(**settings | {k: v for k, v in changes.items() if k not in moves})
        view.update(**moves)
        for name, entry in side.inputs.items():
            given = view.context.inputs.get(name)
            if name in changes and given and entry.sha256 and given.sha256 == entry.sha256:
                view.update(**{name: replace(given, label=entry.label)})  # it is the same figure
        return view

    def find(self, name: str, entry: StoredInput) -> Given:
        """Return the input that an entry describes, or say what is needed."""
        folder = self.path.parent
        for given in self.offered:
            same = given.sha256 == entry.sha256 if entry.sha256 else given.label == entry.label
            if same:
                return given
        present = list(filter(os.path.exists, (find_place(place, folder) for place in entry.paths)))
        for place in present:
            if entry.sha256 is None:
                return given_path(name, place, entry.label)
            if found := _matching(name, place, entry, entry.options):
                return found
            with suppress(LabError):  # versions 1 and 2 may have read a table's index as data
                if found := _matching(name, place, entry, {"index": "false"} | entry.options):
                    return found
        if document := entry.inline or entry.copied:
            return Given(document, entry.label or f"your {name}", folder=folder)
        if present:
            raise self._lost(name, f"{present[0]} has changed since")
        if entry.paths:
            raise self._lost(name, f"{Path(entry.paths[0]).name} is missing")
        digest = f", with the hash {entry.sha256[:12]}" if entry.sha256 else ""
        raise self._lost(name, f"holds no copy of it ({entry.label}{digest})")

    def _lost(self, name: str, problem: str) -> LabError:
        return LabError(f"{self.path} needs {name}, and {problem}. Give --set {name}=FILE.")


def _matching(name: str, place: Path, entry: StoredInput, options: dict[str, str]) -> Given | None:
    """Return the tensor in a file, if it has the entry's hash."""
    with vouched_for():
        given = given_tensor(name, place, entry.label, **options)
    if entry.transposed:
        given = replace(given.turned(), label=given.label)
    if given.sha256 != entry.sha256:
        return None
    return replace(given, value=with_digits(given.value, entry.digits))


def stored_result(context: Context, name: str, read: Callable[..., Value]) -> Value:
    """Return the result that the input `name` holds, be it in memory, in a file or in a record.

    `read` takes the result, its file or its JSON object; the folder where its places start; and
    the files that held it, since a copy is to be no more open than those.
    """
    if name not in context.inputs:
        raise UnmetError(f"Give {name}: the result itself, or the JSON file that it saved.")
    given = context.inputs[name]
    origin = folder_of(given), (given.file,) if given.file else ()
    return context.cached(name, None, lambda: read(unwrapped(given.value, name), *origin))


def folder_of(given: Given) -> Path:
    """Return the folder at which the places in a given document start."""
    return given.value.parent if isinstance(given.value, Path) else given.folder or Path()


def unwrapped(source: Any, name: str) -> Any:
    """Return the input `name` if `source` is a record's file or JSON, and else `source` itself."""
    document = read_json(source) if isinstance(source, Path) else source
    if not isinstance(document, dict) or document.get("format") != "labkit-record":
        return source
    path = source if isinstance(source, Path) else Path("record")
    record = Record(path, read_stored(document, StoredRecord, "record", VERSION, path))
    if (entry := record.document.inputs.get(name)) is None:
        raise LabError(f"{path} is a record of the {record.study} study, and holds no {name}.")
    return entry.copied or record.find(name, entry).value


def read_record(path: Path) -> Record:
    """Read an export's record, of this version or an earlier one."""
    return Record(path, _upgraded(read_stored(path, StoredRecord, "record", VERSION)))


def _upgraded(document: StoredRecord) -> StoredRecord:
    """Give an earlier version's record the settings that mean the same today."""
    document = document.model_copy(deep=True)
    for side in filter(None, [document, document.pinned]):
        in_blocks = document.study == "scales" and side.settings.get("granularity") == "block"
        if document.format_version <= 2 and in_blocks:  # blocks were 128 x 128 at any group size
            side.settings["group_size"] = 128
        if document.study == "diagnose" and "self" in side.inputs:  # three operators' `input`
            side.inputs["input"] = side.inputs.pop("self")
    return document
