"""Safetensors files, single or sharded, read one tensor at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor

from labkit.errors import LabError, within_memory
from labkit.files.documents import read_head, read_json, validated
from labkit.files.limits import check_size
from labkit.files.readers import Shelf

_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,6})\.safetensors")


class Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Entry:
    """A tensor as its file's header describes it."""

    file: Path
    name: str
    dtype: str  # the format's name, such as "I8" or "BF16"
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bits(self) -> int:
        """Return the width of one value. Every dtype's name but BOOL states it first."""
        stated = re.search(r"\d+", self.dtype)
        return int(stated[0]) if stated else 8

    def load(self) -> Tensor:
        """Read this tensor from its file."""
        return _Reader().load(self.file, self.name)


class Shards:
    """Maps many entries, opening each file once, since opening parses the whole header."""

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, *exception: object) -> None:
        for path in list(self._files):
            self.close(path)

    def close(self, path: Path) -> None:
        """Close one file, if it is open."""
        if file := self._files.pop(path, None):
            file.__exit__(None, None, None)

    def view(self, entry: Entry) -> Tensor:
        """Map a tensor from its file. Do not keep it: rewriting that crashes the process."""
        _check_torch_holds(entry)
        with _readable(entry.file):
            if entry.file not in self._files:
                self._files[entry.file] = safe_open(entry.file, "pt")
            return self._files[entry.file].get_tensor(entry.name)

    def copy(self, entry: Entry) -> Tensor:
        """Return a tensor that owns its memory."""
        check_size(entry.shape, entry.bits, entry.file)
        with within_memory(entry.file):
            return self.view(entry).clone()


class _Reader:
    """Opens each file once and maps none, so a model can keep it for as long as it lives."""

    def __init__(self) -> None:
        self._files: dict[Path, tuple[int, Any, dict[str, Entry]]] = {}

    def entries(self, path: Path) -> dict[str, Entry]:
        if not path.is_file():
            raise LabError(f"The shard {path} is missing. Download or copy it again.")
        written = path.stat().st_mtime_ns
        if path not in self._files or self._files[path][0] != written:
            _check_start(path)
            with _readable(path):
                file = safe_open(path, "pt", backend="pread")
                self._files[path] = written, file, _entries(path, file)
        return self._files[path][2]

    def load(self, path: Path, name: str) -> Tensor:
        entry = self.entries(path).get(name)
        if entry is None:
            raise LabError(f"{name} should be in {path}, which lacks it. Copy the folder again.")
        if entry.bits < 8:  # safetensors 0.8 can only map these
            with Shards() as shards:
                return shards.copy(entry)
        check_size(entry.shape, entry.bits, path)
        with _readable(path):
            return self._files[path][1].get_tensor(name)


def recognises(head: bytes) -> bool:
    """Say whether a file that starts so is a safetensors file."""
    return re.match(rb'\{\s*("[^\x00-\x1f]{2}|\}\s*$)', head[8:]) is not None


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """Return the entries and the metadata, once the file is known to be whole."""
    _check_start(path)
    # For "pt", torch would map the file as writable, which counts against a memory limit.
    with _readable(path), safe_open(path, "np") as file:
        return _entries(path, file), file.metadata() or {}


def read(*files: Path) -> Shelf:
    """Return the tensors of these files by name."""
    reader = _Reader()
    return {
        name: partial(reader.load, file, name) for file in files for name in reader.entries(file)
    }


def shard_map(index: Path) -> dict[str, Path]:
    """Return the shard of each tensor. Shards lie beside their index."""
    shards = validated(Index, read_json(index), index).weight_map
    return {name: index.parent / Path(file).name for name, file in shards.items()}


def sibling_shards(files: list[Path]) -> list[Path]:
    """Return these files, and any that names such as model-00001-of-00003 imply."""
    implied = set(files)
    for file in files:
        if part := _SHARD.fullmatch(file.name):
            stem, digits, count = part[1], len(part[2]), part[3]
            names = (f"{stem}-{n + 1:0{digits}}-of-{count}.safetensors" for n in range(int(count)))
            implied.update(map(file.with_name, names))
    return sorted(implied)


def read_index(index: Path) -> Shelf:
    """Return the tensors of the shards that an index lists."""
    reader = _Reader()
    return {name: partial(reader.load, shard, name) for name, shard in shard_map(index).items()}


def read_folder(folder: Path) -> Shelf:
    """Return the tensors of a folder's shards, by its index if it has one."""
    if indexes := sorted(folder.glob("*.safetensors.index.json")):
        return read_index(indexes[0])
    files = sibling_shards(sorted(folder.glob("[!.]*.safetensors")))
    if not files:
        raise LabError(f"{folder} is a folder without safetensors files. Name a file in it.")
    return read(*files)


def _check_start(path: Path) -> None:
    head = read_head(path, 64)
    if len(head) > 12 and not recognises(head):
        raise LabError(f"{path} is not a safetensors file. Copy it again.")


def _check_torch_holds(entry: Entry) -> None:
    if entry.bits >= 8:
        return
    if entry.dtype != "F4":
        reason = "torch has no type for those"
    elif not hasattr(torch, "float4_e2m1fn_x2"):
        reason = "torch has no type for those before 2.8"
    elif entry.shape[-1] % 2:
        reason = "torch holds those only in rows of an even length"
    else:
        return
    raise LabError(
        f"{entry.name} in {entry.file} holds {entry.bits}-bit floats ({entry.dtype}), and "
        f"{reason}. Save it in a wider type, or name another tensor of the file."
    )


def _entries(path: Path, file: Any) -> dict[str, Entry]:
    slices = {name: file.get_slice(name) for name in file.offset_keys()}
    return {
        name: Entry(path, name, part.get_dtype(), tuple(part.get_shape()))
        for name, part in slices.items()
    }


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        with within_memory(path), torch.device("cpu"):
            yield
    except (SafetensorError, OSError, RuntimeError) as error:
        raise LabError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
