"""What torch lets only compiled code give a device: storages, pinning, generators, a current one.

The first three are the host's own, with a mark that says what they stand for.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.jit._builtins import _register_builtin
from torch.utils import _device, backend_registration

from labkit.extras.virtual.machine import RefusalError, machine

_HostGenerator: Any = torch.Generator
_HostStorage: Any = torch._C.StorageBase
_FACTORIES = """
    arange empty empty_like empty_strided eye full full_like linspace ones ones_like rand rand_like
    randint randint_like randn randn_like randperm tensor zeros zeros_like
"""
_FACTORY_METHODS = "new_empty new_full new_ones new_zeros"


def register_host_objects() -> None:
    """Make `storage.npu()`, `torch.load` onto the device, pinning and `Generator("npu")` work."""
    storage: Any = UntypedStorage
    storage.__new__ = staticmethod(_new_storage)
    storage.device = property(_storage_device)
    backend_registration._generate_storage_methods_for_privateuse1_backend("npu")

    tensor: Any = Tensor
    tensor.pin_memory, tensor.is_pinned = _pin_memory, _is_pinned
    _device._device_constructors()  # `with torch.device(...)` must remember the unwrapped ones
    for name in _FACTORIES.split():
        setattr(torch, name, _pinning(getattr(torch, name)))
        _register_builtin(getattr(torch, name), f"aten::{name}")  # for torch.jit.script
    for name in _FACTORY_METHODS.split():
        setattr(Tensor, name, _pinning(getattr(Tensor, name)))

    # These ask the device guard which NPU is current, and one written in Python always says 0.
    for name in ("tensor", "as_tensor", "asarray"):
        setattr(torch, name, _on_the_current_npu(getattr(torch, name), is_factory=True))
        _register_builtin(getattr(torch, name), f"aten::{name}")
    for name in ("to", "new_tensor"):
        setattr(Tensor, name, _on_the_current_npu(getattr(Tensor, name)))
    lazy: Any = torch.nn.UninitializedParameter
    lazy._allowed_methods.append(tensor.to)

    torch.Generator = Generator  # type: ignore[misc]


def _npu_named(device: Any) -> torch.device | None:
    """Return the NPU that a `device` argument names, with its index, or None for another kind."""
    if device is None or torch.device(device).type != "npu":
        return None
    return torch.device("npu", machine.index(torch.device(device).index))


def _on_the_current_npu(
    function: Callable[..., Tensor], is_factory: bool = False
) -> Callable[..., Tensor]:
    def indexed(value: Any) -> Any:
        is_bare = isinstance(value, str | torch.device) and str(value) == "npu"
        return torch.device("npu", machine.device) if is_bare else value

    @wraps(function)
    def call(*args: Any, **options: Any) -> Tensor:
        if machine.device == 0:
            return function(*args, **options)
        if is_factory and options.get("device") is None:
            default = torch.empty(0).device  # as `with torch.device(...)` has set it
            options["device"] = default if default.type == "npu" else None
        return function(*map(indexed, args), **{key: indexed(options[key]) for key in options})

    return call


def _new_storage(cls: type, *args: Any, **options: Any) -> Any:
    npu = _npu_named(options.get("device"))
    if npu is None:
        return _HostStorage.__new__(cls, *args, **options)
    storage = _HostStorage.__new__(cls, *args)
    storage.labkit_device = npu
    return storage


def _storage_device(storage: UntypedStorage) -> torch.device:
    return getattr(storage, "labkit_device", None) or _HostStorage.device.__get__(storage)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "labkit_pinned")


def _pin_memory(tensor: Tensor, device: Any = None) -> Tensor:
    return tensor if _is_pinned(tensor) else _mark_pinned(tensor.clone())


def _mark_pinned(tensor: Any) -> Tensor:
    if not tensor.is_cpu:
        raise RefusalError(f"Only CPU tensors can be pinned, and this one is on {tensor.device}.")
    tensor.untyped_storage().labkit_pinned = True
    return tensor


def _pinning(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **options: Any) -> Tensor:
        tensor = factory(*args, **options)
        return _mark_pinned(tensor) if pin_memory else tensor

    return make


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Draws the CPU's random numbers for an NPU. For another device it is torch's own."""

    device: Any = None  # hides the read-only one

    def __new__(cls, device: Any = "cpu") -> Any:
        npu = _npu_named(device)
        if npu is None:
            return _HostGenerator(device)
        generator = super().__new__(cls)
        generator.device = npu
        return generator

    def __reduce__(self) -> Any:
        return Generator, (self.device,), super().__reduce__()[2]
