"""The user's inputs to a study, and where each came from."""

import hashlib
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from labkit.data.documents import existing
from labkit.data.files import load
from labkit.data.tensors import as_tensor, describe
from labkit.errors import LabError
from labkit.formats.packing import as_bytes

MAX_VALUES = 2**28  # the largest projection of a 70B model has 235 million
FILE_OPTIONS = ("name", "dtype", "shape")
HELD, _TURNED = "held:", ", transposed"
_HELD: "WeakValueDictionary[str, Given]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Given:
    value: Any  # a tensor, a Path, or a report held in memory
    label: str
    file: Path | None = None  # None where no lasting file holds it, as after an upload
    options: dict[str, str] = field(default_factory=dict)  # for labkit.load
    transposed: bool = False  # since it was read from the file
    handle: str = field(init=False, default_factory=lambda: HELD + secrets.token_hex(4))

    def __post_init__(self) -> None:
        _HELD[self.handle] = self

    def turned(self) -> "Given":
        """The tensor with its last two axes swapped."""
        if self.value.dim() < 2:
            raise LabError(f"{self.label} is {describe(self.value)}, which has nothing to swap.")
        label = self.label.removesuffix(_TURNED) if self.transposed else self.label + _TURNED
        return replace(
            self, value=self.value.mT.contiguous(), label=label, transposed=not self.transposed
        )

    @property
    def code(self) -> str:
        """Python for this very input. A variable's name could stand for other data."""
        if self.file is None:
            return repr(self.handle)
        near = self.file.is_relative_to(Path.cwd())
        path = repr(str(self.file.relative_to(Path.cwd()) if near else self.file))
        if not self.options and not self.transposed:
            return path
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"labkit.load({path}{options}){'.mT' if self.transposed else ''}"


def held(handle: str) -> Given:
    if handle not in _HELD:
        raise LabError(
            f"{handle} stood for an upload or a tensor that an open explorer held, and that is "
            "gone. Pass the tensor or its file in its place."
        )
    return _HELD[handle]


def given_tensor(name: str, value: Any, label: str = "", /, **options: Any) -> Given:
    """From a tensor, an array or a file. It is copied, so later edits cannot stale a cache."""
    file, chosen = None, {key: str(option) for key, option in options.items() if option}
    if isinstance(value, str | os.PathLike):
        file = existing(value).resolve()
        tensor = load(file, **chosen)
        label = label or " ".join([file.name, chosen.get("name", "")]).strip()
    else:
        tensor = as_tensor(value, name)
        label = label or getattr(value, "labkit_label", f"your {name}")
    if tensor.numel() > MAX_VALUES:
        raise LabError(
            f"{name} has {tensor.numel():,} values, over the limit of {MAX_VALUES:,}. "
            "Pass some of its rows."
        )
    return Given(tensor if file else tensor.clone(), label, file, chosen)


def given_path(name: str, value: Any, label: str = "") -> Given:
    """From a path, or from a report that can write itself as JSON."""
    if isinstance(value, dict) or hasattr(value, "to_dict"):
        return Given(value, f"your {name}")
    path = existing(value).resolve()
    return Given(path, label or path.name, path)


def fingerprint(parts: Iterable[Tensor | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(describe(part).encode())
            digest.update(as_bytes(part).numpy().data)
        else:
            digest.update(part.encode(errors="backslashreplace"))
    return digest.hexdigest()
