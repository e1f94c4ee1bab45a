"""Importing this sends a CUDA script's tensors and calls to the NPU, until the process ends."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import DeviceContext, _device_constructors

from labkit.extras.virtual.torch_npu import npu

_TAKE_A_DEVICE = {
    torch: """
        Generator empty_like full_like get_autocast_dtype get_device_module is_autocast_enabled load
        normal ones_like rand_like randint_like randn_like set_autocast_dtype set_default_device
        zeros_like
    """,
    torch.Tensor: "new_empty new_empty_strided new_full new_ones new_tensor new_zeros to",
    torch.nn.Module: "to to_empty",
    torch.amp: "custom_bwd custom_fwd",
    torch.amp.GradScaler: "__init__",
    torch.autocast: "__init__",
    DeviceContext: "__init__",
}


def _renamed(value: Any) -> Any:
    if isinstance(value, torch.device) and value.type == "cuda":
        return torch.device("npu", value.index)
    if isinstance(value, str) and value.partition(":")[0] == "cuda":
        return value.replace("cuda", "npu")
    return value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def on_the_npu(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_renamed, args), **{k: _renamed(v) for k, v in kwargs.items()})

    return on_the_npu


def _redirected_class(base: type) -> type:
    """Return a stand-in that is still a type, for annotations and isinstance."""
    members = {
        "__call__": lambda _, *args, **kwargs: _redirected(base)(*args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, base),
    }
    return type("Redirected", (type,), members)(base.__name__, (), {})


def _transfer() -> None:
    # torch caches this set, so `with torch.device(...)` goes on knowing the functions inside.
    factories = [f.__name__ for f in _device_constructors() if f.__name__ in vars(torch)]
    targets = [(owner, name) for owner, names in _TAKE_A_DEVICE.items() for name in names.split()]
    targets += [(torch, name) for name in factories]
    for owner, name in targets:
        original = getattr(owner, name)
        redirect = _redirected_class if isinstance(original, type) else _redirected
        setattr(owner, name, redirect(original))
        if operation := _find_builtin(original):  # for torch.jit.script
            _register_builtin(getattr(owner, name), operation)
    lazy: Any = vars(torch.nn.parameter)["UninitializedTensorMixin"]
    lazy._allowed_methods.append(torch.Tensor.to)
    for name, value in vars(npu).items():
        if name in torch.cuda.__all__ and callable(value):
            setattr(torch.cuda, name, value if isinstance(value, type) else _redirected(value))
    vars(torch.cuda).update(CUDAGraph=npu.NPUGraph)
    for name in ("autocast", "GradScaler", "custom_fwd", "custom_bwd"):
        setattr(torch.cuda.amp, name, getattr(npu.amp, name))
    for owner, name in ((torch.Tensor, "{}"), (torch.Tensor, "is_{}"), (torch.nn.Module, "{}")):
        member = getattr(owner, name.format("npu"))
        setattr(owner, name.format("cuda"), _redirected(member) if callable(member) else member)


if hasattr(torch, "npu"):  # not for a tool that imports every file of labkit
    _transfer()
