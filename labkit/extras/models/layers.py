"""Find a model's linear layers, and watch or replace them without changing the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

Watcher = Callable[[str, Tensor, Tensor], None]  # (name, input, output)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def weight_of(module: Any) -> Tensor:
    """[N, K] on the CPU. Conv1D stores [K, N]."""
    weight = module.weight.detach().cpu()
    return weight.T if _is_conv1d(module) else weight


def shape_of(module: Any) -> tuple[int, ...]:
    """[N, K], also of a layer whose weight is not loaded."""
    return tuple(module.weight.shape[:: -1 if _is_conv1d(module) else 1])


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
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
    def hook(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs[0].numel():  # an expert may get no tokens
            watcher(name, inputs[0], output)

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


def _is_conv1d(module: Any) -> bool:
    weight = getattr(module, "weight", None) if type(module).__name__ == "Conv1D" else None
    return isinstance(weight, Tensor) and weight.dim() == 2
