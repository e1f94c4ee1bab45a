"""Float operators of torch_npu in plain torch: references, and not the chip's bits."""

from collections.abc import Callable
from functools import cache
from typing import Any

from labkit.extras.virtual.references import (
    activations,
    fusion_attention,
    gating,
    infer_attention,
    kv_cache,
    norms,
    rotary,
    routing,
)

_MODULES = (
    activations,
    fusion_attention,
    gating,
    infer_attention,
    kv_cache,
    norms,
    rotary,
    routing,
)


@cache
def references() -> dict[str, Callable[..., Any]]:
    """Return the float operators by their names in torch_npu. Each takes device tensors."""
    return {
        name: function
        for module in _MODULES
        for name, function in vars(module).items()
        if name.startswith(("npu_", "_npu_"))
    }
