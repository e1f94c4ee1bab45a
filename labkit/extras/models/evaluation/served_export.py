"""An export as a model that runs a block at a time, through the server's calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from labkit.ascend.backends.base import Backend
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.faults import Fault
from labkit.extras.checkpoints.folder import Folder
from labkit.extras.checkpoints.reader import Checkpoint, natural_order
from labkit.extras.checkpoints.served_layer import serve_stored
from labkit.extras.models.layers import is_grouped, is_linear, shape_of, swapped
from labkit.extras.models.loading import add_biases, bind, loading, skeleton_of, tokenizer_of
from labkit.extras.models.model import Flow, Model
from labkit.extras.models.names import stored_names
from labkit.extras.models.ranks import rank, rank_count, sent
from labkit.extras.models.serving import CACHE_NOTE, Int8Cache, has_cache, serving
from labkit.extras.models.texts import windows
from labkit.files.readers import Shelf
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import LoadedLinear, run_anyway, serving_fault
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.recipes import W8A8_MIX

ROUTER_BIAS = ".e_score_correction_bias"  # transformers holds it as a buffer
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
# vllm-ascend's ops/layernorm.py gives RMSNorm a bias. Linear layers have one only by the config.
_BIAS_NOTE = (
    "Biases that the config does not call for, as m4 smoothing adds, ran as vllm-ascend runs them: "
    "it adds a norm's, and a static layer's within quant_bias, and drops any other layer's."
)
_DROPPED_BIAS = Fault(
    "The server drops its bias, since the config builds this layer without one, and so it ran "
    "without. Export with a smoothing that adds no bias, such as iter_smooth with symmetric: true.",
    1.0,
)
_NO_ROUTER_BIAS = Fault(
    "It is missing, so the router ran with zeros in its place, and may pick other experts. "
    "Copy it from the float model into the export.",
    1.0,
)

_PROMPT_TOKENS = 256
_FEWEST, _MOST = 4, 16  # new tokens
_SCORED_FOR_EACH = 128  # a new token is a pass over all weights, and costs about this many scored


class _ExportedModel(Model):
    """An export may quantize what a plan would not, such as an indexer, and then that runs so."""

    @cached_property
    def float_layers(self) -> dict[str, str]:
        return {name: "" for name, layer in self._linears.items() if is_grouped(layer)}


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
    # What the server loads otherwise than it was meant, whatever the float model holds.
    misloaded: dict[str, Fault] = field(default_factory=dict)
    unbuilt_biases: frozenset[str] = frozenset()  # layers whose config gives them none
    as_meant: bool = False  # keep the biases and input scales that the server loses
    _faults: dict[object, str | None] = field(default_factory=dict)

    @property
    def weight_only(self) -> list[str]:
        """Return the quantized layers whose input stays in float."""
        schemes = {name: self.folder.layouts[key].scheme for name, key in self.quantized.items()}
        return [name for name, each in schemes.items() if each and each.activations == "float"]

    @property
    def has_int8_cache(self) -> bool:
        """Say whether it holds its KV cache in int8."""
        return self.folder.description.attention.kv_cache_type == "C8"

    def fingerprint(self) -> tuple[object, ...]:
        """Return what tells this export, and the way that it is run, from others."""
        backend = self.backend.chip.name, self.backend.measured
        return self.model.fingerprint(), self.folder.size_bytes, self.dtype, backend

    def weight(self, name: str) -> Tensor:
        """Read the float32 values that a module's weight stands for."""
        if name in self.quantized:
            return self._decoded(name).meant_weight().float()
        return self.model.weights[f"{name}.weight"]().float()

    @contextmanager
    def served(self, stage: str) -> Iterator[ServedBlock]:
        """Make `model.step` run the stage as the server would, while this lasts."""
        names = [name for name in self.model.layers_of(stage) if name in self.quantized]
        block = ServedBlock({name: self._decoded(name) for name in names}, self._cache(stage))
        held = block.layers if self.as_meant else self._as_loaded(block.layers)
        loaded = {name: self._loaded(name, layer) for name, layer in held.items()}
        stored = {name: self.folder.layers[self.quantized[name]] for name in names}
        sums = {
            n: parts["scale_bias"].load() for n, parts in stored.items() if "scale_bias" in parts
        }
        unbiased = {} if self.as_meant else self._floats_without_bias(stage)
        with (
            self.model.loaded(stage),
            swapped(unbiased, {n: partial(_without_bias, m) for n, m in unbiased.items()}),
            serving(self.model, stage, loaded, block.cache, sums) as notes,
        ):
            self.notes.update(notes)
            yield block

    def _floats_without_bias(self, stage: str) -> dict[str, nn.Module]:
        """Return the stage's float layers whose stored bias the server drops."""
        modules = self.model.module.get_submodule(stage).named_modules(prefix=stage)
        names = self.unbuilt_biases.difference(self.quantized)
        return {name: module for name, module in modules if name in names and is_linear(module)}

    def _as_loaded(self, layers: dict[str, QuantizedLinear]) -> dict[str, QuantizedLinear]:
        """Return the layers as the server holds them, and note each that it changes."""
        held = {name: self._with_built_bias(name, layer) for name, layer in layers.items()}
        for group in self.model.architecture.fused_groups(layers).values():
            held |= self._with_one_input_scale({name: held[name] for name in group})
        return held

    def _with_built_bias(self, name: str, layer: QuantizedLinear) -> QuantizedLinear:
        """Drop a bias that the server has no parameter for, unless quant_bias holds it too."""
        is_folded = layer.static is not None and layer.static.quant_bias is not None
        if name not in self.unbuilt_biases or (is_folded and layer.scheme is not W8A8_MIX):
            return layer
        if layer.bias is not None and layer.bias.any():
            self.misloaded[name] = _DROPPED_BIAS
        return replace(layer, bias=None)

    def _with_one_input_scale(
        self, fused: dict[str, QuantizedLinear]
    ) -> dict[str, QuantizedLinear]:
        """Give the static parts of one matmul the input scale and offset that are loaded last."""
        statics = {name: layer.static for name, layer in fused.items() if layer.static}
        if len(statics) < 2:
            return {}
        last = max(statics, key=self._loading_order)
        scale, offset = statics[last].input_scale, statics[last].input_offset
        changed = {}
        for name, own in statics.items():
            if (own.input_scale, own.input_offset) == (scale, offset):
                continue
            shared = replace(own, input_scale=scale, input_offset=offset)
            changed[name] = replace(fused[name], static=shared)
            message = (
                f"Its input_scale and input_offset are {float(own.input_scale):.4g} and "
                f"{float(own.input_offset):g}, but the server loads one pair for the fused layer, "
                f"and so it ran with {last.rpartition('.')[2]}'s: {float(scale):.4g} and "
                f"{float(offset):g}. Calibrate the fused layers together, and export again."
            )
            error = (own.input_scale / scale - 1).abs() + (own.input_offset - offset).abs() / 128
            self.misloaded[name] = Fault(message, float(error))
        return changed

    def _loading_order(self, name: str) -> tuple[str, str]:
        """vLLM reads the shards by number, and each shard's tensors by name."""
        stored = self.quantized[name]
        return natural_order(self.folder.layers[stored]["input_scale"].file.name), stored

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
            sums = stored["scale_bias"].load() if "scale_bias" in stored else None
            return serve_stored(layer, self.backend, placement, sums)
        start = f"{layer.scheme.tag} layers ran by the nearest calls."
        if not any(note.startswith(start) for note in self.notes):
            self.notes.add(f"{start} {self._faults[kind]}")
        return run_anyway(layer, self.backend, self.dtype)

    def _cache(self, stage: str) -> Int8Cache | None:
        if not self.has_int8_cache:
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


def open_export(
    folder: Folder, backend: Backend, dtype: torch.dtype, tokenizer: Any, trust_remote_code: bool
) -> Export:
    """Bind a checkpoint to transformers' model. If `tokenizer` is None, read the folder's."""
    name = str(folder.path)
    if folder.damage:
        raise LabError(f"Cannot run {name}. {next(iter(folder.damage.values()))}")
    with loading(name) as transformers:
        module, stored_dtype = skeleton_of(transformers, folder.path, trust_remote_code)
        tokenizer = tokenizer or tokenizer_of(transformers, name, trust_remote_code)
    shelf = _float_tensors(folder)
    names = stored_names(module, shelf)
    biased = add_biases(module, shelf)
    weights, _ = bind(module, shelf)
    model = _ExportedModel(name, name, module, weights, stored_dtype, tokenizer, stored_names=names)
    quantized = {name: names[name] for name in model.layers if names.get(name) in folder.layouts}
    for key, _ in module.named_parameters():
        layer = key.rpartition(".")[0]
        if layer in quantized:
            weights.pop(key, None)
        elif key not in weights:
            raise LabError(f"Cannot run {name}: it lacks {key}. `labkit audit` tells more.")
    known = set(names.values())
    notes = {_BIAS_NOTE} if biased else set()
    if unused := sorted(folder.layers.keys() - known):
        notes.add(f"{len(unused):,} stored module(s), such as {unused[0]}, were not run.")
    in_float = set(_in_float(folder, known.difference(quantized.values())))
    routers = (key for key, _ in module.named_buffers() if key.endswith(ROUTER_BIAS))
    misloaded = {key: _NO_ROUTER_BIAS for key in routers if key not in names}
    for layer in sorted(biased.difference(quantized)):
        if is_linear(module.get_submodule(layer)) and weights[f"{layer}.bias"]().any():
            misloaded[layer] = _DROPPED_BIAS
    return Export(folder, model, quantized, backend, dtype, notes, in_float, misloaded, biased)


def _without_bias(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight)


def _float_tensors(folder: Folder) -> Shelf:
    """Return a reader for each tensor. A quantized weight reads as the values it stands for."""
    shelf: Shelf = {e.name: e.load for parts in folder.layers.values() for e in parts.values()}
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
        logits = model.logits(_relayed(export, model.enter(ids)), slice(-1, None))[0]
        token = sent(None if logits.isnan().any() else int(logits.argmax()), 0)
        if token in (None, model.tokenizer.eos_token_id):
            break
        ids = torch.cat([ids, torch.tensor([[token]])], 1)
    # Some tokenizers drop the space before a word that is decoded alone.
    start, whole = (model.tokenizer.decode(part[0].tolist()) for part in (prompt, ids))
    return str(whole.removeprefix(start))


def _relayed(export: Export, flow: Flow) -> Flow:
    """Run a few tokens through every stage. The ranks load one each, and then take turns."""
    stages, count = export.model.stages, rank_count()
    for start in range(0, len(stages), count):
        turn = stages[start : start + count]
        with export.served(turn[rank()]) if rank() < len(turn) else nullcontext():
            for owner, stage in enumerate(turn):
                flow = sent(export.model.step(stage, flow) if owner == rank() else None, owner)
    return flow
