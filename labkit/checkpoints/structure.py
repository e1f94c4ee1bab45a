"""Audit checks that need only the headers: shards, tags, and shapes against the config."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from labkit.checkpoints.folder import Folder
from labkit.checkpoints.schemes import FLOAT, FLOAT_TYPES, PARAMETERS
from labkit.data.documents import well_formed
from labkit.quant.fusion import fused_groups

_PROJECTION = re.compile(
    r"(?:language_model\.)?model\.(?:language_model\.)?layers\.\d+\."
    r"(?:self_attn|mlp(\.experts\.\d+)?)\.(q|k|v|o|gate|up|down)_proj"
)


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    layer: str  # or the file, for a finding about a whole file
    message: str  # the cause, then the fix

    def __repr__(self) -> str:
        return f"{self.severity}: {self.layer}: {self.message}"


def check_structure(folder: Folder) -> Iterator[Finding]:
    yield from _files(folder)
    for layer in folder.layers:
        yield from _tags(folder, layer)
    yield from _fused(folder)
    with well_formed(folder.path / "config.json"):
        yield from _shapes(folder)


def _files(folder: Folder) -> Iterator[Finding]:
    for shard, problem in folder.damage.items():
        held = sorted({name.rpartition(".")[0] for name, s in folder.lost.items() if s == shard})
        extent = f" It holds {len(held)} layers, such as {held[0]}." if held else ""
        yield Finding("error", shard.name, problem + extent)
    if not folder.config:
        yield Finding("error", "config.json", "It is missing. Copy it from the float model.")
    absent = {name for name, shard in folder.lost.items() if shard not in folder.damage}
    for name in folder.description or () if not folder.damage else ():
        layer, _, part = name.rpartition(".")
        tied = layer == "lm_head" and folder.config.get("tie_word_embeddings")
        if part not in folder.layers.get(layer, {}) and part != "quant_type" and not tied:
            absent.add(name)
    for name in sorted(absent):
        layer, _, part = name.rpartition(".")
        yield Finding("error", layer, f"{part} is listed, but no shard holds it. Export it again.")


def _tags(folder: Folder, layer: str) -> Iterator[Finding]:
    parts, (tag, scheme) = folder.layers[layer], folder.scheme(layer)
    where = "quantization_config" if folder.description is None else "the description"
    state = f"{where} does not list it" if tag is None else f"{where} marks it {tag}"
    stray = PARAMETERS.intersection(parts)
    if scheme is not None:
        stray -= {*scheme.required, *scheme.optional, "weight_scale_second", "weight_offset_second"}
        unlisted = [p for p in scheme.required if f"{layer}.{p}" not in (folder.description or ())]
        if (missing := [part for part in unlisted if part not in parts]) and not folder.damage:
            fix = "Export it again, or mark it as float."
            yield Finding("error", layer, f"It lacks {', '.join(missing)}, yet {state}. {fix}")
        tags = {p: (folder.description or {}).get(f"{layer}.{p}", tag) for p in scheme.required}
        if others := [f"{part} is {other}" for part, other in tags.items() if other != tag]:
            yield Finding("error", layer, f"Its weight is {tag} but {others[0]}. Use one tag.")
    elif tag not in (None, FLOAT):
        yield Finding("warning", layer, f"{tag} is not modelled, so its values were not checked.")
        return
    elif "weight" in parts and parts["weight"].dtype not in FLOAT_TYPES:
        cause = (
            f"Its weight is {parts['weight'].dtype}, but {state}, so codes would load as values."
        )
        yield Finding("error", layer, f"{cause} Tag it with its scheme, or export it again.")
        return
    elif tag is None and "weight" in parts and not stray:
        yield Finding("warning", layer, f"It is float, but {state}. Add it there as FLOAT.")
    if stray and not (folder.damage and "weight" not in parts):
        cause = f"Nothing uses its {', '.join(sorted(stray))}, since {state}."
        yield Finding("error", layer, f"{cause} Correct the tag, or export it again.")


def _fused(folder: Folder) -> Iterator[Finding]:
    for fused, members in fused_groups(sorted(folder.layers)).items():
        tags = {name: folder.scheme(name)[0] for name in members}
        if len(set(tags.values()) - {None}) > 1:
            mix = ", ".join(f"{name} is {tag}" for name, tag in tags.items())
            odd = min(tags, key=lambda name: list(tags.values()).count(tags[name]))
            cause = (
                f"The fused {fused.rpartition('.')[2]} has mixed tags ({mix}), so loading fails."
            )
            yield Finding("error", odd, f"{cause} Quantize or exclude them together.")


def _shapes(folder: Folder) -> Iterator[Finding]:
    config = folder.config
    for layer, parts in folder.layers.items():
        found, scheme = _PROJECTION.fullmatch(layer), folder.scheme(layer)[1]
        weight = parts.get("weight") or parts.get("weight_packed")
        if found is None or weight is None or "hidden_size" not in config:
            continue
        wanted = _expected(config, found[2], expert=bool(found[1]))
        if wanted and scheme and scheme.packed_along:
            axis, per = "NK".index(scheme.packed_along), 8 if "weight_packed" in parts else 2
            wanted[axis] = -(-wanted[axis] // per)
        if wanted and list(weight.shape) != wanted:
            cause = f"Its weight's shape is {list(weight.shape)}, but config.json implies {wanted}."
            yield Finding("error", layer, f"{cause} Use the config that it was exported with.")
    stored = {int(n) for layer in folder.layers for n in re.findall(r"layers\.(\d+)\.", layer)}
    if stored and not folder.damage:
        for block in sorted(set(range(min(config.get("num_hidden_layers", 0), 999))) - stored):
            message = "config.json counts this block, but no shard holds it. Export it again."
            yield Finding("error", f"model.layers.{block}", message)


def _expected(config: dict[str, Any], projection: str, *, expert: bool) -> list[int] | None:
    """[N, K] in a Llama-like model, or None where the config does not settle it."""
    hidden, heads = config["hidden_size"], config.get("num_attention_heads")
    if projection in ("gate", "up", "down"):
        inner = (expert and config.get("moe_intermediate_size")) or config.get("intermediate_size")
        if not isinstance(inner, int):
            return None
        return [hidden, inner] if projection == "down" else [inner, hidden]
    # Latent and gated attention have other shapes.
    if not heads or config.keys() & {"kv_lora_rank", "attn_output_gate", "linear_key_head_dim"}:
        return None
    size = config.get("head_dim") or hidden // heads
    if projection in ("k", "v"):
        return [(config.get("num_key_value_heads") or heads) * size, hidden]
    return [heads * size, hidden] if projection == "q" else [hidden, heads * size]
