"""Smoothing factors for a block, as msModelSlim's iter_smooth finds them.

It folds them into the weights and norms before each layer. Here each layer divides its own input,
which gives the same codes, since a weight's rows have a scale each.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from labkit.extras.checkpoints.fusion import fused_groups
from labkit.extras.models.layers import weight_of
from labkit.extras.models.running.model import Model
from labkit.quant.server_rules import kind_of
from labkit.quant.transform import Stats, channel_stats, smoothing_factors

_PRODUCERS = {"o_proj": "v_proj", "down_proj": "up_proj"}
_LEAST_PEAK = 1e-5


def block_factors(
    model: Model, stage: str, stats: Mapping[str, Stats], alpha: float
) -> dict[str, Tensor]:
    """[K] for each smoothed layer of a loaded stage. The parts of a fused layer share theirs."""
    layers = model.layers_of(stage)
    factors: dict[str, Tensor] = {}
    row_divisors: dict[str, Tensor] = {}
    groups = [g for g in fused_groups(layers, model.model_type).values() if g[0] in stats]
    # A layer's factors shrink the rows of the one that feeds it, before that one's are found.
    for group in sorted(groups, key=lambda group: not _producer(group[0])):
        producer = _producer(group[0])
        if kind_of(group[0]) != "dense" and not producer:
            continue  # the router reads the same norm, so nothing can be folded into that
        weights = (weight_of(layers[name]) / row_divisors.get(name, 1.0) for name in group)
        # Behind another linear layer, iter_smooth takes the weight's maximum with its sign.
        tops = [seen.high if producer else seen.peak for seen in map(channel_stats, weights)]
        weight_peak = torch.stack(tops).amax(0).clamp(min=_LEAST_PEAK)
        found = smoothing_factors(stats[group[0]].peak, weight_peak, alpha)
        if producer in layers:
            found, of_rows = _shared_by_heads(found, len(weight_of(layers[producer])), model)
            row_divisors[producer] = of_rows[:, None]
        factors |= dict.fromkeys(group, found)
    return factors


def _producer(name: str) -> str:
    parent, _, last = name.rpartition(".")
    return f"{parent}.{_PRODUCERS[last]}" if last in _PRODUCERS else ""


def _shared_by_heads(factors: Tensor, rows: int, model: Model) -> tuple[Tensor, Tensor]:
    """Query heads that share a value head get their mean. Returns it for both layers."""
    if rows == len(factors):
        return factors, factors
    size = len(factors) // model.module.config.num_attention_heads
    heads = factors.reshape(rows // size, -1, size)
    mean = heads.mean(1, keepdim=True)
    return mean.expand_as(heads).flatten(), mean.flatten()
