"""Safetensors files, single or sharded, read one tensor at a time."""

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from labkit.data.documents import parse_json, read_head, read_json, well_formed
from labkit.data.readers import Shelf
from labkit.data.tensors import check_size
from labkit.errors import LabError

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"(.+)-(\d+)-of-(\d{1,6})\.safetensors")


@dataclass(frozen=True)
class Entry:
    """A tensor as its file's header describes it."""

    file: Path
    name: str
    dtype: str  # the format's name, such as "I8" or "BF16"
    shape: tuple[int, ...]
    size: int  # bytes

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def load(self) -> Tensor:
        with Shards() as shards:
            return shards.copy(self)


class Shards:
    """Reads many entries, opening each file once, since opening parses the whole header."""

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, *exception: object) -> None:
        for path in list(self._files):
            self.close(path)

    def close(self, path: Path) -> None:
        if file := self._files.pop(path, None):
            file.__exit__(None, None, None)

    def view(self, entry: Entry) -> Tensor:
        """Mapped from the file. Do not keep it: it crashes the process if that is rewritten."""
        try:
            if entry.file not in self._files:
                self._files[entry.file] = safe_open(entry.file, "pt")
            return self._files[entry.file].get_tensor(entry.name)
        except (SafetensorError, OSError, RuntimeError) as error:
            raise LabError(f"{entry.file} is damaged ({error}). Copy it again.") from None

    def copy(self, entry: Entry) -> Tensor:
        check_size([entry.size], 1, entry.file)
        return self.view(entry).clone()


def recognises(head: bytes) -> bool:
    return re.match(rb'\{\s*("[^\x00-\x1f]{2}|\}\s*$)', head[8:]) is not None


def read_header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries and the metadata, once the file is known to be whole."""
    head, actual = read_head(path, 64), path.stat().st_size
    length = int.from_bytes(head[:8], "little")
    if not recognises(head) and actual > 12:
        raise LabError(f"{path} is not a safetensors file. Copy it again.")
    if length > _MAX_HEADER_BYTES:
        raise LabError(f"{path} claims a header of {length:,} bytes, so it is damaged.")
    if 8 + length > actual:
        raise LabError(f"{path} is truncated inside its header. Copy it again.")
    header = parse_json(read_head(path, 8 + length)[8:].decode(errors="replace"), path)
    metadata, entries, needed = header.pop("__metadata__", None) or {}, {}, 8 + length
    with well_formed(path):
        for name, item in header.items():
            shape, (start, stop) = tuple(map(int, item["shape"])), item["data_offsets"]
            entries[name] = Entry(path, name, item["dtype"], shape, stop - start)
            needed = max(needed, 8 + length + stop)
    if needed > actual:
        raise LabError(
            f"{path} is truncated or damaged: its header needs {needed:,} bytes, and it has "
            f"{actual:,}. Copy it again."
        )
    return entries, metadata


def read(path: Path) -> Shelf:
    return {name: entry.load for name, entry in read_header(path)[0].items()}


def shard_map(index: Path) -> dict[str, Path]:
    """The shard of each tensor. Shards lie beside their index."""
    document = read_json(index)
    with well_formed(index):
        return {name: index.with_name(Path(f).name) for name, f in document["weight_map"].items()}


def sibling_shards(files: list[Path]) -> list[Path]:
    """These files, and any that names such as model-00001-of-00003 imply."""
    implied = set(files)
    for file in files:
        if part := _SHARD.fullmatch(file.name):
            stem, digits, count = part[1], len(part[2]), part[3]
            names = (f"{stem}-{n + 1:0{digits}}-of-{count}.safetensors" for n in range(int(count)))
            implied.update(map(file.with_name, names))
    return sorted(implied)


def read_index(index: Path) -> Shelf:
    return {name: partial(_from_shard, shard, name) for name, shard in shard_map(index).items()}


def read_folder(folder: Path) -> Shelf:
    if indexes := sorted(folder.glob("*.safetensors.index.json")):
        return read_index(indexes[0])
    files = sibling_shards(sorted(folder.glob("[!.]*.safetensors")))
    if not files:
        raise LabError(f"{folder} is a folder without safetensors files. Name a file in it.")
    return {name: load for file in files for name, load in read(_present(file)).items()}


def _present(shard: Path) -> Path:
    if not shard.is_file():
        raise LabError(f"The shard {shard} is missing. Download or copy it again.")
    return shard


def _from_shard(shard: Path, name: str) -> Tensor:
    entries = read_header(_present(shard))[0]
    if name not in entries:
        raise LabError(f"The index puts {name} in {shard}, which lacks it. Copy both again.")
    return entries[name].load()
