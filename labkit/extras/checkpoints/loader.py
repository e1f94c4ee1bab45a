"""What vllm-ascend's loader makes of an export: the settings it reads, and the shapes it takes.

An exporter may mean something sound that the loader refuses, or loads as something else.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import DESCRIPTION, Folder, weight_of
from labkit.extras.checkpoints.layouts import FLOAT_TYPES, PARAMETERS, Layout
from labkit.extras.checkpoints.report import Effect, Finding
from labkit.files.readers.safetensors import read_header, shard_map
from labkit.quant.quantized_linear import StaticScales
from labkit.quant.server_rules import ATTENTION_TYPES, GROUP_SIZES, SCALE_BIAS_SLICES

# With any other key, quantization_config itself is taken for the description.
_FORMAT_KEYS = {"quant_method", "model_quant_type"}
# The setting without which the server has nowhere to load each of these tensors.
_ATTENTION_TENSORS = {
    "kv_cache_type": (".kv_cache_scale",),
    "fa_quant_type": (".fa_q.scale", ".fa_k.scale", ".fa_v.scale"),
}
_KNOWN_PARTS = {"weight", "bias", "kv_cache_scale", "kv_cache_offset", *PARAMETERS}
_INDEX = "model.safetensors.index.json"  # the only one that the server follows
_SAME_SCALE = 0.01  # a little over one step of bfloat16


def check_loader(folder: Folder) -> Iterator[Finding]:
    """Check the settings and the headers against what the server's loader expects."""
    if folder.source == "msmodelslim":
        yield from _description(folder)
        yield from _group_size(folder)
        yield from _attention_types(folder)
        yield from _untagged(folder)
        yield from _unknown_parts(folder)
    yield from _unasked_correction(folder)
    yield from _float_only(folder)
    if not folder.damage:
        yield from _other_files(folder)


def _other_files(folder: Folder) -> Iterator[Finding]:
    """Check the files that the server reads: those of its index, or else all that are there."""
    shards = {entry.file for parts in folder.layers.values() for entry in parts.values()}
    if (folder.path / _INDEX).is_file():
        yield from _index(folder.path / _INDEX, shards)
        return
    for file in sorted(set(folder.path.glob("*.safetensors")) - shards):
        if not file.name.startswith("."):  # the server's glob passes over these
            yield from _stray_file(folder, file)


def _index(index: Path, shards: set[Path]) -> Iterator[Finding]:
    try:
        listed = set(shard_map(index).values())
    except LabError:
        listed = set()
    if listed != shards:
        is_readable = bool(listed) and all(file.is_file() for file in listed)
        cause = "The server loads the files that it lists, which are not this export's."
        fix = "Delete it, and any shards of another save."
        effect: Effect = "numbers" if is_readable else "load"
        yield Finding("error", index.name, f"{cause} {fix}", effect=effect)


def _stray_file(folder: Folder, file: Path) -> Iterator[Finding]:
    cause, fix = "The server loads every safetensors file here", "Move it out of the folder."
    try:
        names = [name for name in read_header(file)[0] if not _is_draft(folder, name)]
    except LabError:
        yield Finding("error", file.name, f"{cause}, and cannot read this. {fix}", effect="load")
        return
    stored = {entry.name for parts in folder.layers.values() for entry in parts.values()}
    roots = {name.partition(".")[0] for name in stored}
    if unknown := [name for name in names if name.partition(".")[0] not in roots]:
        message = f"{cause}, and the model has no place for this one's {unknown[0]}. {fix}"
        yield Finding("error", file.name, message, effect="load")
    elif twice := sorted(stored.intersection(names)):
        message = f"{cause}, and this one holds a second {twice[0]}. {fix}"
        yield Finding("error", file.name, message, effect="numbers")
    elif names:
        yield Finding("warning", file.name, f"{cause}, but this one was not audited. {fix}")


def _is_draft(folder: Folder, name: str) -> bool:
    """Say whether a tensor is one that the server passes over, unless it decodes speculatively."""
    settings, block = folder.config.settings, re.search(r"layers\.(\d{1,9})\.", name)
    if block and 0 <= int(block[1]) - (settings.num_hidden_layers or 0) < settings.draft_blocks:
        return True
    return any(word in folder.architecture.sharding.drafts for word in name.split("."))


def _description(folder: Folder) -> Iterator[Finding]:
    config, file = folder.config, folder.description.file
    if file is None or file.name == "config.json":
        return
    method = config.quantization.quant_method
    if config.declared and (method != "ascend" or config.declared.keys() - _FORMAT_KEYS):
        reading = f"takes the export for {method}"
        if method in (None, "ascend"):
            reading = "reads that in place of the description"
        cause = f"It has a quantization_config, so vllm-ascend {reading}."
        fix = "Remove quantization_config from it."
        yield Finding("error", "config.json", f"{cause} {fix}", effect="load")
    if file.name != DESCRIPTION:
        message = f"vllm-ascend looks only for {DESCRIPTION}. Rename it so."
        yield Finding("error", file.name, message, effect="load")


def _group_size(folder: Folder) -> Iterator[Finding]:
    size, file = folder.description.group_size, folder.description.file
    if size is None or file is None:
        return
    for tag in sorted(GROUP_SIZES.keys() & {layout.tag for layout in folder.layouts.values()}):
        if max(size, 0) != GROUP_SIZES[tag]:
            scales = f"groups of {GROUP_SIZES[tag]}" if GROUP_SIZES[tag] else "whole channels"
            cause = f"group_size is {size}, but vllm-ascend loads {tag} layers only with {scales}."
            fix = f"Quantize them in {scales}, and delete group_size here."
            yield Finding("error", file.name, f"{cause} {fix}", effect="load")


def _attention_types(folder: Folder) -> Iterator[Finding]:
    types = folder.description.attention.model_dump()
    for key, known in ATTENTION_TYPES.items():
        if (value := types[key]) and value not in known:
            cause = f"{key} is {value}, but vllm-ascend has only {', '.join(known)}."
            fix = "Export it with that, or without."
            yield Finding("error", DESCRIPTION, f"{cause} {fix}", effect="load")
    for key, endings in _ATTENTION_TENSORS.items():
        if types[key]:
            continue
        for layer, parts in folder.layers.items():
            for part in (part for part, entry in parts.items() if entry.name.endswith(endings)):
                cause = f"It has a {part}, but the description has no {key}, so loading fails."
                fix = f'Add "{key}": "{ATTENTION_TYPES[key][0]}", or export it again.'
                yield Finding("error", layer, f"{cause} {fix}", effect="load")


def _untagged(folder: Folder) -> Iterator[Finding]:
    """Check float matrices with no tag. The server looks up each part of a fused layer."""
    architecture = folder.architecture
    for layer, parts in folder.layers.items():
        weight, last = parts.get("weight"), layer.rpartition(".")[2]
        if folder.tag(layer) or not weight or weight.dtype not in FLOAT_TYPES:
            continue
        is_looked_up = architecture.is_fused(layer)
        if architecture.kind_of(layer) == "routed expert":
            is_looked_up = architecture.speaks_for_experts(layer)
        fix = f'Add "{layer}.weight" there as FLOAT.'
        if is_looked_up:
            cause = "It is part of a fused layer, but the description does not list it."
            yield Finding("error", layer, f"{cause} {fix}", "untagged", "load")
        elif last == architecture.head or last.endswith("_proj"):
            cause = "The description does not list it, which earlier vllm-ascend releases refuse."
            yield Finding("warning", layer, f"{cause} {fix}", "untagged")


def _unknown_parts(folder: Folder) -> Iterator[Finding]:
    """Check for an exporter's own tensors on the projections, which have no place for them."""
    sharding = folder.architecture.sharding
    for layer, parts in folder.layers.items():
        layout = folder.layouts.get(layer)
        is_projection = layer.rpartition(".")[2] in (*sharding.by_output, *sharding.by_input)
        if not is_projection or (layout and layout.scheme is None) or _is_draft(folder, layer):
            continue
        for part in sorted(parts.keys() - _KNOWN_PARTS):
            cause = f"vllm-ascend has no parameter for its {part}."
            fix = "Fold it into the weights, or export without the step that made it."
            yield Finding("error", layer, f"{cause} {fix}", effect="load")


def _unasked_correction(folder: Folder) -> Iterator[Finding]:
    if not folder.architecture.asks_topk_method or folder.config.settings.topk_method == "noaux_tc":
        return
    if any("e_score_correction_bias" in parts for parts in folder.layers.values()):
        cause = "The routers have an e_score_correction_bias, for which the server has no place."
        fix = 'Set "topk_method": "noaux_tc" here, as the float model has.'
        yield Finding("error", "config.json", f"{cause} {fix}", effect="load")


def _float_only(folder: Folder) -> Iterator[Finding]:
    # Sparse attention takes kv_b_proj once the loader has widened its FP8 blocks.
    is_widened = folder.source == "fp8" and folder.config.value("index_topk") is not None
    for ending in folder.architecture.float_only:
        if is_widened and ending == "kv_b_proj":
            continue
        message = f'vllm-ascend needs this layer in float. Exclude "*.{ending}" in the recipe.'
        for layer in folder.layouts:
            if layer.endswith(f".{ending}") and weight_of(folder.layers[layer]):
                # An embedding is loaded as a linear layer, whose method cannot look up a row.
                yield Finding(
                    "error", layer, message, effect="call" if "embed" in ending else "load"
                )


def check_parameters(
    folder: Folder, layer: str, layout: Layout, tensors: dict[str, Tensor], rows: int
) -> Iterator[Finding]:
    """Check a decoded layer's tensors against the parameters that the server makes for them."""
    shapes: dict[str, tuple[int, ...]] = {"deq_scale": (rows,), "quant_bias": (rows,)}
    shapes |= {"bias": (rows,), "input_scale": (1,), "input_offset": (1,)}
    for part in tensors.keys() & {"weight_scale", "weight_offset"}:
        if tensors[part].dim() < 2 or len(tensors[part]) != rows:
            shapes[part] = rows, 1
    is_routed = folder.architecture.kind_of(layer) == "routed expert"
    is_row_parallel = layer.rpartition(".")[2] in folder.architecture.sharding.by_input
    shapes["scale_bias"] = rows, SCALE_BIAS_SLICES if is_row_parallel else 1
    for part in sorted(shapes.keys() & tensors.keys()):
        stored, wanted = tensors[part].shape, shapes[part]
        if stored != wanted:
            cause = f"{part} is {list(stored)}, but vllm-ascend loads it as {list(wanted)}."
            is_reshaped = stored.numel() == torch.Size(wanted).numel()
            fix = "Store it in that shape." if is_reshaped else "Export the layer again."
            # The experts' loader copies one column into all of them.
            is_spread = is_routed and part == "scale_bias" and stored == (rows, 1)
            effect: Effect = "numbers" if is_spread else "load"
            yield Finding("error", layer, f"{cause} {fix}", f"shape of {part}", effect)
    listed = f"{layer}.weight_offset" in folder.description.tags  # then it is reported as lost
    reads_offset = not is_routed and layout.tag in ("W8A16", "W4A8_DYNAMIC")
    if (
        reads_offset
        and folder.source == "msmodelslim"
        and "weight_offset" not in tensors
        and not listed
    ):
        cause = "It lacks weight_offset, so vllm-ascend uses whatever its memory held."
        fix = "Store zeros in the shape of weight_scale."
        yield Finding("error", layer, f"{cause} {fix}", effect="numbers")


def check_input_scales(folder: Folder, static: dict[str, StaticScales]) -> Iterator[Finding]:
    """Check that the parts of a fused static layer agree. The server keeps the last one's."""
    dense = sorted(name for name in static if folder.architecture.kind_of(name) != "routed expert")
    for fused, (first, *others) in folder.architecture.fused_groups(dense).items():
        odd = next((name for name in others if _differ(static[first], static[name])), None)
        if odd is None:
            continue
        whole = fused.rpartition(".")[2]
        message = (
            f"vllm-ascend keeps one input_scale and offset for the fused {whole}, but "
            f"{_input(first, static[first])} and {_input(odd, static[odd])}. Calibrate and smooth "
            "its parts together, with the same settings, or quantize them per token."
        )
        # Without a stored deq_scale the server makes one to suit, so x is at worst clipped.
        effect: Effect | None = None if static[odd].deq_scale is None else "numbers"
        yield Finding("error" if effect else "warning", odd, message, f"inputs of {whole}", effect)


def _differ(one: StaticScales, other: StaticScales) -> bool:
    ratio = one.input_scale / other.input_scale
    return bool((ratio - 1).abs() > _SAME_SCALE or one.input_offset != other.input_offset)


def _input(layer: str, static: StaticScales) -> str:
    scale, offset = float(static.input_scale), float(static.input_offset)
    return f"{layer.rpartition('.')[2]} has {scale:.4g} (offset {offset:g})"


def dropped_bias(folder: Folder, layer: str, is_matrix: bool) -> Finding | None:
    """Say what becomes of a bias that is not zero, on a module that the config builds without."""
    if is_matrix and folder.folds_bias(layer):
        return None
    # Its plain RMS norms get a bias if the description names one.
    is_named = any("norm.bias" in name for name in folder.description.tags)
    if not is_matrix and is_named and not folder.architecture.offset_norms:
        return None
    cause = "config.json builds it without a bias, so vllm-ascend drops the one that is stored."
    fix = "Export again with symmetric smoothing, which adds no bias."
    return Finding("error", layer, f"{cause} {fix}", effect="numbers")
