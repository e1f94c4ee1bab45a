"""Run a stage as the server would: with quantized layers, fused experts and an int8 KV cache."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.rounding import encode
from labkit.errors import ContractError, LabError, NotModelledError
from labkit.extras.checkpoints.experts import PROJECTIONS, Expert, Mlp, is_swiglu, load_experts
from labkit.extras.models.layers import Experts, experts_of, shape_of, swapped
from labkit.extras.models.model import Model
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.transforms.base import UNCHANGED

CACHE_NOTE = "Every token reads the int8 KV cache, as in decoding. A prefill reads floats."
# Takes "k" or "v" and states [1, heads, T, size] on the CPU, and returns what attention reads.
Change = Callable[[str, Tensor], Tensor]
UNGROUPED = (
    "Routed experts ran as separate matmuls: for their scheme, shape, transform or module, the "
    "server's fused calls are refused or not modelled on this chip."
)
UNFUSED = (
    "The routed experts' activation is no plain SwiGLU, so it ran between two grouped matmuls. "
    "The server fuses some such activations, which is not modelled."
)


@dataclass(frozen=True, eq=False)
class Int8Cache:
    """C8, as vllm-ascend's AscendC8AttentionBackendImpl applies it while it decodes.

    It adds the offset on the way in, and does not take it off on the way out.
    """

    scales: dict[str, Tensor]  # of "k" and "v", each [heads x size]
    offsets: dict[str, Tensor]
    dtype: torch.dtype

    def __call__(self, kind: str, states: Tensor) -> Tensor:
        scale, offset = (self._spread(part[kind], states) for part in (self.scales, self.offsets))
        codes = encode((states.to(self.dtype) * scale.reciprocal() + offset).float(), INT8)
        return (codes.to(self.dtype) * scale).to(states.dtype)

    def _spread(self, channels: Tensor, states: Tensor) -> Tensor:
        """Lay channels out by head, as transformers may repeat each for the queries sharing it."""
        if channels.numel() == 1:
            return channels.to(self.dtype)
        heads = channels.to(self.dtype).reshape(-1, 1, states.shape[-1])
        return heads.repeat_interleave(states.shape[1] // len(heads), 0)


@contextmanager
def serving(
    model: Model,
    stage: str,
    layers: Mapping[str, LoadedLinear],
    cache: Int8Cache | None,
    scale_biases: Mapping[str, Tensor] | None = None,
) -> Iterator[list[str]]:
    """Run the stage with these layers and cache. Yield notes on where the server differs.

    `scale_biases` are those that an export stores for its W4A8 experts, by layer.
    """
    modules, notes = experts_of(model.module, stage), []
    separate = {name for name in layers if model.architecture.kind_of(name) == "routed expert"}
    try:
        for prefix, experts in modules.items():
            names = [[f"{prefix}.{n}.{p}" for p in PROJECTIONS] for n in range(experts.count)]
            experts.served = _served(experts, names, layers, scale_biases or {})
            if experts.served:
                separate.difference_update(*names)
                if not is_swiglu(experts.activate, 2 * shape_of(model.layers[names[0][0]])[0]):
                    notes.append(UNFUSED)
        if separate:
            notes.append(UNGROUPED)
        calls = {name: partial(_call, layer) for name, layer in layers.items()}
        with swapped(model.layers, calls), changing_cache(model, stage, cache):
            yield notes
    finally:
        for experts in modules.values():
            experts.served = None


def _served(
    module: Experts,
    names: list[list[str]],
    layers: Mapping[str, LoadedLinear],
    scale_biases: Mapping[str, Tensor],
) -> Mlp | None:
    """Return the server's calls for the experts of these names, or None if none can run."""
    if not all(n in layers and layers[n].transform is UNCHANGED for own in names for n in own):
        return None
    experts = [
        Expert([layers[name].layer for name in own], [scale_biases.get(name) for name in own])
        for own in names
    ]
    first = layers[names[0][0]]
    try:
        return load_experts(experts, first.backend, first.placement, module.activate)
    except (ContractError, NotModelledError):
        return None


def _call(layer: LoadedLinear, x: Tensor) -> Tensor:
    """Run a layer, even on the empty input of an expert that got no tokens."""
    return layer(x) if x.numel() else x.new_zeros(*x.shape[:-1], layer.layer.shape[0])


def has_cache(model: Model, stage: str) -> bool:
    """Return whether the stage is one block of plain attention, and not latent or linear."""
    return sum(name.endswith(f".{model.architecture.keys}") for name in model.layers_of(stage)) == 1


@contextmanager
def changing_cache(model: Model, stage: str, change: Change | None) -> Iterator[None]:
    """Pass keys and values through `change`, after the rotary embedding as a server does."""
    if change is None:
        yield
        return
    block, runs = model.module.get_submodule(stage), []  # a rank may have no window to run
    with (
        _Attention(change) as attention,
        block.register_forward_pre_hook(lambda *_: runs.append(stage)),
    ):
        yield
    if runs and not attention.calls:
        raise LabError(
            "The int8 KV cache is modelled only for attention that runs through "
            'scaled_dot_product_attention. Load the model with attn_implementation="sdpa" '
            "if it has that, or turn kv_cache off."
        )


class _Attention(TorchFunctionMode):
    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change, self.calls = change, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.calls += 1
            query, key, value, *rest = args
            key, value = self.change("k", key.cpu()), self.change("v", value.cpu())
            args = query, key.to(query.device), value.to(query.device), *rest
        return func(*args, **kwargs or {})
