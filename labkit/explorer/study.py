"""What a study is made of: settings, a `run` that knows no figures, and panels that draw."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args

import numpy as np
import torch
from matplotlib.axes import Axes
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing.frames import Frame
from labkit.explorer.quantizer_setting import QuantizerSetting as QuantizerSetting
from labkit.explorer.quantizer_setting import (
    changed_way,
    checked_part,
    describe_parts,
    parts_with_effect,
    read_way,
)
from labkit.explorer.result import Result
from labkit.files.tensors import dtype_text
from labkit.quant.quantizer import Operand

Panel = Callable[[Any, Axes], Frame]  # draws the study's own kind of result


class IncompleteError(LabError):
    """Something is still to be given. An explorer asks for it, and does not call it a fault."""


class UnmetError(IncompleteError):
    """The study waits for a file, a device or an extra. An explorer opens all the same."""


class StudySettings(BaseModel):
    """The base of each study's Settings, whose fields are declared with `control`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    @cache
    def described(cls) -> dict[str, dict[str, Any]]:
        """Return each setting's JSON schema. A quantizer's has the type "object".

        Its parts follow it, under dotted names such as "x_quantizer.bits".
        """
        found = {}
        for name, whole in cls.model_json_schema()["properties"].items():
            found[name] = whole
            if "operand" in whole:
                found |= {f"{name}.{key}": part for key, part in describe_parts(whole).items()}
        return found

    def changed(self, changes: Mapping[str, Any]) -> Any:
        """Return a checked copy. Values may be text, torch's dtypes or NumPy's scalars."""
        new: dict[str, Any] = {}
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, value in changes.items():
            whole, dot, key = name.partition(".")
            if dot:
                parts[whole][key] = _plain(value, None)
            elif operand := self.described()[name].get("operand"):
                new[name] = read_way(name, value, getattr(self, name), operand)
            else:
                new[name] = _plain(value, type(self).model_fields[name].annotation)
        found = self._with(new).completed(self, new)
        if not parts:
            return found
        ways = {
            name: changed_way(name, getattr(found, name), keys, self.described()[name]["operand"])
            for name, keys in parts.items()
        }
        return found._with(ways).completed(found, new | ways)

    def completed(self, before: Any, changes: Mapping[str, Any]) -> Any:
        """Fill in what follows from `changes`, which made these settings from those `before`.

        It sees whole values only. Dotted parts are applied to what it returns, and it is then
        asked again.
        """
        return self

    def checked(self, name: str, value: Any) -> Any:
        """Return a value in the setting's own type, or refuse it."""
        if "." in name:
            return checked_part(name, _plain(value, None))
        self.changed({name: value})
        with suppress(LabError):
            return getattr(StudySettings.changed(self, {name: value}), name)
        return _plain(value, None)  # a study's own shorthand for several settings

    def changes_from(self, start: "StudySettings") -> dict[str, Any]:
        """Return the few changes that make these settings from `start`."""
        changes = {name: value for name, value in self if value != getattr(start, name)}
        made = start.changed(changes)  # in which `completed` may have filled in others
        return {k: value for k, value in self if k in changes or value != getattr(made, k)}

    def relevant(self, input_count: int) -> dict[str, Any]:
        """Return the settings that have an effect, given how many inputs the user gave.

        A quantizer is there as its parts.
        """
        found: dict[str, Any] = {}
        described = self.described()
        for name, value in self:
            hints = described[name]
            if hints["inputs"] and input_count not in hints["inputs"]:
                continue
            if not all(getattr(self, other) in on for other, on in hints["when"].items()):
                continue
            if "operand" in hints:
                parts = parts_with_effect(value, hints["operand"])
                found |= {f"{name}.{key}": part for key, part in parts.items()}
            else:
                found[name] = value
        return found

    def _with(self, values: Mapping[str, Any]) -> Any:
        try:
            return type(self)(**dict(self) | dict(values))
        except ValidationError as error:
            problems = (f"{e['loc'][0]} is {e['input']!r}. {e['msg']}." for e in error.errors())
            raise LabError(" ".join(problems)) from None


def control(
    default: Any,
    title: str,
    description: str,
    *,
    between: tuple[float, float] | None = None,
    step: float | None = None,
    log: bool = False,
    when: Mapping[str, Sequence[Any]] | None = None,
    with_inputs: Sequence[int] | None = None,
    of_file: bool = False,
    role: Literal["choice", "data", "view"] = "choice",
    axis: str = "",
) -> Any:
    """Declare a setting, with the control that an explorer shows for it.

    The control shows `when` other settings have these values, and `with_inputs` these numbers of
    the user's inputs. One that is `of_file` starts afresh with each new file.

    Its `role` is "data" if it picks what is studied, and "view" if it picks only what is shown.
    A sweep stars only a "choice", and labels its `axis` with this quantity and unit.
    """
    low, high = between or (None, None)
    hints: dict[str, Any] = {"step": step, "log": log, "when": when or {}}
    hints |= {"inputs": with_inputs, "of_file": of_file, "role": role, "axis": axis}
    return Field(
        default, title=title, description=description, ge=low, le=high, json_schema_extra=hints
    )


def quantizer_control(
    title: str,
    description: str,
    *,
    when: Mapping[str, Sequence[Any]] | None = None,
    operand: Operand = "x",
) -> Any:
    """Declare a QuantizerSetting, which starts as None. Its title starts that of each part.

    The channels of the `operand` "weight" are its rows.
    """
    declared = control(None, title, description, when=when)
    declared.json_schema_extra["operand"] = operand
    return declared


@dataclass(frozen=True)
class Preset:
    """A thing to try. Settings that it does not name go to their defaults."""

    name: str
    claim: str  # what the figure then shows; a test asserts it
    settings: Mapping[str, Any] = field(default_factory=dict)
    against: Mapping[str, Any] | None = None  # how a pinned view beside it differs


@dataclass(frozen=True)
class Remedy:
    """A change of settings that was tried on the user's data, and what it gained there."""

    label: str
    changes: dict[str, Any]
    gain_db: float


@dataclass(frozen=True)
class Study:
    """All that an explorer needs to know of a study. Its module holds one as STUDY."""

    name: str
    settings: type[StudySettings]
    run: Callable[[Context, Any], Result]
    panels: Sequence[Sequence[Panel]]  # rows of the figure
    tensors: tuple[str, ...] = ()  # inputs that are tensors
    # Further rows, which only some results have, such as those from a device.
    more_panels: Callable[[Any], Sequence[Sequence[Panel]]] = field(
        default=lambda result: (), kw_only=True
    )
    paths: tuple[str, ...] = ()  # inputs that are files or folders
    tall: bool = field(default=False, kw_only=True)  # each row of panels fills a screen
    slow: bool = False  # waits for a Run button
    # What a run costs, in a sentence, where these settings are too slow even to open without Run.
    cost: Callable[[Context, Any], str | None] = lambda context, settings: None
    presets: Sequence[Preset] = ()
    # Whether the inputs are those that the presets' claims were checked on.
    suits_presets: Callable[[Context], bool] = lambda context: not context.inputs
    # Menus that depend on the inputs, by setting. A slider runs from the first to the last.
    choices: Callable[[Context, Any], dict[str, list[str]]] | None = None
    # Menu entries that do the same as another on this data, by setting. A menu shows the other.
    twins: Callable[[Context, Any], dict[str, dict[str, str]]] = lambda context, settings: {}
    # For a form: the inputs that it takes now, each with a hint. Otherwise it takes all.
    slots: Callable[[Context, Any], dict[str, str]] | None = None
    # What it read from its paths, as text and tensors. A replay checks that this is unchanged.
    contents: Callable[[Context, Any], Iterable[Any]] = lambda context, settings: ()
    # The result that its one path holds, such as a survey. A record has a copy, from `to_dict`.
    stored: Callable[[Context], Any] | None = None
    # What gains on this data, best first. It may be slow, so no slider waits for it.
    remedies: Callable[[Context, Any], list[Remedy]] | None = None

    def check_names(self, names: Iterable[str], known: Sequence[str]) -> None:
        """Refuse a name that is not among `known`, and suggest the nearest."""
        for name in names:
            if name not in known:
                near = difflib.get_close_matches(str(name), known, 1)
                guess = f" Did you mean {near[0]}?" if near else ""
                whole = str(name).partition(".")[0]
                parts = [each for each in known if each.startswith(f"{whole}.")]
                takes = ", ".join(parts or [each for each in known if "." not in each]) or "none"
                raise LabError(f"{self.name} has no {name!r}.{guess} It takes {takes}.")

    def describe_setting(self, setting: str) -> dict[str, Any]:
        """Return the JSON schema of a setting, or of a quantizer's part, with its hints."""
        return self.settings.described()[setting]

    def role_of(self, setting: str) -> str:
        """Say whether a setting is a "choice", picks the "data", or only changes the "view"."""
        return str(self.describe_setting(setting)["role"])

    def title_of(self, setting: str) -> str:
        """Return the label of a setting's control."""
        return str(self.describe_setting(setting)["title"])


def _plain(value: Any, annotation: Any) -> Any:
    if isinstance(value, type | torch.dtype | np.dtype):
        return dtype_text(value)
    if isinstance(value, str):
        # pydantic reads numbers and booleans from text, but not the entries of a menu.
        menu = {str(entry).lower(): entry for entry in get_args(annotation)}
        return menu.get(value.lower(), value)
    return value.item() if getattr(value, "shape", None) == () else value
