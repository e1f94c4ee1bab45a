"""Run a stage as the server would: with quantized layers, grouped experts and an int8 KV cache."""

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
from labkit.errors import LabError
from labkit.extras.fused.experts import grouped
from labkit.extras.models.layers import PROJECTIONS, experts_of, swapped
from labkit.extras.models.model import Model
from labkit.quant.loaded_linear import LoadedLinear

CACHE_NOTE = "Every token reads the int8 KV cache, as in decoding. A prefill reads floats."
# Takes "k" or "v" and states [1, heads, T, size], and returns what attention is to read.
Change = Callable[[str, Tensor], Tensor]
UNGROUPED = (
    "Routed experts ran as separate matmuls, since no npu_grouped_matmul is modelled for their "
    "scheme, shape or module on this chip."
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
    model: Model, stage: str, layers: Mapping[str, LoadedLinear], cache: Int8Cache | None
) -> Iterator[list[str]]:
    """Run the stage with these layers and cache. Yield notes on where the server differs."""
    modules = experts_of(model.module, stage)
    separate = {name for name in layers if model.architecture.kind_of(name) == "routed expert"}
    try:
        for prefix, experts in modules.items():
            for projection in PROJECTIONS:
                names = [f"{prefix}.{number}.{projection}" for number in range(experts.count)]
                if separate.issuperset(names) and (call := grouped([layers[n] for n in names])):
                    experts.grouped[projection] = call
                    separate -= set(names)
        calls = {name: partial(_call, layer) for name, layer in layers.items()}
        with swapped(model.layers, calls), changing_cache(cache):
            yield [UNGROUPED] if separate else []
    finally:
        for experts in modules.values():
            experts.grouped.clear()


def _call(layer: LoadedLinear, x: Tensor) -> Tensor:
    """Run a layer, even on the empty input of an expert that got no tokens."""
    return layer(x) if x.numel() else x.new_zeros(*x.shape[:-1], layer.layer.shape[0])


def has_cache(model: Model, stage: str) -> bool:
    """Return whether the stage is one block of plain attention, and not latent or linear."""
    return sum(name.endswith(f".{model.architecture.keys}") for name in model.layers_of(stage)) == 1


@contextmanager
def changing_cache(change: Change | None) -> Iterator[None]:
    """Pass keys and values through `change`, after the rotary embedding as a server does."""
    if change is None:
        yield
        return
    with _Attention(change) as attention:
        yield
    if not attention.calls:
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
            args = query, self.change("k", key), self.change("v", value), *rest
        return func(*args, **kwargs or {})
