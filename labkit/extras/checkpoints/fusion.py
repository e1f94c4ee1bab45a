"""Layers that the server loads as one, and that must therefore be quantized alike.

From `packed_modules_model_mapping` in vllm-ascend's modelslim_config.py, at the revision of
`linear.server`. A model type that is not listed keeps the list of its model class in vLLM.
"""

import re
from collections.abc import Iterable

Fusions = dict[str, tuple[str, ...]]  # the fused layer's name, and those of its parts

_QKV: Fusions = {"qkv_proj": ("q_proj", "k_proj", "v_proj")}
_GATE_UP: Fusions = {"gate_up_proj": ("gate_proj", "up_proj")}
_LATENT: Fusions = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa")}
_GATED_DELTA: Fusions = {
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_OMNI: Fusions = {"attn_qkv_proj": ("attn_q_proj", "attn_k_proj", "attn_v_proj")}
# The same pair under the names that Mixtral, MiniMax and DeepSeek V4 store.
_NUMBERED: Fusions = {"w13": ("w1", "w3")}

_USUAL = _QKV | _GATE_UP | _LATENT | _NUMBERED
_BY_MODEL_TYPE: list[tuple[Fusions, str]] = [
    (
        _QKV | _GATE_UP | _NUMBERED,
        "qwen3_moe qwen2_5_vl qwen3_vl_moe glm4_moe glm4v_moe glm4v_moe_text gemma4 gemma4_text "
        "step3p5 step3p5_mtp minimax_m3 minimax_m3_vl",
    ),
    (
        _GATE_UP | _LATENT,
        "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 pangu_ultra_moe pangu_ultra_moe_mtp "
        "glm_moe_dsa glm4_moe_lite longcat_flash bailing_hybrid",
    ),
    (_GATE_UP | _NUMBERED, "deepseek_v4 deepseek_mtp"),
    (_QKV | _NUMBERED, "minimax_m2"),
    (_QKV | _GATE_UP | _GATED_DELTA, "qwen3_5 qwen3_5_moe"),
    (_QKV | _GATE_UP | {"in_proj": ("in_proj_qkvz", "in_proj_ba")}, "qwen3_next"),
    (_QKV | _GATE_UP | _OMNI, "qwen3_omni_moe"),
    (_QKV | _GATE_UP | _OMNI | {"qkv": ("q", "k", "v")}, "qwen2_5_omni"),
]
_FUSIONS = {name: fusions for fusions, names in _BY_MODEL_TYPE for name in names.split()}
_EXPERT = re.compile(r"((?:.+\.)?experts)\.\d+\..+")


def fused_groups(names: Iterable[str], model_type: str = "") -> dict[str, list[str]]:
    """The parts of each matmul, in order of first appearance. Parts share their input."""
    fusions = _FUSIONS.get(model_type) or _FUSIONS.get(model_type.removesuffix("_text"), _USUAL)
    whole = {part: fused for fused, parts in fusions.items() for part in parts}
    groups: dict[str, list[str]] = {}
    for name in names:
        parent, dot, last = name.rpartition(".")
        groups.setdefault(parent + dot + whole.get(last, last), []).append(name)
    return groups


def scheme_groups(names: Iterable[str], model_type: str = "") -> dict[str, list[str]]:
    """The layers that must share a scheme: those of a matmul, and all routed experts of a block."""
    groups: dict[str, list[str]] = {}
    for fused, parts in fused_groups(names, model_type).items():
        expert = _EXPERT.fullmatch(fused)
        groups.setdefault(expert[1] if expert else fused, []).extend(parts)
    return groups
