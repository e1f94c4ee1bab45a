"""The audit's checks that need only the headers: shards, tags, and the whole model's shapes."""

import importlib.util
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from labkit.errors import LabError
from labkit.extras.checkpoints.census import block_of, plain_name
from labkit.extras.checkpoints.folder import Config, Folder, plain_config, weight_of
from labkit.extras.checkpoints.layouts import FLOAT, FLOAT_TYPES, PARAMETERS
from labkit.extras.checkpoints.loader import dropped_bias
from labkit.extras.checkpoints.report import Coverage, Effect, Finding, with_effect
from labkit.files.readers.safetensors import Entry, Shards

Shapes = dict[str, tuple[int, ...]]
MAX_BLOCKS = 1000
# Faults after which the stored model is not the one that config.json describes.
SHAPE_FAULT, BLOCK_FAULT, MIXED_FAULT = "shape", "absent block", "mixed "
_ABSENT = "config.json implies {}, but no shard holds it. Export it again."


def check_structure(folder: Folder) -> Iterator[Finding]:
    """Check the shards, and the tags against the tensors and within fused layers."""
    yield from with_effect("load", _files(folder))
    for layer in folder.layers:
        yield from with_effect("numbers", _tags(folder, layer))
    yield from _fused(folder)
    if folder.source == "msmodelslim":
        yield from _kv_cache(folder)


def _files(folder: Folder) -> Iterator[Finding]:
    held: dict[object, set[str]] = {}
    for name, shard in folder.lost.items():
        held.setdefault(shard, set()).add(name.rpartition(".")[0])
    for shard, problem in folder.damage.items():
        if shard in held:
            problem += f" It holds {len(held[shard])} layers, such as {min(held[shard])}."
        yield Finding("error", shard.name, problem)
    if not folder.config.document:
        yield Finding("error", "config.json", "It is missing. Copy it from the float model.")
    for name in sorted(_listed_but_absent(folder)):
        layer, _, part = name.rpartition(".")
        message = f"{part} is listed, but no shard holds it. Export it again."
        yield Finding("error", layer, message, effect="numbers")


def _listed_but_absent(folder: Folder) -> set[str]:
    """Return the listed tensors that no shard holds, unless a damaged shard explains it."""
    absent = {name for name, shard in folder.lost.items() if shard not in folder.damage}
    if folder.damage:
        return absent
    for name in folder.description.tags:
        layer, _, part = name.rpartition(".")
        is_tensor = layer and part != "quant_type"
        is_head = layer.endswith(folder.architecture.head)
        is_tied = is_head and folder.config.settings.tie_word_embeddings
        if is_tensor and not is_tied and part not in folder.layers.get(layer, {}):
            absent.add(name)
    return absent


def _tags(folder: Folder, layer: str) -> Iterator[Finding]:
    parts, tag, layout = folder.layers[layer], folder.tag(layer), folder.layouts.get(layer)
    where = "the description" if folder.source == "msmodelslim" else "quantization_config"
    state = f"{where} does not list it" if tag is None else f"{where} marks it {tag}"
    stray, weight = PARAMETERS.intersection(parts), parts.get("weight")
    architecture = folder.architecture
    skipped = set() if architecture.is_fused(layer) else set(architecture.skipped_parts)
    if layout is not None:
        if layout.scheme is None:
            return
        stray -= layout.used_parts
        tags = {part: folder.description.tags.get(f"{layer}.{part}") for part in layout.required}
        missing = [part for part, listed in tags.items() if not listed and part not in parts]
        if missing and not folder.damage:
            fix = "Export it again, or mark it as float."
            yield Finding("error", layer, f"It lacks {', '.join(missing)}, yet {state}. {fix}")
        if others := [f"{p} is {other}" for p, other in tags.items() if other not in (tag, None)]:
            yield Finding("error", layer, f"Its weight is {tag} but {others[0]}. Use one tag.")
    elif weight and weight.dtype not in FLOAT_TYPES:
        cause = f"Its weight is {weight.dtype}, but {state}, so codes would load as values."
        fix = "Tag it with its scheme, or export it again."
        effect: Effect = "load" if stray - skipped else "numbers"
        yield Finding("error", layer, f"{cause} {fix}", effect=effect)
        return
    if stray and (weight_of(parts) or not folder.damage):
        cause = f"Nothing uses its {', '.join(sorted(stray))}, since {state}."
        message = f"{cause} Correct the tag, or export it again."
        if stray <= skipped:
            yield Finding("warning", layer, message)
        else:
            yield Finding("error", layer, message, effect="load")


def _fused(folder: Folder) -> Iterator[Finding]:
    listed = [
        name for name, parts in folder.layers.items() if weight_of(parts) and folder.tag(name)
    ]
    for fused, members in folder.architecture.scheme_groups(sorted(listed)).items():
        counts = Counter(folder.tag(name) for name in members)
        if len(counts) == 1:
            continue
        odd = min(members, key=lambda name: counts[folder.tag(name)])
        other = next(name for name in members if folder.tag(name) != folder.tag(odd))
        whole = fused.rpartition(".")[2]
        message = (
            f"The fused {whole} has mixed tags ({odd} is {folder.tag(odd)}, {other} is "
            f"{folder.tag(other)}), but gets one scheme. Quantize or exclude them together."
        )
        yield Finding("error", odd, message, MIXED_FAULT + whole, _mixed_effect(folder, members))


def _mixed_effect(folder: Folder, members: list[str]) -> Effect:
    """Tell a refused mixture from float experts that are cast to the first expert's codes."""
    first = {folder.tag(name) for name in members if folder.architecture.speaks_for_experts(name)}
    tags = {folder.tag(name) for name in members}
    is_cast = first == {"W8A8_DYNAMIC"} and tags == {"W8A8_DYNAMIC", FLOAT}
    return "numbers" if is_cast else "load"


def _kv_cache(folder: Folder) -> Iterator[Finding]:
    """Check that keys and values each have a scale for every channel."""
    ends = folder.architecture.keys, folder.architecture.values
    scaled = [name for name, parts in folder.layers.items() if "kv_cache_scale" in parts]
    attentions = {name.rpartition(".")[0] for name in scaled if name.endswith(ends)}
    for layer in sorted(f"{parent}.{end}" for parent in attentions for end in ends):
        parts, layout = folder.layers.get(layer, {}), folder.layouts.get(layer)
        weight, scale = parts.get("weight"), parts.get("kv_cache_scale")
        if weight is None or not weight.shape or folder.damage:
            continue
        channels = weight.shape[0] * 2 if layout and layout.packed_along == "N" else weight.shape[0]
        if scale is None and f"{layer}.kv_cache_scale" not in folder.description.tags:
            cause = "It lacks kv_cache_scale, which keys and values both need."
            yield Finding("error", layer, f"{cause} Export it again.", effect="numbers")
        elif scale is not None and scale.count not in (1, channels):
            cause = f"kv_cache_scale holds {scale.count} values, for {channels} channels."
            yield Finding("error", layer, f"{cause} Export it again.", effect="call")


def check_completeness(folder: Folder, coverage: Coverage) -> Iterator[Finding]:
    """Check that the stored tensors are the whole model that config.json describes.

    The server does not notice what a quantized checkpoint lacks, so an error that names no effect
    gives wrong numbers.
    """
    stored = {
        plain_name(entry.name): entry
        for parts in folder.layers.values()
        for entry in parts.values()
    }
    count = folder.config.settings.num_hidden_layers
    if folder.damage:
        coverage.not_checked.append("shapes and completeness, since a shard is missing or damaged")
        return
    if count is not None and not 0 < count <= MAX_BLOCKS:
        cause = f"num_hidden_layers is {count}, but must lie in 1..{MAX_BLOCKS}."
        yield Finding(
            "error", "config.json", f"{cause} Copy it from the float model.", effect="load"
        )
        return
    blocks = {block for key in stored if (block := block_of(key)) is not None}
    is_counted = count is not None and bool(blocks)
    if count is not None and blocks:
        yield from _blocks(folder, blocks, count)
    try:
        spellings = _implied_parameters(folder.config)
    except LabError as reason:
        coverage.not_checked.append(
            f"shapes, stray biases and whether every layer is there: {reason}"
        )
        if is_counted:
            coverage.checked.append("the number of blocks, the embeddings and the final norm")
            yield from _ends(stored)
        yield from _correction_biases(folder)
        return
    implied = max(spellings, key=lambda shapes: sum(plain_name(name) in stored for name in shapes))
    yield from _shapes(folder, stored, implied)
    yield from _added_biases(folder, stored, implied)
    if is_counted:  # a whole block that is absent has been reported
        implied = {n: shape for n, shape in implied.items() if block_of(n) in (None, *blocks)}
    yield from _absent(folder, stored, implied, coverage)


def _blocks(folder: Folder, stored: set[int], count: int) -> Iterator[Finding]:
    limit = count + folder.config.settings.draft_blocks
    tagged = {block_of(name) for name in folder.description.tags}
    for block in sorted(set(range(count)) - stored):
        # The server looks up the tags of each fused layer that it builds.
        is_refused = folder.source == "msmodelslim" and block not in tagged
        effect: Effect = "load" if is_refused else "numbers"
        message = _ABSENT.format("this block")
        yield Finding("error", f"model.layers.{block}", message, BLOCK_FAULT, effect=effect)
    for block in sorted(block for block in stored if block >= limit):
        cause = f"This block is stored, but num_hidden_layers in config.json is {count}."
        fix = "Use the config that it was exported with."
        yield Finding("error", f"model.layers.{block}", f"{cause} {fix}", effect="load")


def _ends(stored: dict[str, Entry]) -> Iterator[Finding]:
    """Check for what any language model has outside its blocks, whatever the names."""
    outside = [key for key in stored if block_of(key) is None]
    if not any(re.search("emb|wte", key) for key in outside):
        yield Finding("error", "model.embed_tokens", _ABSENT.format("an embedding"))
    has_norms = any("norm" in key for key in stored)
    if has_norms and not any(re.search("norm|ln_f", key) for key in outside):
        yield Finding("error", "model.norm", _ABSENT.format("a final norm"))


def _correction_biases(folder: Folder) -> Iterator[Finding]:
    """Check the routers of a model that transformers cannot build, by the server's own rule."""
    if folder.config.settings.topk_method != "noaux_tc":
        return
    part = "e_score_correction_bias"
    for layer, parts in folder.layers.items():
        is_listed = f"{layer}.{part}" in folder.description.tags
        if layer.endswith(".mlp.gate") and part not in parts and not is_listed:
            yield Finding("error", layer, _absence([part]))


def _absence(parts: list[str]) -> str:
    if parts == ["e_score_correction_bias"]:
        return f"It routes by its {parts[0]}, but no shard holds it. Copy it from the float model."
    return _ABSENT.format(f"its {' and '.join(parts)}")


def _added_biases(folder: Folder, stored: dict[str, Entry], implied: Shapes) -> Iterator[Finding]:
    shapes = {plain_name(name): shape for name, shape in implied.items()}
    with Shards() as shards:
        for key, entry in stored.items():
            module, _, part = key.rpartition(".")
            if part != "bias" or key in shapes or f"{module}.weight" not in shapes:
                continue
            is_matrix = len(shapes[f"{module}.weight"]) > 1
            finding = dropped_bias(folder, entry.name.removesuffix(".bias"), is_matrix)
            if finding and entry.dtype in FLOAT_TYPES and shards.view(entry).any():
                yield finding


def _shapes(folder: Folder, stored: dict[str, Entry], implied: Shapes) -> Iterator[Finding]:
    for name, shape in implied.items():
        entry = stored.get(plain_name(name))
        if entry is None:
            continue
        layer, _, part = entry.name.rpartition(".")
        layout = folder.layouts.get(layer)
        if layout and name.endswith(".weight"):
            if layout.scheme is None or len(shape) != 2:
                continue
            shape = layout.stored_shape(shape)
        # Only a matrix has one agreed order of axes. Fused experts are stored either way round.
        fits = entry.shape == shape if len(shape) == 2 else entry.count == math.prod(shape)
        if not fits:
            cause = f"Its {part} is {list(entry.shape)}, but config.json implies {list(shape)}."
            fix = "Use the config that it was exported with."
            effect: Effect = "numbers" if _is_cut(folder, layer, entry.shape, shape) else "load"
            yield Finding("error", layer, f"{cause} {fix}", SHAPE_FAULT, effect)


def _is_cut(folder: Folder, layer: str, stored: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Say whether a matrix is too long only where a card takes its share, ignoring the rest."""
    sharding, last = folder.architecture.sharding, layer.rpartition(".")[2]
    if len(stored) != 2 or len(shape) != 2 or folder.architecture.kind_of(layer) == "routed expert":
        return False
    if last in sharding.by_output:
        return stored[0] > shape[0] and stored[1] == shape[1]
    return last in sharding.by_input and stored[0] == shape[0] and stored[1] > shape[1]


def _absent(
    folder: Folder, stored: dict[str, Entry], implied: Shapes, coverage: Coverage
) -> Iterator[Finding]:
    """Report each missing parameter, unless an unknown weight could be it under another name."""
    head = f"{folder.architecture.head}.weight"
    known = {plain_name(name) for name in implied} | {head}
    unknown = [
        key
        for key, entry in stored.items()
        if key not in known and (key.endswith(".weight") or len(entry.shape) > 2)
    ]
    doubtful_blocks = {block_of(key) for key in unknown if "mtp" not in key}
    roles = {_role(key) for key in stored}
    reported = {plain_name(name) for name in _listed_but_absent(folder)}
    folding = {plain_name(layer) for layer in folder.layouts if folder.folds_bias(layer)}
    absent: dict[str, list[str]] = {}
    unmatched = []
    for name in implied:
        key, (layer, _, part) = plain_name(name), name.rpartition(".")
        is_folded = part == "bias" and plain_name(layer) in folding
        is_tied = key == head and folder.config.settings.tie_word_embeddings
        if key in stored or key in reported or is_folded or is_tied:
            continue
        if block_of(key) in doubtful_blocks and _role(key) not in roles:
            unmatched.append(name)
        else:
            absent.setdefault(layer, []).append(part)
    for layer, parts in absent.items():
        yield Finding("error", layer, _absence(parts))
    coverage.checked.append(f"shapes and completeness, against transformers' {folder.model_type}")
    if unmatched:
        coverage.not_checked.append(
            f"{len(unmatched):,} parameter(s) that may be stored under other names, "
            f"such as {unmatched[0]}"
        )
    if unknown:
        coverage.not_checked.append(
            f"the shapes of {len(unknown):,} weight(s) that transformers' model does not have, "
            f"such as {stored[unknown[0]].name}"
        )


def _role(key: str) -> str:
    """Return the name without the numbers of its block and expert."""
    return re.sub(r"\.\d+(?=\.)", "", key)


def _implied_parameters(config: Config) -> list[Shapes]:
    """Return the shapes of parameters and saved buffers, in each spelling of their names.

    They come from transformers' own model on the meta device, and a tied one comes once.
    Raises LabError with the reason, if transformers cannot tell.
    """
    model_type = config.model_type
    if not model_type:
        raise LabError("config.json names no model_type")
    if importlib.util.find_spec("transformers") is None:
        raise LabError("that needs transformers, from labkit's models extra")
    import transformers

    library = f"transformers {transformers.__version__}"
    if model_type not in transformers.CONFIG_MAPPING:
        raise LabError(f"{library} does not know {model_type}")
    try:
        model = _build(transformers, plain_config(config.document))
        saved = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        spellings = [dict(model.named_parameters()) | buffers]
        # transformers 5 fuses experts and renames keys on loading, and undoes that on saving.
        if importlib.util.find_spec("transformers.core_model_loading"):
            from transformers.core_model_loading import revert_weight_conversion

            spellings.insert(0, revert_weight_conversion(model, dict(spellings[0])))
    except Exception as error:  # a model's constructor may raise anything at a strange config
        reason = " ".join(str(error).split())[:200]
        raise LabError(f"{library} cannot build this {model_type} ({reason})") from None
    return [{name: tuple(p.shape) for name, p in spelling.items()} for spelling in spellings]


def _build(transformers: Any, settings: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or []]
    own = [model for model in named if getattr(model, "config_class", None) is type(config)]
    with torch.device("meta"):
        if own:
            return own[0](config)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
