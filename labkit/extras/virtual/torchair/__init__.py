"""torchair on the virtual NPU: a model given to its back end runs eagerly, with no graph."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from labkit.errors import NoSuchModelError
from labkit.extras.virtual.torchair.configs.compiler_config import CompilerConfig
from labkit.extras.virtual.torchair.core.utils import logger
from labkit.extras.virtual.torchair.experimental import inference

__all__ = ["CompilerConfig", "get_npu_backend", "inference", "logger", "register_back_ends"]
_BACK_ENDS = ("npu", "npugraph_ex")


def get_npu_backend(*, compiler_config: CompilerConfig | None = None, **_: Any) -> str:
    """Return what to pass to torch.compile as its back end."""
    return "npu"


def register_back_ends() -> None:
    """Make torch.compile hand back unchanged what it is given for one of the NPU's back ends."""
    torch_compile: Callable[..., Any] = torch.compile

    @wraps(torch_compile)
    def compile(model: Any = None, **options: Any) -> Any:
        if options.get("backend") not in _BACK_ENDS:
            return torch_compile(model, **options)
        warnings.warn(
            "The virtual NPU builds no graph: this runs eagerly, and may not compile on a device.",
            stacklevel=2,
        )
        return (lambda function: function) if model is None else model

    torch.compile = compile


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torchair.{name}")
