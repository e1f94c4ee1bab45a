"""Audit checks that the stored tensors are the whole model that config.json describes."""

import importlib.util
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from labkit.errors import LabError
from labkit.extras.checkpoints.configs import Config, plain_config
from labkit.extras.checkpoints.folder import Folder
from labkit.extras.checkpoints.report import Coverage, Finding
from labkit.extras.checkpoints.structure import listed_but_absent
from labkit.files.readers.safetensors import Entry

Shapes = dict[str, tuple[int, ...]]
MAX_BLOCKS = 1000
# Exporters, and releases of transformers, nest the same tensors under different wrappers.
_WRAPPERS = {"model", "language_model", "module"}
_BLOCK = re.compile(r"layers\.(\d{1,9})\.")
_ABSENT = "config.json implies {}, but no shard holds it. Export it again."


def check_completeness(folder: Folder, coverage: Coverage) -> Iterator[Finding]:
    stored = {
        _key(entry.name): entry for parts in folder.layers.values() for entry in parts.values()
    }
    count = folder.config.settings.num_hidden_layers
    if folder.damage:
        coverage.not_checked.append("shapes and completeness, since a shard is missing or damaged")
        return
    if count is not None and not 0 < count <= MAX_BLOCKS:
        cause = f"num_hidden_layers is {count}, but must lie in 1..{MAX_BLOCKS}."
        yield Finding("error", "config.json", f"{cause} Copy it from the float model.")
        return
    blocks = {block for key in stored if (block := _block(key)) is not None}
    is_counted = count is not None and bool(blocks)
    if count is not None and blocks:
        yield from _blocks(folder, blocks, count)
    try:
        spellings = implied_parameters(folder.config)
    except LabError as reason:
        coverage.not_checked.append(f"shapes, and whether every layer is there: {reason}")
        if is_counted:
            coverage.checked.append("the number of blocks, the embeddings and the final norm")
            yield from _ends(stored)
        return
    implied = max(spellings, key=lambda shapes: sum(_key(name) in stored for name in shapes))
    yield from _shapes(folder, stored, implied)
    if is_counted:  # a whole block that is absent has been reported
        implied = {n: shape for n, shape in implied.items() if _block(_key(n)) in (None, *blocks)}
    yield from _absent(folder, stored, implied, coverage)


def _key(name: str) -> str:
    words = [word for word in name.split(".") if word not in _WRAPPERS]
    return ".".join(words).replace(".weight_packed", ".weight")


def _block(key: str) -> int | None:
    found = _BLOCK.match(key)
    return int(found[1]) if found else None


def _blocks(folder: Folder, stored: set[int], count: int) -> Iterator[Finding]:
    limit = count + folder.config.settings.draft_blocks
    for block in sorted(set(range(count)) - stored):
        yield Finding("error", f"model.layers.{block}", _ABSENT.format("this block"))
    for block in sorted(block for block in stored if block >= limit):
        cause = f"This block is stored, but num_hidden_layers in config.json is {count}."
        fix = "Use the config that it was exported with."
        yield Finding("error", f"model.layers.{block}", f"{cause} {fix}")


def _ends(stored: dict[str, Entry]) -> Iterator[Finding]:
    """What any language model has outside its blocks, whatever the names."""
    outside = [key for key in stored if _block(key) is None]
    if not any(re.search("emb|wte", key) for key in outside):
        yield Finding("error", "model.embed_tokens", _ABSENT.format("an embedding"))
    has_norms = any("norm" in key for key in stored)
    if has_norms and not any(re.search("norm|ln_f", key) for key in outside):
        yield Finding("error", "model.norm", _ABSENT.format("a final norm"))


def _shapes(folder: Folder, stored: dict[str, Entry], implied: Shapes) -> Iterator[Finding]:
    for name, shape in implied.items():
        entry = stored.get(_key(name))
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
            yield Finding("error", layer, f"{cause} {fix}", "shape")


def _absent(
    folder: Folder, stored: dict[str, Entry], implied: Shapes, coverage: Coverage
) -> Iterator[Finding]:
    """A parameter is only called absent where no unknown weight could be it under another name."""
    known = {_key(name) for name in implied} | {"lm_head.weight"}
    unknown = [
        key
        for key, entry in stored.items()
        if key not in known and (key.endswith(".weight") or len(entry.shape) > 2)
    ]
    doubtful_blocks = {_block(key) for key in unknown if "mtp" not in key}
    roles = {_role(key) for key in stored}
    reported = {_key(name) for name in listed_but_absent(folder)}
    absent: dict[str, list[str]] = {}
    unmatched = []
    for name in implied:
        key, (layer, _, part) = _key(name), name.rpartition(".")
        is_folded = part == "bias" and _key(f"{layer}.quant_bias") in stored
        is_tied = key == "lm_head.weight" and folder.config.settings.tie_word_embeddings
        if key in stored or key in reported or is_folded or is_tied:
            continue
        if _block(key) in doubtful_blocks and _role(key) not in roles:
            unmatched.append(name)
        else:
            absent.setdefault(layer, []).append(part)
    for layer, parts in absent.items():
        yield Finding("error", layer, _ABSENT.format(f"its {' and '.join(parts)}"))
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
    """The name without the numbers of its block and expert."""
    return re.sub(r"\.\d+(?=\.)", "", key)


def implied_parameters(config: Config) -> list[Shapes]:
    """Their shapes by name, in each spelling that a checkpoint may use. A tied one comes once.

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
        spellings = [dict(model.named_parameters())]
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
