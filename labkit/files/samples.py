"""Data that needs no files: real layers of SmolLM2-135M, and seeded synthetic tensors."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

BUNDLED = Path(__file__).parent / "bundled"
MODEL = "HuggingFaceTB/SmolLM2-135M"
LAYERS = {
    "outlier-channels": "model.layers.15.self_attn.q_proj",
    "outlier-tokens": "model.layers.11.mlp.down_proj",
    "mild": "model.layers.5.self_attn.o_proj",
}
HEAD_LAYER, HEAD = "model.layers.10.self_attn", 0


@cache
def bundled_layer(name: str) -> tuple[Tensor, Tensor]:
    """Return a bundled layer's x [256, K] and weight [N, K], in bfloat16."""
    with torch.device("cpu"):
        tensors = load_file(BUNDLED / f"{name}.safetensors")
    return tensors["x"], tensors["weight"]


@cache
def bundled_head() -> tuple[Tensor, Tensor, Tensor]:
    """Return the bundled attention head's query, key and value [256, 64], in bfloat16."""
    with torch.device("cpu"):
        tensors = load_file(BUNDLED / "attention-head.safetensors")
    return tensors["query"], tensors["key"], tensors["value"]


def synthetic(
    kind: str,
    shape: tuple[int, int],
    seed: int = 0,
    *,
    tail: float = 3.0,
    outliers: int = 4,
    outlier_size: float = 30.0,
) -> Tensor:
    """Draw seeded bfloat16 values of one kind.

    "heavy-tailed" is Student's t with `tail` degrees of freedom. "outliers" is normal, with that
    many channels `outlier_size` times larger.
    """
    # NumPy keeps this generator's streams fixed, so a record replays in later versions.
    random = np.random.RandomState(seed)
    if kind == "uniform":
        values = random.uniform(-1, 1, shape)
    elif kind == "laplace":
        values = random.laplace(size=shape)
    elif kind == "heavy-tailed":
        values = random.standard_t(tail, shape)
    else:
        values = random.standard_normal(shape)
    if kind == "outliers":
        values[:, random.permutation(shape[1])[:outliers]] *= outlier_size
    return torch.from_numpy(values).float().bfloat16()
