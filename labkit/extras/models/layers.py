"""Find a model's linear layers and experts, and watch or replace them without changing it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from labkit.extras.checkpoints.experts import PROJECTIONS, Mlp

Watcher = Callable[[str, Tensor, Tensor], None]  # (name, input, output)


def is_linear(module: nn.Module) -> bool:
    """Return whether the module is an nn.Linear, or transformers' Conv1D."""
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def is_grouped(module: nn.Module) -> bool:
    """Return whether a linear layer multiplies each group of its inputs by rows of its own."""
    return hasattr(module, "n_groups")  # as DeepSeek V4's wo_a does


def weight_of(module: Any) -> Tensor:
    """Return a linear layer's weight [N, K] on the CPU. Conv1D stores [K, N]."""
    weight = module.weight.detach().cpu()
    return weight.T if _is_conv1d(module) else weight


def bias_of(module: Any) -> Tensor | None:
    """Return a layer's or a norm's bias on the CPU, if it has one."""
    bias = getattr(module, "bias", None)
    return None if bias is None else bias.cpu()


def shape_of(module: Any) -> tuple[int, ...]:
    """Return a linear layer's [N, K], even if its weight is not loaded."""
    return tuple(module.weight.shape[:: -1 if _is_conv1d(module) else 1])


def _is_conv1d(module: Any) -> bool:
    weight = getattr(module, "weight", None) if type(module).__name__ == "Conv1D" else None
    return isinstance(weight, Tensor) and weight.dim() == 2


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards each module back in its own."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        model.train(modes[model])  # some modules act on it, as LoRA layers that merge do
        for module, training in modes.items():
            module.training = training


@contextmanager
def watching(modules: Mapping[str, nn.Module], watcher: Watcher) -> Iterator[None]:
    """Call `watcher` with each input and output of these modules, on the CPU."""

    def hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs[0].numel():  # an expert may get no tokens
            watcher(name, inputs[0].cpu(), output.cpu())

    with ExitStack() as stack:
        for name, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, name)))
        yield


@contextmanager
def swapped(
    modules: Mapping[str, nn.Module], calls: Mapping[str, Callable[..., Any]]
) -> Iterator[None]:
    """Run `calls` in place of the modules of the same names. The weights are never touched."""
    own = {name: vars(modules[name]).get("forward") for name in calls}
    try:
        for name, call in calls.items():
            vars(modules[name])["forward"] = call
        yield
    finally:
        for name, before in own.items():
            vars(modules[name]).pop("forward", None)
            if before is not None:  # accelerate sets its own
                vars(modules[name])["forward"] = before


class Experts(nn.Module):
    """Stands for a transformers module that holds all experts in two 3-D parameters."""

    def __init__(self, fused: Any) -> None:
        super().__init__()
        self.count, hidden, inner = fused.down_proj.shape
        self.activate = fused._apply_gate
        self.served: Mlp | None = None  # the server's calls, which run in place of the layers
        sizes = dict(zip(PROJECTIONS, [(hidden, inner)] * 2 + [(inner, hidden)], strict=True))
        for number in range(self.count):
            layers = {
                name: nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()
            }
            self.add_module(str(number), nn.ModuleDict(layers))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        owners = top_k_index.flatten()
        order, counts = owners.argsort(stable=True), owners.bincount(minlength=self.count)
        tokens = order // top_k_index.shape[-1]
        x = hidden_states[tokens]
        y = (self.served or self._by_layers)(x, counts.cpu()).to(x.device)
        weighted = y * top_k_weights.flatten()[order, None]
        return torch.zeros_like(hidden_states).index_add(0, tokens, weighted)

    def _by_layers(self, x: Tensor, counts: Tensor) -> Tensor:
        gate_up = torch.cat([self._project(name, x, counts) for name in PROJECTIONS[:2]], -1)
        return self._project("down_proj", self.activate(gate_up), counts)

    def _project(self, name: str, x: Tensor, counts: Tensor) -> Tensor:
        parts = enumerate(x.split(counts.tolist()))
        return torch.cat(
            [self.get_submodule(f"{n}.{name}")(rows) for n, rows in parts if len(rows)]
        )


def separate_experts(model: nn.Module) -> None:
    """Put `Experts` in place of each fused module. Other forms, as with biases, stay in float."""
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
    """Return the `Experts` modules under `prefix`, by name."""
    found = module.get_submodule(prefix).named_modules(prefix=prefix)
    return {name: experts for name, experts in found if isinstance(experts, Experts)}
