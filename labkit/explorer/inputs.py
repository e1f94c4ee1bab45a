"""The user's inputs to a study, and where each came from."""

import hashlib
import os
import secrets
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from labkit.ascend.formats.packing import as_bytes
from labkit.errors import LabError, LabWarning
from labkit.files.digits import digits_of, with_digits
from labkit.files.documents import existing
from labkit.files.limits import at_most, check_size
from labkit.files.loading import load
from labkit.files.tensors import as_tensor, describe, dtype_text
from labkit.metrics import differs, pieces

MAX_VALUES = 2**28  # the largest projection of a 70B model has 235 million
_SWITCHES = ("header", "index")
FILE_OPTIONS = ("name", "dtype", "shape", *_SWITCHES)
_ANSWERS = {"true": True, "yes": True, "false": False, "no": False}
HELD, _TURNED, _DOUBTED = "held:", ", transposed", ", read with a warning"
_HELD: "WeakValueDictionary[str, Given]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Maker:
    """A call that makes some inputs again from a file. It takes their names, and returns a dict."""

    function: str
    source: "Given"
    argument: str  # as Python, and so are the keywords
    keywords: tuple[str, ...] = ()

    def code(self, names: Iterable[str], *, folders: bool) -> str:
        """Return Python that passes these inputs as keywords."""
        parts = [self.source.code(folders=folders), self.argument, *map(repr, names)]
        return f"**{self.function}({', '.join([*parts, *self.keywords])})"


@dataclass(frozen=True, eq=False)
class Given:
    """One of the user's inputs, with what is needed to name it and to read it again."""

    value: Any  # a tensor, a Path, or a report held in memory
    label: str
    file: Path | None = None  # None where no lasting file holds it, as after an upload
    options: dict[str, str] = field(default_factory=dict)  # for labkit.load
    transposed: bool = False  # since it was read from the file
    doubts: tuple[str, ...] = ()  # what labkit.load warned of
    folder: Path | None = None  # of the record that held a document, whose places start there
    made: tuple[Maker, str] | None = None  # the call that gives it, and its name there
    handle: str = field(init=False, default_factory=lambda: HELD + secrets.token_hex(4))

    def __post_init__(self) -> None:
        _HELD[self.handle] = self

    @cached_property
    def sha256(self) -> str:
        """The hash of a tensor's type, shape and values, or "" for any other input."""
        return fingerprint([self.value]) if isinstance(self.value, Tensor) else ""

    def turned(self) -> "Given":
        """Return the input with its tensor's last two axes swapped."""
        if self.value.dim() < 2:
            raise LabError(f"{self.label} is {describe(self.value)}, which has nothing to swap.")
        label = self.label.removesuffix(_TURNED) if self.transposed else self.label + _TURNED
        value = with_digits(self.value.mT.contiguous(), digits_of(self.value))
        return replace(self, value=value, label=label, transposed=not self.transposed)

    def code(self, *, folders: bool = True) -> str:
        """Return Python for this very input. A variable's name could stand for other data."""
        if self.file is None:
            return repr(self.handle)
        near = self.file.is_relative_to(Path.cwd())
        path = str(self.file.relative_to(Path.cwd()) if near else self.file)
        path = repr(path if folders or path == self.file.name else f".../{self.file.name}")
        if not self.options and not self.transposed:
            return path
        options = "".join(f", {key}={value!r}" for key, value in _keywords(self.options).items())
        return f"labkit.load({path}{options}){'.mT' if self.transposed else ''}"


def inputs_code(inputs: Mapping[str, Given], *, folders: bool) -> list[str]:
    """Return the arguments that pass these inputs. Those of one maker share one call."""
    parts: list[str] = []
    by_maker: dict[Maker, list[str]] = {}
    for name, given in inputs.items():
        if given.made and given.made[1] == name and not given.transposed:
            by_maker.setdefault(given.made[0], []).append(name)
        else:
            parts.append(f"{name}={given.code(folders=folders)}")
    return parts + [maker.code(names, folders=folders) for maker, names in by_maker.items()]


def held(handle: str) -> Given:
    """Return the input that a handle in an explorer's line of code stands for."""
    if handle not in _HELD:
        raise LabError(
            f"{handle} stood for an upload or a tensor that an open explorer held, and that is "
            "gone. Pass the tensor or its file in its place."
        )
    return _HELD[handle]


def given_tensor(name: str, value: Any, label: str = "", /, **options: Any) -> Given:
    """Read a tensor, an array or a file. It is copied, so later edits cannot stale a cache."""
    if options.get("dtype") is not None:
        options["dtype"] = dtype_text(options["dtype"])
    chosen = {key: str(option) for key, option in options.items() if option not in (None, "")}
    with at_most(MAX_VALUES):
        if isinstance(value, str | os.PathLike):
            given = _from_file(existing(value).resolve(), label, chosen)
            check_size(given.value.shape, 8 * given.value.itemsize, name)  # text has no header
            return given
        tensor = as_tensor(value, name)
        check_size(tensor.shape, 8 * tensor.itemsize, name)
    label = label or getattr(value, "labkit_label", f"your {name}")
    return Given(with_digits(tensor.clone(), digits_of(value)), label, None, chosen)


def _from_file(file: Path, label: str, options: dict[str, str]) -> Given:
    """Load a file and keep its warnings, since nobody sees what a widget's callback prints."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", LabWarning)
        tensor = load(file, **_keywords(options))
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    doubts = tuple(str(each.message) for each in caught if issubclass(each.category, LabWarning))
    label = label or " ".join([file.name, options.get("name", "")]).strip()
    if doubts and _DOUBTED not in label:  # a record's label has it already
        label += _DOUBTED
    return Given(tensor, label, file, options, doubts=doubts)


def _keywords(options: dict[str, str]) -> dict[str, Any]:
    """Make keywords for labkit.load from the text of a form, a record or the command line."""
    keywords: dict[str, Any] = dict(options)
    for key in options.keys() & _SWITCHES:
        if options[key].lower() not in _ANSWERS:
            raise LabError(f"{key} is {options[key]!r}, but must be true or false.")
        keywords[key] = _ANSWERS[options[key].lower()]
    return keywords


def given_path(name: str, value: Any, label: str = "") -> Given:
    """Take a path, or a report that can write itself as JSON, as an input."""
    if isinstance(value, dict) or hasattr(value, "to_dict"):
        return Given(value, f"your {name}")
    path = existing(value).resolve()
    return Given(path, label or path.name, path)


def same_inputs(first: Mapping[str, Given], second: Mapping[str, Given]) -> bool:
    """Say whether two views hold the same data, however each came by it."""
    return first.keys() == second.keys() and all(
        _same(first[name].value, second[name].value) for name in first
    )


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and not any(
            differs(*piece).any() for piece in pieces(first, second)
        )
    if first != second:
        return False
    # An audit is a list, and two with the same findings may be of different exports.
    return not isinstance(first, list) or vars(first) == vars(second)


def fingerprint(parts: Iterable[Tensor | str]) -> str:
    """Return the SHA-256 of texts and tensors, each tensor with its type and shape."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(describe(part).encode())
            digest.update(as_bytes(part).numpy().data)
        else:
            digest.update(part.encode(errors="backslashreplace"))
    return digest.hexdigest()
