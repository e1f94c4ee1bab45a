"""Float operators of torch_npu in plain torch: references, and not the chip's bits."""

from collections.abc import Callable
from typing import Any


def references() -> dict[str, Callable[..., Any]]:
    """Return the float operators by their names in torch_npu. Each takes device tensors."""
    return {}
