"""The controls beside a figure: one for each setting, the sweep form, and a slot for each input.

The page builds them from the descriptions that are made here.
"""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.inputs import FILE_OPTIONS, Given, given_path, given_tensor
from labkit.explorer.layout import Layout
from labkit.explorer.sheet import value_text
from labkit.explorer.sweeps import usual_values
from labkit.explorer.view import View
from labkit.files.tensors import describe

MAX_UPLOAD_BYTES = 2**31
# These say what they hold. For them, a dtype or a shape converts one file and describes no other.
_DESCRIBED = (".npy", ".npz", ".pt", ".pth", ".safetensors", ".json", ".csv", ".tsv", ".txt")


def describe_controls(view: View) -> list[dict[str, Any]]:
    """Describe a control for each setting that has an effect. A quantizer's stand together."""
    schema, menus, twins = view.study.settings.described(), view.menus, view.twins
    controls: list[dict[str, Any]] = []
    swept = view.swept
    for name, value in view.relevant.items():
        field, (whole, _, part) = schema[name], name.partition(".")
        group = schema[whole]["title"] if part else ""
        control = {
            "name": name,
            "title": field["title"].removeprefix(f"{group} "),
            "help": field["description"],
            "group": group,
            "heads": bool(group) and not any(each["group"] == group for each in controls),
            "swept": name in swept,
        }
        control |= _control(field, value, menus.get(name), twins.get(name, {}))
        if part == "format":
            control["kind"] = "openMenu"
        controls.append(control)
    return controls


def describe_sweep(view: View) -> dict[str, Any]:
    """Describe what can be swept and plotted, with values to suggest, and the sweep at hand."""
    menus, twins, settings = view.menus, view.twins, []
    for name, field in view.study.settings.described().items():
        if field["type"] != "object":  # a quantizer is swept by its parts
            values = menus.get(name) or usual_values(field)
            values = [value for value in values if value not in twins.get(name, {})]
            settings.append({"name": name, "title": field["title"], "values": _listed(values)})
    return {
        "settings": settings,
        "numbers": [{"name": name, "title": label} for name, label in view.plottable.items()],
        "over": [{"name": name, "values": _listed(values)} for name, values in view.over.items()],
        "y": view.y or "",
        "seeds": str(view.seeds or ""),
        "cases": [{"name": name, "settings": view.case_text(name)} for name in view.cases],
    }


def change_case(view: View, name: str, *, add: bool) -> None:
    """Keep the view's choices as a case of its sweeps, or remove the case of that name."""
    cases = dict(view.cases)
    if not add:
        cases.pop(name, None)
    elif name.strip():
        cases[name.strip()] = view.as_case()
    else:
        raise LabError("A case needs a name, which labels its curve. Type one, and add it again.")
    view.sweep(view.over or None, cases, view.seeds, view.y)


def read_layout(panel: str = "", width: str = "", text: bool = True) -> Layout:
    """Return the layout that the fields above the download buttons ask for."""
    try:
        inches = float(width) if width.strip() else None
    except ValueError:
        raise LabError(f"The width is {width!r}. Give a number of inches, such as 3.3.") from None
    return Layout(panel or None, inches, text)


def _control(
    field: dict[str, Any], value: Any, menu: list[str] | None, twins: dict[str, str]
) -> dict[str, Any]:
    if field["type"] == "boolean":
        return {"kind": "checkbox", "value": value}
    if "enum" in field:
        entries = [entry for entry in dict.fromkeys([*field["enum"], value]) if entry not in twins]
        return {"kind": "menu", "value": twins.get(value, value), "entries": entries}
    if field["type"] == "string" and field["of_file"]:
        entries = list(dict.fromkeys(["", *(menu or ()), value]))
        return {"kind": "menu", "value": value, "entries": entries}
    if field["type"] == "string":
        return {"kind": "text", "value": value}
    low, high = (int(menu[0]), int(menu[-1])) if menu else (field["minimum"], field["maximum"])
    scale = {"low": low, "high": high, "step": field["step"] or 1, "log": field["log"]}
    return {"kind": "slider", "value": value, "whole": field["type"] == "integer", **scale}


def _listed(values: list[Any]) -> str:
    return ", ".join(map(value_text, values))


class Slot:
    """A place under "Your own files", which takes a path or an upload for one of a study's inputs.

    Its fields describe the input that the view holds, or else a file that failed to load.
    """

    def __init__(self, name: str, is_tensor: bool) -> None:
        self.name, self._is_tensor = name, is_tensor
        self._keys = ("path", *FILE_OPTIONS) if is_tensor else ("path",)
        self._folder: TemporaryDirectory[str] | None = None
        self._arriving: Path | None = None
        self._given: Given | None = None
        self._given_upload: Path | None = None  # the file that `_given` was read from
        self._upload: Path | None = None  # the file that an empty path stands for
        self.fields = dict.fromkeys(self._keys, "")

    def follow(self, given: Given | None, *, put_back: bool = False) -> None:
        """Fill the fields from the view's input, if that is a new one or `put_back` is true."""
        if given is self._given and not put_back:
            return
        if given is not self._given:
            self._given, self._given_upload = given, None
        known = {"path": str(given.file or ""), **given.options} if given else {}
        self.fields = {key: known.get(key, "") for key in self._keys}
        self._upload = self._given_upload

    def describe(self, hint: str) -> dict[str, Any]:
        """Describe the slot for the page, with nothing that names a folder."""
        given, holds = self._given, "empty"
        if given is not None:
            is_tensor = isinstance(given.value, Tensor)
            holds = f"{given.label} ({describe(given.value)})" if is_tensor else given.label
        kind = {"tensor": self._is_tensor, "filled": given is not None}
        return {"name": self.name, "hint": hint, "holds": holds, **kind}

    def describe_privately(self) -> dict[str, Any]:
        """Describe its fields and warnings, which a notebook must not save."""
        return {"fields": self.fields, "doubts": list(self._given.doubts if self._given else ())}

    def receive(self, file: str, size: int, start: int, piece: bytes) -> Path | None:
        """Store a piece of an upload where only this user can read it. Return it once whole."""
        if size > MAX_UPLOAD_BYTES:
            raise LabError(
                f"{file} is over the upload limit of {MAX_UPLOAD_BYTES >> 30} GiB. Copy it to the "
                "server, and give its path."
            )
        if start == 0:
            self._folder = self._folder or TemporaryDirectory(prefix="labkit-")
            self._arriving = Path(mkdtemp(dir=self._folder.name), Path(file).name)
            self._arriving.touch(0o600)
        if self._arriving is None or os.path.getsize(self._arriving) != start:
            raise LabError(f"A piece of {file} was lost on the way. Upload it again.")
        with self._arriving.open("ab") as stream:
            stream.write(piece)
        return self._arriving if start + len(piece) == size else None

    def load(self, typed: dict[str, str], upload: Path | None = None) -> Given | None:
        """Read the upload, or else the file that the fields name. Return None if there is none."""
        fields = {key: typed.get(key, self.fields[key]).strip() for key in self._keys}
        fields["path"] = "" if upload else fields["path"].strip("\"'")  # Windows adds quotes
        if upload or fields["path"] != self.fields["path"]:
            self._forget_options(fields, upload or Path(fields["path"]))
            self._upload = upload
        self.fields = fields
        source = self._upload or fields["path"]
        if not source:
            if self._given and self._given.file:  # only Clear removes an input
                self.follow(self._given, put_back=True)
            return None
        if self._is_tensor:
            given = given_tensor(self.name, source, **{key: fields[key] for key in FILE_OPTIONS})
        else:
            given = given_path(self.name, source)
        # An upload goes when the explorer closes, so nothing may point to its file.
        self._given = replace(given, file=None) if self._upload else given
        self._given_upload = self._upload
        return self._given

    def transposed(self) -> Given | None:
        """Swap the last two axes of its tensor, and return the new input."""
        self._given = self._given and self._given.turned()
        self.follow(self._given, put_back=True)
        return self._given

    def close(self) -> None:
        """Delete its uploads."""
        if self._folder:
            self._folder.cleanup()

    def _forget_options(self, fields: dict[str, str], new: Path) -> None:
        """Empty what described the last file. Raw bytes keep dtype and shape, which they need."""
        if not (self._upload or self.fields["path"]):
            return
        is_raw = new.suffix.lower() not in _DESCRIBED
        for key in self._keys[1:]:
            if fields[key] == self.fields[key] and not (is_raw and key in ("dtype", "shape")):
                fields[key] = ""
