"""Audit checks that need only the headers: shards, and tags against tensors and each other."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import DESCRIPTION, Folder, weight_of
from labkit.extras.checkpoints.fusion import scheme_groups
from labkit.extras.checkpoints.layouts import FLOAT_TYPES, PARAMETERS
from labkit.extras.checkpoints.reader import used_parts
from labkit.extras.checkpoints.report import Finding
from labkit.files.readers.safetensors import shard_map
from labkit.quant.server_rules import ATTENTION_TYPES

# The server looks these up in the description, and stops if one is not there.
_LOOKED_UP = re.compile(r"model\.(layers\.\d+\..*_proj|embed_tokens)$")
# The setting without which the server has nowhere to load each of these tensors.
_ATTENTION_TENSORS = {
    "kv_cache_type": re.compile(r"\.kv_cache_scale$"),
    "fa_quant_type": re.compile(r"\.fa_[qkv]\.scale$"),
}


def check_structure(folder: Folder) -> Iterator[Finding]:
    yield from _files(folder)
    for layer in folder.layers:
        yield from _tags(folder, layer)
    yield from _fused(folder)
    if folder.source == "msmodelslim":
        yield from _description(folder)
        yield from _attention_types(folder)
        yield from _kv_cache(folder)


def _files(folder: Folder) -> Iterator[Finding]:
    held: dict[object, set[str]] = {}
    for name, shard in folder.lost.items():
        held.setdefault(shard, set()).add(name.rpartition(".")[0])
    for shard, problem in folder.damage.items():
        if shard in held:
            problem += f" It holds {len(held[shard])} layers, such as {min(held[shard])}."
        yield Finding("error", shard.name, problem)
    yield from _stale_indexes(folder)
    if not folder.config.document:
        yield Finding("error", "config.json", "It is missing. Copy it from the float model.")
    for name in sorted(listed_but_absent(folder)):
        layer, _, part = name.rpartition(".")
        yield Finding("error", layer, f"{part} is listed, but no shard holds it. Export it again.")


def _stale_indexes(folder: Folder) -> Iterator[Finding]:
    read = {entry.file for parts in folder.layers.values() for entry in parts.values()}
    for file in sorted(read):
        index = file.with_name(f"{file.name}.index.json")
        if index.is_file() and not _lists_only(index, file):
            cause = f"It does not describe {file.name}, which was read in its place."
            yield Finding("warning", index.name, f"{cause} Delete it, as a server may follow it.")


def _lists_only(index: Path, file: Path) -> bool:
    try:
        return set(shard_map(index).values()) == {file}
    except LabError:
        return False


def listed_but_absent(folder: Folder) -> set[str]:
    """Tensors that the index or the description lists, and that no damaged shard explains."""
    absent = {name for name, shard in folder.lost.items() if shard not in folder.damage}
    if folder.damage:
        return absent
    for name in folder.description.tags:
        layer, _, part = name.rpartition(".")
        is_tensor = layer and part != "quant_type"
        is_tied = layer.endswith("lm_head") and folder.config.settings.tie_word_embeddings
        if is_tensor and not is_tied and part not in folder.layers.get(layer, {}):
            absent.add(name)
    return absent


def _tags(folder: Folder, layer: str) -> Iterator[Finding]:
    parts, tag, layout = folder.layers[layer], folder.tag(layer), folder.layouts.get(layer)
    where = "the description" if folder.source == "msmodelslim" else "quantization_config"
    state = f"{where} does not list it" if tag is None else f"{where} marks it {tag}"
    stray, weight = PARAMETERS.intersection(parts), parts.get("weight")
    if layout is not None:
        if layout.scheme is None:
            return
        stray -= used_parts(layout)
        tags = {part: folder.description.tags.get(f"{layer}.{part}") for part in layout.required}
        missing = [part for part, listed in tags.items() if not listed and part not in parts]
        if missing and not folder.damage:
            fix = "Export it again, or mark it as float."
            yield Finding("error", layer, f"It lacks {', '.join(missing)}, yet {state}. {fix}")
        if others := [f"{p} is {other}" for p, other in tags.items() if other not in (tag, None)]:
            yield Finding("error", layer, f"Its weight is {tag} but {others[0]}. Use one tag.")
    elif weight and weight.dtype not in FLOAT_TYPES:
        cause = f"Its weight is {weight.dtype}, but {state}, so codes would load as values."
        yield Finding("error", layer, f"{cause} Tag it with its scheme, or export it again.")
        return
    elif weight and len(weight.shape) == 2 and tag is None and not stray:
        message = f"It is float, but {state}. Add it there as FLOAT."
        yield Finding("error" if _LOOKED_UP.search(layer) else "warning", layer, message)
    if stray and (weight_of(parts) or not folder.damage):
        cause = f"Nothing uses its {', '.join(sorted(stray))}, since {state}."
        yield Finding("error", layer, f"{cause} Correct the tag, or export it again.")


def _fused(folder: Folder) -> Iterator[Finding]:
    listed = [
        name for name, parts in folder.layers.items() if weight_of(parts) and folder.tag(name)
    ]
    for fused, members in scheme_groups(sorted(listed), folder.model_type).items():
        counts = Counter(folder.tag(name) for name in members)
        if len(counts) == 1:
            continue
        odd = min(members, key=lambda name: counts[folder.tag(name)])
        other = next(name for name in members if folder.tag(name) != folder.tag(odd))
        whole = fused.rpartition(".")[2]
        message = (
            f"The fused {whole} has mixed tags ({odd} is {folder.tag(odd)}, {other} is "
            f"{folder.tag(other)}), so loading fails. Quantize or exclude them together."
        )
        yield Finding("error", odd, message, f"mixed {whole}")


def _description(folder: Folder) -> Iterator[Finding]:
    method, file = folder.config.quantization.quant_method, folder.description.file
    if method not in (None, "ascend"):
        cause = f"Its quant_method is {method}, but the tags are msModelSlim's."
        yield Finding("warning", "config.json", f"{cause} Remove its quantization_config.")
    elif file not in (folder.path / "config.json", folder.path / DESCRIPTION):
        yield Finding(
            "warning", DESCRIPTION, "vllm-ascend reads the description by this name. Rename it."
        )


def _attention_types(folder: Folder) -> Iterator[Finding]:
    types = folder.description.attention.model_dump()
    for key, known in ATTENTION_TYPES.items():
        if (value := types[key]) and value not in known:
            cause = f"{key} is {value}, but vllm-ascend has only {', '.join(known)}."
            yield Finding("error", DESCRIPTION, f"{cause} Export it with that, or without.")
    for key, pattern in _ATTENTION_TENSORS.items():
        if types[key]:
            continue
        for layer, parts in folder.layers.items():
            for part in (part for part, entry in parts.items() if pattern.search(entry.name)):
                cause = f"It has a {part}, but the description has no {key}, so loading fails."
                fix = f'Add "{key}": "{ATTENTION_TYPES[key][0]}", or export it again.'
                yield Finding("error", layer, f"{cause} {fix}")


def _kv_cache(folder: Folder) -> Iterator[Finding]:
    """Keys and values each need a scale for every channel."""
    scaled = [name for name, parts in folder.layers.items() if "kv_cache_scale" in parts]
    attentions = {name.rpartition(".")[0] for name in scaled if name.endswith(("k_proj", "v_proj"))}
    for layer in sorted(f"{parent}.{end}" for parent in attentions for end in ("k_proj", "v_proj")):
        parts, layout = folder.layers.get(layer, {}), folder.layouts.get(layer)
        weight, scale = parts.get("weight"), parts.get("kv_cache_scale")
        if weight is None or not weight.shape or folder.damage:
            continue
        channels = weight.shape[0] * 2 if layout and layout.packed_along == "N" else weight.shape[0]
        if scale is None and f"{layer}.kv_cache_scale" not in folder.description.tags:
            cause = "It lacks kv_cache_scale, which keys and values both need."
            yield Finding("error", layer, f"{cause} Export it again.")
        elif scale is not None and scale.count not in (1, channels):
            cause = f"kv_cache_scale holds {scale.count} values, for {channels} channels."
            yield Finding("error", layer, f"{cause} Export it again.")
