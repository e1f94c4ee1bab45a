"""The bytes of weights that the server keeps on its fullest card, from the headers alone.

What it keeps follows `get_weight`, the `get_*_param` methods and `process_weights_after_loading`
in vllm-ascend's quantization/methods, with the server's default settings.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from labkit.ascend.formats.scales import MX_GROUP
from labkit.extras.checkpoints.folder import Folder, weight_of
from labkit.extras.checkpoints.layouts import FLOAT, FLOAT_TYPES
from labkit.extras.checkpoints.report import Coverage
from labkit.files.readers.safetensors import Entry

_FLOAT_BYTES = 2  # float16 or bfloat16, whatever the file holds
_VOCABULARY_STEP = 64  # vLLM's DEFAULT_VOCAB_PADDING_SIZE
# PROLOG_V3_SUPPORTED_INPUT_SIZES, and the schemes of `supports_prolog_v3_quantization`.
_PROLOG_WIDTHS = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_SPARSE_PROLOG_METHODS = ("W8A8_DYNAMIC", "W8A8_MXFP8", "FP8")
_PROLOG_METHODS = (FLOAT, "W8A8", *_SPARSE_PROLOG_METHODS)
_BLOCK = re.compile(r"(?:^|model\.)layers\.(\d{1,9})\.")


@dataclass(frozen=True)
class _Kept:
    """What one method keeps of a matrix [N, K]. All but `bits` are bytes."""

    bits: int  # of each code
    per_row: int = 0
    per_column: int = 0  # once for the layers that are fused
    is_mx: bool = False
    per_group: int = 0  # for each scale that the file holds


_MX8, _MX4 = _Kept(8, is_mx=True), _Kept(4, is_mx=True)
# quant_bias, deq_scale, a float32 scale and an offset; and the input's three, repeated along K.
_STATIC = _Kept(8, per_row=4 + 4 + 4 + 2, per_column=3 * 2)
_DENSE = {
    FLOAT: _Kept(8 * _FLOAT_BYTES),
    "W8A8": _STATIC,
    "W8A8_MIX": _STATIC,
    "W8A8_DYNAMIC": _Kept(8, per_row=2 + 4 + 2),  # the scale, its float32 copy and an offset
    "W8A8FP8_DYNAMIC": _Kept(8, per_row=4 + 2),
    "W8A16": _Kept(8, per_row=2 + 2),
    "W4A4_DYNAMIC": _Kept(4, per_row=4 + 4),
    "W4A8_DYNAMIC": _Kept(4, per_row=8 + 4 + 4 + 4),  # two scales, an offset and scale_bias
    "W8A8_MXFP8": _MX8,
    "FP8": _MX8,  # its blocks are quantized again on loading
    "W4A8_MXFP": _MX4,
    "W4A4_MXFP4": _MX4,
}
_ROUTED = _DENSE | {"W4A8_DYNAMIC": _Kept(4, per_row=8 + 4 + 4), "W4A16": _Kept(4, per_group=2 + 2)}


@dataclass(frozen=True)
class Matrix:
    """A linear layer or an embedding, whole."""

    name: str
    method: str
    rows: int
    columns: int
    expert: int | None  # its number, if it is routed

    @property
    def role(self) -> str:
        """Return the last word of its name."""
        return self.name.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class Loaded:
    """The layers of an export that the server loads."""

    folder: Folder

    def size(self, key: str) -> int:
        """Return one of the language model's sizes from config.json, or 0 if it gives none."""
        value = self.folder.config.value(key)
        return value if type(value) is int and value > 0 else 0

    @cached_property
    def drafts(self) -> set[str]:
        """Return the layers that only speculative decoding loads."""
        words = set(self.folder.architecture.sharding.drafts)
        blocks = self.size("num_hidden_layers") or math.inf
        return {
            name
            for name in self.folder.layers
            if words.intersection(name.split("."))
            or ((block := _BLOCK.search(name)) and int(block[1]) >= blocks)
        }

    @cached_property
    def layers(self) -> list[str]:
        """Return every layer but the drafts and a tied head."""
        is_tied = self.folder.config.settings.tie_word_embeddings
        head = self.folder.architecture.head
        return [
            name
            for name in self.folder.layers
            if name not in self.drafts and not (is_tied and name.endswith(head))
        ]

    @cached_property
    def matrices(self) -> dict[str, Matrix]:
        """Return the layers that have a matrix, by name."""
        return {name: matrix for name in self.layers if (matrix := self._matrix(name))}

    @cached_property
    def stacks(self) -> list[Entry]:
        """Return the tensors that hold all of a block's routed experts, along their first axis."""
        kind_of = self.folder.architecture.kind_of
        routed = [name for name in self.layers if kind_of(name) == "routed expert"]
        entries = (entry for name in routed for entry in self.folder.layers[name].values())
        return [entry for entry in entries if len(entry.shape) == 3 and entry.count]

    @cached_property
    def experts(self) -> int:
        """Return how many routed experts a block has."""
        numbered = (m.expert + 1 for m in self.matrices.values() if m.expert is not None)
        return max((*numbered, *(stack.shape[0] for stack in self.stacks)), default=0)

    def _matrix(self, name: str) -> Matrix | None:
        weight, layout = weight_of(self.folder.layers[name]), self.folder.layouts.get(name)
        if weight is None or not weight.count:
            return None
        shape = weight.shape
        if len(shape) == 3 and shape[1] == 1:  # a convolution with a filter for each channel
            shape = shape[0], shape[2]
        if len(shape) != 2:
            return None
        rows, columns = shape
        if layout and layout.packed_along == "N":
            rows *= 2
        elif weight.name.endswith("weight_packed") or (layout and layout.packed_along):
            columns *= weight.bits // 4
        number = name.partition(f".{self.folder.architecture.experts}.")[2].partition(".")[0]
        expert = int(number) if number.isdecimal() else None
        return Matrix(name, layout.method if layout else FLOAT, rows, columns, expert)


@dataclass(frozen=True, eq=False)
class Card:
    """The first of `tp` cards, which no other is fuller than. The export must load on them."""

    model: Loaded
    chip: str
    dtype: torch.dtype
    tp: int
    ep: bool

    def bytes(self) -> int:
        """Return the bytes of its weights, with the copies that the server keeps of them."""
        model = self.model
        stacks = set(model.stacks)
        total = sum(self._stack(stack) for stack in stacks)
        for name in model.layers:
            if name not in model.matrices:
                entries = model.folder.layers[name].values()
                total += sum(_as_loaded(entry) for entry in entries if entry not in stacks)
        held = {name: self._slice(m) for name, m in model.matrices.items() if self._holds(m)}
        for first, *others in model.folder.architecture.fused_groups(held).values():
            total += sum(self._layer(held[name]) for name in (first, *others))
            if kept := self._kept(held[first]):
                total += kept.per_column * held[first].columns
        return total + sum(self._codes(matrix) for matrix in self._copies(held))

    def describe(self, coverage: Coverage) -> None:
        """Say what the bytes leave out, and where they are a guess."""
        architecture, matrices = self.model.folder.architecture, self.model.matrices.values()
        sharding, drafts = architecture.sharding, len(self.model.drafts)
        coverage.not_checked.append(
            "memory beyond the weights: the KV cache, activations, rotary tables, communication "
            "buffers, NZ padding and the runtime's own"
        )
        if self.chip == "310P":
            coverage.not_checked.append("the scales that 310P keeps: the bytes count A2's")
        if drafts:
            coverage.not_checked.append(
                f"the bytes of {drafts:,} draft layer(s), which only speculative decoding loads"
            )
        if methods := sorted({matrix.method for matrix in matrices if not self._kept(matrix)}):
            coverage.not_checked.append(
                f"what the server keeps of {', '.join(methods)} layers: their bytes are the file's"
            )
        known = {*sharding.by_output, *sharding.by_input, *sharding.by_token, *sharding.whole}
        unknown = [
            m for m in matrices if m.role not in known and not architecture.is_router(m.name)
        ]
        if unknown and self.tp > 1:
            coverage.not_checked.append(
                f"how the server splits {len(unknown):,} layer(s), such as {unknown[0].name}: "
                "each is counted whole on every card"
            )

    @property
    def _own_experts(self) -> int:
        return math.ceil(self.model.experts / self.tp)

    def _holds(self, matrix: Matrix) -> bool:
        return not self.ep or matrix.expert is None or matrix.expert < self._own_experts

    def _stack(self, stack: Entry) -> int:
        whole = _as_loaded(stack)
        return whole * self._own_experts // self.model.experts if self.ep else whole // self.tp

    def _slice(self, matrix: Matrix) -> Matrix:
        """Return the part of a matrix that is on this card."""
        architecture, rows = self.model.folder.architecture, matrix.rows
        sharding = architecture.sharding
        heads = self.model.size("num_attention_heads")
        kv_heads = self.model.size("num_key_value_heads") or heads
        if self.ep and matrix.expert is not None:
            return matrix
        if matrix.role in sharding.by_input:
            return replace(matrix, columns=matrix.columns // self.tp)
        if matrix.role in sharding.by_token:
            step = math.lcm(_VOCABULARY_STEP, self.tp)
            rows = math.ceil(rows / step) * step // self.tp
        elif matrix.role in (architecture.keys, architecture.values) and 0 < kv_heads < self.tp:
            rows //= kv_heads
        elif matrix.role == "qkv_proj" and 0 < kv_heads < self.tp:
            rows = rows * (heads // self.tp + 2) // (heads + 2 * kv_heads)
        elif matrix.role in sharding.by_output:
            rows //= self.tp
        return replace(matrix, rows=rows)

    def _kept(self, matrix: Matrix) -> _Kept | None:
        kept = (_DENSE if matrix.expert is None else _ROUTED).get(matrix.method)
        is_down = matrix.role in self.model.folder.architecture.sharding.by_input
        is_compressed = self.model.folder.source == "compressed-tensors"
        if kept is _STATIC and is_compressed:  # its scales stay in the model's dtype
            return replace(kept, per_row=4 + 2 + 2 + 2)
        if kept is _STATIC and self.dtype == torch.float16:  # its deq_scale is an int64
            return replace(kept, per_row=4 + 8 + 4 + 2)
        if kept and matrix.expert is not None:
            if matrix.method == "W8A8_DYNAMIC" and is_down:  # it has no float32 copy
                return replace(kept, per_row=2 + 2)
            if matrix.method == "W4A8_DYNAMIC" and is_compressed:  # it has no offset
                return replace(kept, per_row=8 + 4)
        return kept

    def _layer(self, matrix: Matrix) -> int:
        """Return the bytes of a layer's slice, but for those that fused layers share."""
        whole, kept = self.model.matrices[matrix.name], self._kept(matrix)
        parts, layout = self.model.folder.layers[matrix.name], self.model.folder.layouts
        share = matrix.rows * matrix.columns / (whole.rows * whole.columns)
        if kept is None:
            return round(sum(_as_loaded(entry) for entry in parts.values()) * share)
        total = self._codes(matrix) + kept.per_row * matrix.rows
        if scale := parts.get("weight_scale"):
            total += round(kept.per_group * scale.count * share)
        if "bias" in parts:
            total += _FLOAT_BYTES * matrix.rows
        counted = {"weight", "bias", "weight_packed", "weight_scale", "weight_shape"}
        counted |= layout[matrix.name].used_parts if matrix.name in layout else set()
        return total + sum(_as_loaded(parts[part]) for part in parts.keys() - counted)

    def _codes(self, matrix: Matrix) -> int:
        """Return the bytes of a slice's codes, with their MX scales, which come in pairs."""
        kept = self._kept(matrix) or _DENSE[FLOAT]
        if not kept.is_mx:
            return matrix.rows * matrix.columns * kept.bits // 8
        groups = math.ceil(matrix.columns / MX_GROUP)
        return matrix.rows * (groups * MX_GROUP * kept.bits // 8 + groups + groups % 2)

    def _copies(self, held: dict[str, Matrix]) -> Iterator[Matrix]:
        """Yield the slices that the server keeps a second time, in a fused operator's layout."""
        sharding = self.model.folder.architecture.sharding
        indexers = {m.method for name, m in held.items() if name.endswith(sharding.indexer)}
        for name, matrix in held.items():
            if self.chip == "310P" and matrix.role in sharding.by_token:  # in NZ
                yield matrix
            # Sparse attention frees the layer that it has repacked.
            if matrix.role in sharding.repacked and not indexers:
                yield matrix
            if matrix.role == sharding.prolog[0] and self._has_prolog(matrix, indexers):
                names = (name.removesuffix(matrix.role) + role for role in sharding.prolog)
                inputs = [held[other] for other in names if other in held]
                if all(other.method == matrix.method for other in inputs):
                    yield from inputs

    def _has_prolog(self, first: Matrix, indexers: set[str]) -> bool:
        """Say whether latent attention fuses its projections, given the indexers' methods."""
        if indexers:
            return first.method in _SPARSE_PROLOG_METHODS and FLOAT not in indexers
        fits = self.dtype == torch.bfloat16 and first.columns in _PROLOG_WIDTHS
        return first.method in _PROLOG_METHODS and (fits or self.chip == "950")


def _as_loaded(entry: Entry) -> int:
    return entry.count * (8 * _FLOAT_BYTES if entry.dtype in FLOAT_TYPES else entry.bits) // 8
