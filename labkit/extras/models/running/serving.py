"""Run a stage with quantized layers in place of its float ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from labkit.extras.fused.experts import grouped
from labkit.extras.models.layers import swapped
from labkit.extras.models.running.attention import Int8Cache, changing_cache
from labkit.extras.models.running.experts import PROJECTIONS, experts_of
from labkit.extras.models.running.model import Model
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.server_rules import kind_of

UNGROUPED = (
    "Routed experts ran as separate matmuls, since no npu_grouped_matmul is modelled for their "
    "scheme, shape or module on this chip."
)


@contextmanager
def serving(
    model: Model, stage: str, layers: Mapping[str, LoadedLinear], cache: Int8Cache | None
) -> Iterator[list[str]]:
    """Yields notes on where that departs from the server."""
    modules = experts_of(model.module, stage)
    separate = {name for name in layers if kind_of(name) == "routed expert"}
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
    """An expert may get no tokens."""
    return layer(x) if x.numel() else x.new_zeros(*x.shape[:-1], layer.layer.shape[0])
