"""The user's inputs to a study, and where each came from."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from labkit.data.documents import existing
from labkit.data.files import load
from labkit.data.tensors import as_tensor, describe
from labkit.errors import LabError
from labkit.formats.packing import as_bytes

MAX_VALUES = 2**28  # the largest projection of a 70B model has 235 million
FILE_OPTIONS = ("name", "dtype", "shape")


@dataclass(frozen=True, eq=False)
class Given:
    value: Any  # a tensor, a Path, or a report held in memory
    label: str
    file: Path | None = None
    options: dict[str, str] = field(default_factory=dict)  # for labkit.load


def given_tensor(name: str, value: Any, label: str = "", /, **options: Any) -> Given:
    """From a tensor, an array or a file. It is copied, so later edits cannot stale a cache."""
    file, chosen = None, {key: str(option) for key, option in options.items() if option}
    if isinstance(value, str | os.PathLike):
        file = existing(value).resolve()
        tensor = load(file, **chosen)
        label = label or " ".join([file.name, chosen.get("name", "")]).strip()
    else:
        tensor = as_tensor(value, name)
    if tensor.numel() > MAX_VALUES:
        raise LabError(
            f"{name} has {tensor.numel():,} values, over the limit of {MAX_VALUES:,}. "
            "Pass some of its rows."
        )
    own = tensor if file else tensor.clone()
    return Given(own, label or f"your {name}", file, chosen)


def given_path(name: str, value: Any) -> Given:
    """From a path, or from a report that can write itself as JSON."""
    if isinstance(value, dict) or hasattr(value, "to_dict"):
        return Given(value, f"your {name}")
    path = existing(value).resolve()
    return Given(path, path.name, path)


def fingerprint(tensor: Tensor) -> str:
    digest = hashlib.sha256(describe(tensor).encode())
    digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()
