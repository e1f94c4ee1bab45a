"""Where a checkpoint's layers lie, by block and kind, so that an audit can map its findings."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

from labkit.extras.checkpoints.folder import Folder

State = Literal["quantized", "float", "unread"]
# The kinds that are no layer of a block.
WHOLE_BLOCK, OUTSIDE, FILES = "the whole block", "outside the blocks", "whole files"
# Exporters, and releases of transformers, nest the same tensors under different wrappers.
_WRAPPERS = {"model", "language_model", "module"}
_BLOCK = re.compile(r"layers\.(\d{1,9})(?:\.(.+))?")
_FILE = re.compile(r"\.(json|safetensors|bin|pt)$")


@dataclass(frozen=True)
class LayerCount:
    """Each of `blocks` has so many layers of this kind and state. Experts share a kind."""

    kind: str
    state: State
    count: int
    blocks: tuple[int, ...]  # none for what is outside them


def plain_name(name: str) -> str:
    """Return a tensor's or layer's name without what differs from one exporter to another."""
    words = [word for word in name.split(".") if word not in _WRAPPERS]
    return ".".join(words).replace(".weight_packed", ".weight")


def block_of(name: str) -> int | None:
    """Return the language model's block that holds a tensor or layer, if any does."""
    found = _BLOCK.fullmatch(plain_name(name))
    return int(found[1]) if found else None


def kind_of(layer: str) -> str:
    """Return a layer's name within its block, or say that it is a file or outside the blocks."""
    if _FILE.search(layer):
        return FILES
    if not (found := _BLOCK.fullmatch(plain_name(layer))):
        return OUTSIDE
    if not found[2]:
        return WHOLE_BLOCK
    if "norm" in found[2].rpartition(".")[2]:
        return "norms"
    words = [word for word in found[2].split(".") if not word.isdecimal()]
    start = next((at for at, word in enumerate(words) if "expert" in word), 0)
    return ".".join(words[start:])


def count_layers(folder: Folder) -> tuple[LayerCount, ...]:
    """Count the stored layers, and those that the index lists in a shard that cannot be read."""
    states: dict[str, State] = {
        layer: "quantized" if layer in folder.layouts else "float" for layer in folder.layers
    }
    for tensor in folder.lost:
        states[tensor.rpartition(".")[0]] = "unread"
    counts = Counter((kind_of(layer), state, block_of(layer)) for layer, state in states.items())
    alike: defaultdict[tuple[str, State, int], list[int]] = defaultdict(list)
    for (kind, state, block), count in counts.items():
        alike[kind, state, count] += [] if block is None else [block]
    return tuple(LayerCount(*key, tuple(sorted(alike[key]))) for key in sorted(alike))
