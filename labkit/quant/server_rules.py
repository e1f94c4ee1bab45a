"""What vllm-ascend serves, as one table. Explorers, surveys and audits all ask it.

Read from release 0.35.0rc1: the `register_scheme` calls under vllm_ascend/quantization/methods and
vllm_ascend/_310p/quantization/methods, the config classes beside them, and
ops/fused_moe/shared_experts.py. tests/server holds the audit to that release's own loader.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from labkit.ascend.chips import CHIPS, Family
from labkit.ascend.formats.scales import MX_GROUP
from labkit.quant import chains
from labkit.quant.chains import Chain
from labkit.quant.recipes import Scheme, Source

RELEASE = "0.35.0rc1"
LayerKind = Literal["dense", "routed expert", "shared expert"]


@dataclass(frozen=True)
class Placement:
    """Where a layer is to be served."""

    chip: str
    dtype: torch.dtype
    kind: LayerKind = "dense"
    model_type: str = ""
    routed_tag: str = ""  # for a shared expert, the tag of the routed experts beside it


@dataclass(frozen=True)
class Method:
    """One row of the table. Every bias is loaded in the model's dtype."""

    tag: str
    families: tuple[Family, ...]  # where its loader is registered and its operators exist
    layers: tuple[LayerKind, ...]
    chain: Chain | None = None  # for a dense layer; None where labkit does not model it
    float32_scale: bool = False  # or else weight_scale is loaded in the model's dtype
    source: Source = "msmodelslim"
    model_types: tuple[str, ...] = ()  # if any, it replaces an earlier row for these alone


_BOTH: tuple[Family, ...] = ("A2", "950")
_DENSE: tuple[LayerKind, ...] = ("dense", "shared expert")
_ROUTED: tuple[LayerKind, ...] = ("routed expert",)
_ALL = _DENSE + _ROUTED
_CT: Source = "compressed-tensors"
KEEP_EXPONENTS = ("deepseek_v4",)  # models whose FP8 blocks are relabelled, not requantized
METHODS = [
    Method("W8A8", ("310P", *_BOTH), _DENSE, chains.static),
    Method("W8A8S", ("310P",), _DENSE, chains.static),
    Method("W8A8SC", ("310P",), _DENSE),
    Method("W8A8_MIX", _BOTH, _DENSE, chains.per_token_from_static, float32_scale=True),
    Method("W8A8_DYNAMIC", _BOTH, _ALL, chains.per_token),
    Method("W8A8_DYNAMIC", ("310P",), _ALL, chains.per_token, float32_scale=True),
    Method("W8A16", _BOTH, _DENSE, chains.weight_only_by_channel),
    Method("W4A16", _BOTH, _ROUTED),
    Method("W4A8_DYNAMIC", _BOTH, _ROUTED),
    # The server calls npu_grouped_matmul with one group, which also splits x into nibbles.
    Method("W4A8_DYNAMIC", ("A2",), _DENSE, chains.int8_by_int4, float32_scale=True),
    Method("W4A8_DYNAMIC", ("950",), _DENSE),
    Method("W4A4_DYNAMIC", _BOTH, _DENSE, chains.int4_by_int4, float32_scale=True),
    Method("W4A4_FLATQUANT_DYNAMIC", _BOTH, _DENSE),
    Method("W8A8FP8_DYNAMIC", ("950",), _ALL, chains.per_token_then_bias, float32_scale=True),
    Method("W8A8_MXFP8", ("950",), _ALL, chains.microscaled),
    Method("W4A8_MXFP", ("950",), _ALL),
    Method("W4A4_MXFP4", ("950",), _ALL, chains.microscaled),
    Method("W4A4_MXFP4_FLATQUANT", ("950",), _DENSE),
    Method("W4A16_MXFP4", ("950",), _ROUTED),
    Method("W8A8", _BOTH, _DENSE, chains.static_unfolded, source=_CT),
    Method("W8A8_DYNAMIC", _BOTH, _ALL, chains.per_token, source=_CT),
    Method(
        "W8A8FP8_DYNAMIC",
        ("950",),
        _ALL,
        chains.per_token_then_bias,
        float32_scale=True,
        source=_CT,
    ),
    Method("W4A8_DYNAMIC", _BOTH, _ROUTED, source=_CT),
    Method("W4A16", _BOTH, _ROUTED, source=_CT),
    Method("W8A8_MXFP8", ("950",), _ALL, source=_CT),
    Method("W4A8_MXFP", ("950",), _ALL, source=_CT),
    Method("W4A4_MXFP4", ("950",), _ALL, source=_CT),
    Method("FP8", ("950",), _ALL, chains.blocks_requantized, source="fp8"),
    Method(
        "FP8",
        ("950",),
        _DENSE,
        chains.blocks_as_microscaled,
        source="fp8",
        model_types=KEEP_EXPONENTS,
    ),
]
# Beside these routed experts, the server runs quantized shared experts through calls of its own.
# The microscaled ones keep to their own calls beside any.
_MICROSCALED = ("W8A8_MXFP8", "W4A8_MXFP", "W4A4_MXFP4")
_SHARED_BESIDE = {
    "W8A8_DYNAMIC": ("W8A8_DYNAMIC", "W8A8_MIX", *_MICROSCALED),
    "W4A8_DYNAMIC": ("W8A8_DYNAMIC", "W8A8_MIX", *_MICROSCALED),
    "W4A8_MXFP": _MICROSCALED,
}
# What the description's one group_size must be for these tags, if it is there. 0 is per channel.
GROUP_SIZES = {"W4A8_DYNAMIC": 0} | dict.fromkeys((*_MICROSCALED, "W4A16_MXFP4"), MX_GROUP)
SCALE_BIAS_SLICES = 16  # of K, in the scale_bias of a W4A8 layer that is split along K
# The values of kv_cache_type, fa_quant_type and indexer_quant_type that it knows.
ATTENTION_TYPES = {
    "kv_cache_type": ("C8", "K_DYNAMIC_V_STATIC_MXFP8_PER_CHANNEL"),
    "fa_quant_type": ("FAKQuant",),
    "indexer_quant_type": ("INT8_DYNAMIC",),
}
TAGS = sorted({method.tag for method in METHODS})


def offered(placement: Placement, source: Source = "msmodelslim") -> dict[str, Method]:
    """Return the methods for such a layer, by tag."""
    family = CHIPS[placement.chip].family
    found = {
        method.tag: method
        for method in METHODS
        if method.source == source
        and family in method.families
        and placement.kind in method.layers
        and (not method.model_types or placement.model_type in method.model_types)
    }
    if placement.kind == "shared expert" and family != "310P":
        allowed = _SHARED_BESIDE.get(placement.routed_tag, found)
        return {tag: method for tag, method in found.items() if tag in allowed}
    return found


def objection(tag: str, placement: Placement, source: Source = "msmodelslim") -> str | None:
    """Say why the server has no method for such a layer, with the fix, unless it has one."""
    methods = offered(placement, source)
    if tag in methods:
        return None
    layers = "dense layers" if placement.kind == "dense" else f"{placement.kind}s"
    if placement.kind == "shared expert" and placement.routed_tag in _SHARED_BESIDE:
        layers += f" beside {placement.routed_tag} ones"
    exported = "" if source == "msmodelslim" else f" from a {source} checkpoint"
    cause = f"vllm-ascend has no {tag} method for {layers} on {placement.chip}{exported}."
    if tag not in TAGS and (near := difflib.get_close_matches(tag, list(methods), 1, 0.8)):
        return f"{cause} Its nearest is {near[0]}. Correct the tag, or use that scheme."
    if not methods:
        return f"{cause} Export it another way."
    return f"{cause} It has {', '.join(methods)}. Use one of those, or exclude the layer."


def serving_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """Read the type from config.json as vLLM does: the top level first, and float32 as bfloat16."""
    nested = config.get("text_config")
    levels = [config, nested] if isinstance(nested, Mapping) else [config]
    names = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
    named = next(filter(None, names), None)
    return torch.float16 if named in ("float16", "half") else torch.bfloat16


def mx_scale_alg(placement: Placement, scheme: Scheme) -> int:
    """Return the scale_alg for MX activations. MiniMax M3's MXFP8 scales are rounded up."""
    return int(placement.model_type.startswith("minimax_m3") and scheme.tag == "W8A8_MXFP8")
