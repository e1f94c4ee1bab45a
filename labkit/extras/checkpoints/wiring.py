"""Where smoothing moves its factors: from a norm or a layer's rows, to the next layer's columns."""

from collections.abc import Collection

import torch
from torch import Tensor

# Of each kind, the first that the block has. In a parallel block one norm feeds both halves.
_ATTENTION_NORMS = ("input_layernorm", "self_attn_layer_norm", "ln_1")
_MLP_NORMS = (
    *("pre_feedforward_layernorm", "post_attention_layernorm", "final_layer_norm", "ln_2"),
    *_ATTENTION_NORMS,
)
_NORMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), _ATTENTION_NORMS),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), _ATTENTION_NORMS),
    **dict.fromkeys(("query_key_value", "c_attn", "in_proj_qkvz", "in_proj_ba"), _ATTENTION_NORMS),
    **dict.fromkeys(("fc1", "c_fc", "dense_h_to_4h"), _MLP_NORMS),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), _MLP_NORMS),
    **dict.fromkeys(("gate", "shared_expert_gate"), _MLP_NORMS),
    "q_b_proj": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
}
_READERS = {
    **dict.fromkeys(("v_proj", "qkv_proj", "kv_b_proj"), "o_proj"),
    **dict.fromkeys(("up_proj", "gate_up_proj"), "down_proj"),
}


def norm_before(layer: str, modules: Collection[str]) -> str:
    """The nearest norm that feeds the layer, or ""."""
    parent, _, last = layer.rpartition(".")
    while parent:
        for norm in _NORMS.get(last, ()):
            if f"{parent}.{norm}" in modules:
                return f"{parent}.{norm}"
        parent = parent.rpartition(".")[0]
    return ""


def reader_of(layer: str, modules: Collection[str]) -> str:
    """The layer whose columns take the factors of this one's rows, or ""."""
    parent, _, last = layer.rpartition(".")
    reader = f"{parent}.{_READERS.get(last)}"
    return reader if reader in modules else ""


def source_rows(layer: str, rows: int, columns: int, heads: int) -> Tensor:
    """Return the row of the layer that feeds each of its reader's columns."""
    numbers, head_size = torch.arange(rows), columns // heads
    match layer.rpartition(".")[2]:
        case "gate_up_proj":
            numbers = numbers[-columns:]
        case "qkv_proj":  # the queries, then as many keys as values
            numbers = numbers[(rows + columns) // 2 :]
        case "kv_b_proj":  # each head's keys, then its values
            numbers = numbers.reshape(heads, -1)[:, -head_size:].flatten()
    if len(numbers) == columns:
        return numbers
    # Several query heads read each head of values.
    return numbers.reshape(-1, head_size).repeat_interleave(columns // len(numbers), 0).flatten()
