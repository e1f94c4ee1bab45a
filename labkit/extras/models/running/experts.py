"""Routed experts as separate layers, under the names that checkpoints and exporters use."""

from typing import Any

import torch
from torch import Tensor, nn

from labkit.extras.fused.experts import Grouped

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Experts(nn.Module):
    """Stands for a transformers module that holds all experts in two 3-D parameters."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.count, hidden, inner = fused.down_proj.shape
        self.activate = fused._apply_gate
        self.grouped: dict[str, Grouped] = {}  # projections that run as one call
        sizes = dict(zip(PROJECTIONS, [(hidden, inner)] * 2 + [(inner, hidden)], strict=True))
        for number in range(self.count):
            layers = {name: nn.Linear(*size, False, "meta") for name, size in sizes.items()}
            self.add_module(str(number), nn.ModuleDict(layers))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        owners = top_k_index.flatten()
        order, counts = owners.argsort(stable=True), owners.bincount(minlength=self.count)
        tokens = order // top_k_index.shape[-1]
        x = hidden_states[tokens]
        gate_up = torch.cat([self._project(name, x, counts) for name in PROJECTIONS[:2]], -1)
        y = self._project("down_proj", self.activate(gate_up), counts)
        weighted = y * top_k_weights.flatten()[order, None]
        return torch.zeros_like(hidden_states).index_add(0, tokens, weighted)

    def _project(self, name: str, x: Tensor, counts: Tensor) -> Tensor:
        if name in self.grouped:
            return self.grouped[name](x, counts)
        parts = enumerate(x.split(counts.tolist()))
        return torch.cat(
            [self.get_submodule(f"{n}.{name}")(rows) for n, rows in parts if len(rows)]
        )


def separate_experts(model: nn.Module) -> None:
    """Other forms, such as those with biases, stay as they are, and so in float."""
    for name, module in list(model.named_modules()):
        shapes = {key: p.dim() for key, p in module.named_parameters()}
        if (
            hasattr(module, "_apply_gate")
            and shapes == {"gate_up_proj": 3, "down_proj": 3}
            and getattr(module, "is_concatenated", True)
            and not getattr(module, "is_transposed", False)
        ):
            model.set_submodule(name, Experts(module))


def experts_of(module: nn.Module, prefix: str) -> dict[str, Experts]:
    found = module.get_submodule(prefix).named_modules(prefix=prefix)
    return {name: experts for name, experts in found if isinstance(experts, Experts)}
