"""Find a model's linear layers, and watch or replace them without changing the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from labkit.errors import LabError

Watcher = Callable[[str, Tensor, Tensor], None]  # (name, input, output)


def linear_layers(model: Any) -> dict[str, Any]:
    """Every nn.Linear and GPT-2 Conv1D but the output head."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    found = {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) and module is not head
    }
    if not found:
        raise LabError("The model has no nn.Linear or Conv1D layers to quantize.")
    return found


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _is_conv1d(module)


def weight_of(module: Any) -> Tensor:
    """[N, K] on the CPU. Conv1D stores [K, N]."""
    weight = module.weight.detach().cpu()
    return weight.T if _is_conv1d(module) else weight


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
    modules: Mapping[str, nn.Module], layers: Mapping[str, Callable[[Tensor], Tensor]]
) -> Iterator[None]:
    """Run `layers` in place of the modules of the same names. The weights are never touched."""

    def forward(layer: Callable[[Tensor], Tensor], original: Any, x: Tensor) -> Tensor:
        return layer(x) if x.numel() else original(x)

    own = {name: vars(modules[name]).get("forward") for name in layers}
    try:
        for name, layer in layers.items():
            vars(modules[name])["forward"] = partial(forward, layer, modules[name].forward)
        yield
    finally:
        for name, before in own.items():
            vars(modules[name]).pop("forward", None)
            if before is not None:  # accelerate sets its own
                vars(modules[name])["forward"] = before


def _is_conv1d(module: Any) -> bool:
    weight = getattr(module, "weight", None) if type(module).__name__ == "Conv1D" else None
    return isinstance(weight, Tensor) and weight.dim() == 2
