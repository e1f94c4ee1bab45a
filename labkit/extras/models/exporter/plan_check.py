"""Checks that each layer of an export got what its recipe said. The tool only warns of a miss."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import FLOAT, Folder
from labkit.extras.checkpoints.reader import natural_order
from labkit.extras.models.patterns import selects, unmatched

ANY = "any quantized scheme"
# The tag that the tool's saver writes, by the weight's dtype, and the activations' and their scope.
TAGS = {
    ("int8", "float", "per_tensor"): "W8A16",
    ("int8", "int8", "per_tensor"): "W8A8",
    ("int8", "int8", "per_token"): "W8A8_DYNAMIC",
    ("int8", "int8", "pd_mix"): "W8A8_MIX",
    ("int4", "int8", "per_token"): "W4A8_DYNAMIC",
    ("int4", "int4", "per_token"): "W4A4_DYNAMIC",
    ("mxfp8", "mxfp8", "per_block"): "W8A8_MXFP8",
    ("mxfp4", "mxfp8", "per_block"): "W4A8_MXFP",
    ("mxfp4", "mxfp4", "per_block"): "W4A4_MXFP4",
}
_BLOCK = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.")


@dataclass(frozen=True)
class Rule:
    """A step that quantizes linear layers. A layer gets the first that takes it."""

    tag: str
    include: Sequence[str]
    exclude: Sequence[str]


def check_plan(export: Folder, document: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Return each linear layer's tag, and notes. Raise LabError if the recipe was not followed."""
    steps = list(_steps(document["spec"].get("process") or []))
    rules = [_rule(part) for step in steps for part in _quantizing(step)]
    tags = {layer: export.tag(layer) or FLOAT for layer in _layers(export)}
    if set(tags.values()) <= {FLOAT}:
        raise LabError(
            "The plan quantized nothing. Its patterns must name layers as the checkpoint does, "
            f"such as {next(iter(tags), 'model.layers.0.mlp.up_proj')}."
        )
    wants_cache = any(step["type"] == "dynamic_cache" for step in steps)
    if wants_cache and not export.description.attention.kv_cache_type:
        raise LabError("The plan has an int8 KV cache, but msModelSlim wrote none. Take it out.")
    notes = _check_layers(export, tags, rules) if rules else []
    if not rules:
        notes.append("The layers were not held to the recipe, which has no step that lists them.")
    included = (pattern for rule in rules for pattern in rule.include)
    idle = unmatched(included, [*tags, *export.layers])
    experts = [layer for layer in tags if export.architecture.kind_of(layer) == "routed expert"]
    in_float = [layer for layer in experts if tags[layer] == FLOAT]
    missed = [pattern for pattern in idle if ".experts" in pattern]
    if in_float and missed and len(in_float) == len(experts):
        raise LabError(
            f"All {len(experts):,} matrices of the experts stayed in float: {missed[0]} matches no "
            f"layer. The checkpoint's names are like {in_float[0]}. Tune again, or use those."
        )
    if in_float:
        notes.append(f"{len(in_float):,} of the experts' {len(experts):,} matrices are in float.")
    if idle:
        notes.append(f"No layer matches {_some(idle)}.")
    return tags, notes


def _check_layers(export: Folder, tags: dict[str, str], rules: list[Rule]) -> list[str]:
    wrong, passed_over = [], []
    for layer, tag in tags.items():
        taking = (rule.tag for rule in rules if selects(layer, rule.include, rule.exclude))
        wanted = next(taking, FLOAT)
        if tag == wanted or (wanted == ANY and tag != FLOAT):
            continue
        if tag == FLOAT and not _is_in_decoder(export, layer):
            passed_over.append(layer)
        else:
            wrong.append((layer, f"{tag} where the plan says {wanted}"))
    if wrong:
        fault = Counter(fault for _, fault in wrong).most_common(1)[0][0]
        layers = [layer for layer, own in wrong if own == fault]
        raise LabError(
            f"{len(wrong):,} layer(s) did not get what the plan says. msModelSlim wrote {fault}, "
            f"for {_some(layers)}. Exclude them from the plan, or use another adapter."
        )
    if passed_over:
        return [f"msModelSlim left in float, outside the decoder's blocks: {_some(passed_over)}."]
    return []


def _layers(export: Folder) -> list[str]:
    """Return the linear layers. Experts stored as one 3-D tensor count as their first's."""
    found = []
    for name, parts in export.layers.items():
        is_matrix = "weight" in parts and len(parts["weight"].shape) == 2
        if name in export.layouts or (is_matrix and not export.architecture.is_always_float(name)):
            found.append(name)
        elif name.endswith(f".{export.architecture.experts}"):
            stacked = [part for part, entry in parts.items() if len(entry.shape) == 3]
            found += [f"{name}.0.{part}" for part in stacked]
    return sorted(found, key=natural_order)


def _is_in_decoder(export: Folder, layer: str) -> bool:
    """Draft blocks and vision towers are left out: each adapter visits those in its own way."""
    block = _BLOCK.search(layer)
    if not block or re.search(r"mtp|visual|vision|audio", layer):
        return False
    count = export.config.settings.num_hidden_layers
    return count is None or int(block[1]) < count


def _steps(processes: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    for step in processes:
        yield from _steps(step["configs"]) if step["type"] == "group" else [step]


def _quantizing(step: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if step["type"] == "autoround_quant":
        return list(step.get("strategies", []))
    return [step] if step["type"] == "linear_quant" else []


def _rule(step: Mapping[str, Any]) -> Rule:
    weight, act = step["qconfig"]["weight"], step["qconfig"].get("act", {})
    formats = weight["dtype"], act.get("dtype", "float"), act.get("scope", "per_tensor")
    return Rule(TAGS.get(formats, ANY), step.get("include", ["*"]), step.get("exclude", []))


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2:,} more" if len(names) > 2 else "")
