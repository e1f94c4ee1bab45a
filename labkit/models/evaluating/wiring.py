"""Where smoothing moves its factors: from a norm or a layer's rows, to the next layer's columns."""

from collections.abc import Collection

import torch
from torch import Tensor

_ATTENTION_NORMS = ("input_layernorm",)
_MLP_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm")  # the first that exists
_NORMS = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "qkv_proj"), _ATTENTION_NORMS),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), _ATTENTION_NORMS),
    **dict.fromkeys(("gate_proj", "up_proj", "gate_up_proj"), _MLP_NORMS),
    **dict.fromkeys(("gate", "shared_expert_gate"), _MLP_NORMS),
    "q_b_proj": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
}
_READERS = {"v_proj": "o_proj", "up_proj": "down_proj"}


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


def source_rows(rows: int, columns: int, heads: int) -> Tensor:
    """The row that feeds each column of a reader. Several query heads may read one of values."""
    if rows == columns:
        return torch.arange(rows)
    by_head = torch.arange(rows).reshape(-1, columns // heads)
    return by_head.repeat_interleave(columns // rows, 0).flatten()
