"""An export as a model that runs a block at a time, through the server's calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from labkit.ascend.backends.base import Backend
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.folder import Folder
from labkit.extras.checkpoints.reader import Checkpoint
from labkit.extras.models.layers import is_linear, shape_of
from labkit.extras.models.loading import bind, loading, skeleton_of, spellings, tokenizer_of
from labkit.extras.models.model import Model
from labkit.extras.models.serving import CACHE_NOTE, Int8Cache, has_cache, serving
from labkit.extras.models.texts import windows
from labkit.files.readers import Shelf
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import LoadedLinear, run_anyway, serve, serving_fault
from labkit.quant.quantized_linear import QuantizedLinear

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# vllm-ascend's ops/layernorm.py gives RMSNorm a bias. Linear layers have one only by the config.
_BIAS_NOTE = (
    "Biases that the config does not call for, as m4 smoothing adds, ran as stored. vllm-ascend "
    "adds those of plain RMS norms, and a static layer's within quant_bias. A per-token or float "
    "layer gets its own only if the server's model gives that layer a bias."
)

_PROMPT_TOKENS = 256
_FEWEST, _MOST = 4, 16  # new tokens
_SCORED_FOR_EACH = 128  # a new token is a pass over all weights, and costs about this many scored


@dataclass(frozen=True, eq=False)
class ServedBlock:
    """What a stage holds beside its float parameters."""

    layers: dict[str, QuantizedLinear]
    cache: Int8Cache | None


@dataclass(frozen=True, eq=False)
class Export:
    """A quantized checkpoint as a model that can be run."""

    folder: Folder
    model: Model  # its quantized layers have no weight
    quantized: Mapping[str, str]  # the stored name of each, by the model's name for it
    backend: Backend
    dtype: torch.dtype
    notes: set[str] = field(default_factory=set)  # grows as it runs
    in_float: set[str] = field(default_factory=set)  # notes on what is stored quantized, but ran so
    _faults: dict[object, str | None] = field(default_factory=dict)

    @contextmanager
    def served(self, stage: str) -> Iterator[ServedBlock]:
        """Make `model.step` run the stage as the server would, while this lasts."""
        names = [name for name in self.model.layers_of(stage) if name in self.quantized]
        block = ServedBlock({name: self._decoded(name) for name in names}, self._cache(stage))
        loaded = {name: self._loaded(name, layer) for name, layer in block.layers.items()}
        with self.model.loaded(stage), serving(self.model, stage, loaded, block.cache) as notes:
            self.notes.update(notes)
            yield block

    def _decoded(self, name: str) -> QuantizedLinear:
        layer = Checkpoint(self.folder).layer(self.quantized[name]).quantized
        if layer.shape != (wanted := shape_of(self.model.layers[name])):
            raise LabError(
                f"{name} is {list(layer.shape)} in {self.folder.path}, but its config implies "
                f"{list(wanted)}. Copy the config and the weights from the same model."
            )
        return layer

    def _loaded(self, name: str, layer: QuantizedLinear) -> LoadedLinear:
        placement = self.folder.placement(self.quantized[name], self.backend.chip.name, self.dtype)
        stored = self.folder.layers[self.quantized[name]]
        kind = layer.scheme, placement, frozenset((p, e.shape, e.dtype) for p, e in stored.items())
        if kind not in self._faults:
            try:
                fault = serving_fault(layer, placement)
                self._faults[kind] = fault and f"The server could not serve them: {fault}"
            except NotModelledError:
                self._faults[kind] = "The server's own calls for them are not modelled."
        if not self._faults[kind]:
            return serve(layer, self.backend, placement)
        start = f"{layer.scheme.tag} layers ran by the nearest calls."
        if not any(note.startswith(start) for note in self.notes):
            self.notes.add(f"{start} {self._faults[kind]}")
        return run_anyway(layer, self.backend, self.dtype)

    def _cache(self, stage: str) -> Int8Cache | None:
        if self.folder.description.attention.kv_cache_type != "C8":
            return None
        if not has_cache(self.model, stage):
            self.in_float.add(
                "The int8 KV cache was left out where attention is not of the plain kind."
            )
            return None
        keys, values = self.folder.architecture.keys, self.folder.architecture.values
        key_layer = next(name for name in self.model.layers_of(stage) if name.endswith(f".{keys}"))
        scales, offsets = {}, {}
        for kind, name in (("k", key_layer), ("v", key_layer.removesuffix(keys) + values)):
            parts = self.folder.layers.get(self.quantized.get(name, name), {})
            scale, offset = parts.get("kv_cache_scale"), parts.get("kv_cache_offset")
            sizes = {1, shape_of(self.model.layers[name])[0]}
            if scale is None or scale.count not in sizes or (offset and offset.count not in sizes):
                self.in_float.add("Blocks without KV scales that fit ran with a float KV cache.")
                return None
            scales[kind] = scale.load().flatten()
            offsets[kind] = offset.load().flatten() if offset else torch.zeros(1)
        self.notes.add(CACHE_NOTE)
        return Int8Cache(scales, offsets, self.dtype)


def has_tokenizer(folder: Folder) -> bool:
    """Say whether the folder holds a tokenizer's files."""
    return any((folder.path / file).is_file() for file in _TOKENIZER_FILES)


def open_export(folder: Folder, backend: Backend, dtype: torch.dtype, tokenizer: Any) -> Export:
    """Bind a checkpoint to transformers' model. If `tokenizer` is None, read the folder's."""
    name = str(folder.path)
    if folder.damage:
        raise LabError(f"Cannot run {name}. {next(iter(folder.damage.values()))}")
    with loading(name) as transformers:
        module, stored_dtype = skeleton_of(transformers, folder.path)
        tokenizer = tokenizer or tokenizer_of(transformers, name)
    biased = _add_biases(module, folder)
    weights, _ = bind(module, _float_tensors(folder))
    model = Model(name, name, module, weights, stored_dtype, tokenizer)
    quantized = {
        layer: stored
        for layer in model.layers
        for stored in spellings(layer, module)
        if stored in folder.layouts
    }
    for key, _ in module.named_parameters():
        layer = key.rpartition(".")[0]
        if layer in quantized:
            weights.pop(key, None)
        elif key not in weights:
            raise LabError(f"Cannot run {name}: it lacks {key}. `labkit audit` tells more.")
    known = {key for name, _ in module.named_modules() for key in spellings(name, module)}
    notes = {_BIAS_NOTE} if biased else set()
    if unused := sorted(folder.layers.keys() - known):
        notes.add(f"{len(unused):,} stored module(s), such as {unused[0]}, were not run.")
    in_float = set(_in_float(folder, known.difference(quantized.values())))
    return Export(folder, model, quantized, backend, dtype, notes, in_float)


def _add_biases(model: Any, folder: Folder) -> bool:
    """Make room for stored biases that the config does not imply, and say if there are any."""
    added = False
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or getattr(module, "bias", None) is not None:
            continue
        is_stored = any("bias" in folder.layers.get(key, {}) for key in spellings(name, model))
        if not is_stored or not (weight.dim() == 1 or is_linear(module)):
            continue
        module.bias = nn.Parameter(torch.empty(len(weight), device="meta"), requires_grad=False)
        if weight.dim() == 1:
            module.register_forward_hook(lambda norm, _, output: output + norm.bias)
        added = True
    return added


def _float_tensors(folder: Folder) -> Shelf:
    """Return a reader for each tensor. A quantized weight reads as the values it stands for."""
    shelf: Shelf = {
        f"{layer}.{part}": entry.load
        for layer, parts in folder.layers.items()
        for part, entry in parts.items()
    }
    return shelf | {f"{layer}.weight": partial(_values, folder, layer) for layer in folder.layouts}


def _values(folder: Folder, layer: str) -> Tensor:
    return Checkpoint(folder).layer(layer).quantized.meant_weight()


def _in_float(folder: Folder, float_modules: set[str]) -> Iterator[str]:
    if widened := sorted(float_modules.intersection(folder.layouts)):
        yield f"{len(widened):,} quantized layer(s), such as {widened[0]}, ran in float."
    attention = folder.description.attention
    if attention.fa_quant_type or attention.indexer_quant_type:
        yield "Quantized attention is not modelled, and ran in float."


def prompt_ids(model: Model, prompt: str) -> Tensor:
    """Return the prompt's tokens [1, T], or refuse a prompt that the model cannot take."""
    if not isinstance(prompt, str):
        raise LabError(f"prompt is a {type(prompt).__name__}. Give a few words.")
    ids = model.tokenizer(prompt, return_tensors="pt", verbose=False).input_ids
    most = min(_PROMPT_TOKENS, model.max_window - 1)
    if not 1 <= ids.shape[1] <= most:
        raise LabError(f"The prompt has {ids.shape[1]:,} tokens. Give 1 to {most}.")
    if ids.shape[1] > 1:
        windows(model, [prompt], most, most, "prompt")  # refuses tokens that the model lacks
    return ids


def continuation(export: Export, prompt: Tensor, scored_tokens: int) -> str:
    """Return the text that follows `prompt` [1, T], by taking the likeliest token each time.

    No layer or key is kept between tokens, so that memory stays that of one block.
    """
    model, ids = export.model, prompt
    count = min(max(scored_tokens // _SCORED_FOR_EACH, _FEWEST), _MOST)
    count = min(count, model.max_window - ids.shape[1])
    for _ in progress_bar(range(count), "Generating", unit="token"):
        flow = model.enter(ids)
        for stage in model.stages:
            with export.served(stage):
                flow = model.step(stage, flow)
        logits = model.logits(flow, slice(-1, None))[0]
        if logits.isnan().any() or int(logits.argmax()) == model.tokenizer.eos_token_id:
            break
        ids = torch.cat([ids, logits.argmax().reshape(1, 1)], 1)
    # Some tokenizers drop the space before a word that is decoded alone.
    start, whole = (model.tokenizer.decode(part[0].tolist()) for part in (prompt, ids))
    return str(whole.removeprefix(start))
