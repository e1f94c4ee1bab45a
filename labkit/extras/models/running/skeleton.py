"""Make a model's modules without weights, and find each parameter among the stored tensors."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from labkit.extras.models.running.experts import separate_experts
from labkit.files.readers import Shelf

_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.weight")
# Mixtral and MiniMax store these names, which transformers changes as it loads.
_RESPELT = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def built(make: Callable[[], Any]) -> Any:
    """make(), with its parameters on the meta device. Buffers, which it computes, stay real."""

    def on_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:  # torch's stub says None
        return parameter if parameter.is_meta else _empty(parameter)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return _ready(make())


def copied(model: nn.Module) -> Any:
    return _ready(copy.deepcopy(model, {id(p): _empty(p) for p in model.parameters()}))


def spellings(name: str, module: Any) -> list[str]:
    """The names that a tensor or layer of this model may be stored under."""
    respelt = name
    for ours, theirs in _RESPELT.items():
        respelt = respelt.replace(ours, theirs)
    return [name, name.removeprefix(f"{getattr(module, 'base_model_prefix', '')}."), respelt]


def bind(module: Any, stored: Shelf) -> tuple[Shelf, list[str]]:
    """A reader for each parameter, and the names of those that have none. Loads the buffers."""
    whole = lru_cache(2)(lambda name: stored[name]())  # the two 3-D parameters being cut up

    def find(name: str) -> Callable[[], Tensor] | None:
        if key := next((key for key in spellings(name, module) if key in stored), None):
            return stored[key]
        if part := _EXPERT.fullmatch(name):
            fused = f"{part[1]}.{'down_proj' if part[3] == 'down' else 'gate_up_proj'}"
            if fused in stored:
                return partial(_of_expert, partial(whole, fused), int(part[2]), part[3])
        return None

    tied: dict[int, list[str]] = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        tied[id(parameter)].append(name)
    weights: Shelf = {}
    for names in tied.values():
        if read := next(filter(None, map(find, names)), None):
            weights |= dict.fromkeys(names, read)
    for name, buffer in module.named_buffers():
        if (read := find(name)) and (tensor := read()).shape == buffer.shape:
            buffer.copy_(tensor)  # such as a router's bias
    return weights, [names[0] for names in tied.values() if names[0] not in weights]


def _of_expert(whole: Callable[[], Tensor], number: int, kind: str) -> Tensor:
    return whole()[number] if kind == "down" else whole()[number].chunk(2)[kind == "up"]


def _empty(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=False)


def _ready(model: Any) -> Any:
    separate_experts(model)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            wide = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, buffer.to("cpu", wide))
    return model.eval()
