"""The tensors of a saved case, so that any explorer can open them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.data.documents import read_json, stored
from labkit.data.readers import Shelf
from labkit.data.readers.binary import read_bytes
from labkit.data.tensors import read_dtype
from labkit.errors import LabError

VERSION = 2  # adds lists of tensors, memory formats and "observed_is"


def case_file(path: Path) -> Path:
    return path / "case.json" if path.is_dir() else path


def recognises(path: Path) -> bool:
    return case_file(path).name == "case.json" and case_file(path).is_file()


def read_part(file: Path, name: str, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LabError(f"{file} names {name}, which is outside the case's folder.")
    return read_bytes(file.parent / name, 0, dtype, tuple(shape))


def read(path: Path) -> Shelf:
    """Inputs go by their argument's name, and outputs by names such as "observed.y"."""
    file = case_file(path)
    document = read_json(file)

    def load(entry: dict[str, Any]) -> Tensor:
        with stored(document, "case", VERSION, file):
            tensor = read_part(file, entry["tensor"], read_dtype(entry["dtype"]), entry["shape"])
            return tensor.permute(entry["permute"])

    with stored(document, "case", VERSION, file):
        entries = dict(document["arguments"])
        for name, entry in document["arguments"].items():
            entries |= {f"{name}.{index}": item for index, item in enumerate(entry.get("list", []))}
        for kind in ("golden", "observed"):
            entries |= {f"{kind}.{name}": entry for name, entry in document[kind].items()}
        return {name: partial(load, entry) for name, entry in entries.items() if "tensor" in entry}
