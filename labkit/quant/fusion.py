"""Layers that a server fuses into one matmul, and that must therefore be quantized alike."""

from collections.abc import Iterable

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), "fused_qkv_a_proj"),
}


def fused_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """The layers of each fused layer, in order of first appearance. Others stand alone."""
    groups: dict[str, list[str]] = {}
    for name in names:
        parent, dot, last = name.rpartition(".")
        groups.setdefault(parent + dot + _FUSED.get(last, last), []).append(name)
    return groups
