"""Make "npu" a device of torch. It cannot be undone, so it is done once."""

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from labkit.errors import LabError
from labkit.extras.virtual.autocast import register_autocast
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.tensor import DeviceTensor, on_host
from labkit.extras.virtual.torch_npu import npu

_SET_UP = "_setup_privateuseone_for_python_backend"


@cache
def register_device() -> list[torch.library.Library]:
    """Return the libraries of kernels, which last only while the cache holds them."""
    if not hasattr(backend_registration, _SET_UP):
        raise LabError(
            f"torch {torch.__version__} is too old for the virtual NPU: it cannot add a device "
            "from Python. Install torch 2.13. In a clone that uses the host's torch, delete .venv "
            "and run `LABKIT_ROUTE=venv ./lab`. Or call the operators on labkit.backend()."
        )
    getattr(backend_registration, _SET_UP)("npu", backend_module=npu)
    # Every other operation starts from a tensor that one of these has made.
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.load = _load_through_the_host(torch.load)
    Module._apply = _keeping_parameters(Module._apply)  # type: ignore[method-assign]
    return [library, *register_autocast()]


def _empty(size: Any, *, device: torch.device, **options: Any) -> Tensor:
    return DeviceTensor(torch.empty(size, device="cpu", **options), machine.index(device.index))


def _empty_strided(size: Any, stride: Any, *, device: torch.device, **options: Any) -> Tensor:
    host = torch.empty_strided(size, stride, device="cpu", **options)
    return DeviceTensor(host, machine.index(device.index))


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Reached by torch.tensor(..., device="npu"), which passes over the subclass."""
    machine.wait("A copy to or from the host")
    on_host(target).copy_(on_host(source))
    return target


def _load_through_the_host(load: Any) -> Any:
    """torch.load moves bare storages, and the virtual device has none."""

    @wraps(load)
    def load_to(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not str(map_location).startswith("npu"):
            return load(f, map_location, *args, **kwargs)
        loaded = load(f, "cpu", *args, **kwargs)
        return tree_map_only(Tensor, lambda tensor: tensor.to(map_location), loaded)

    return load_to


def _keeping_parameters(apply: Any) -> Any:
    """On a device a parameter stays the same object, which ties and optimizers rely on.

    torch makes a new one when the type changes, as it does between Tensor and DeviceTensor.
    """

    @wraps(apply)
    def apply_in_place(module: Module, *args: Any, **kwargs: Any) -> Module:
        before: dict[str, Any] = dict(module._parameters)
        apply(module, *args, **kwargs)
        for name, old in before.items():
            new: Any = module._parameters[name]
            if new is not old and {old.device.type, new.device.type} == {"cpu", "npu"}:
                _exchange(old, new)
                module._parameters[name] = old
        return module

    return apply_in_place


def _exchange(old: Tensor, new: Tensor) -> None:
    """Swap their contents. torch.utils.swap_tensors refuses while an earlier output is alive."""
    own = {name: value for name, value in vars(old).items() if name not in ("host", "_is_param")}
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = own | vars(new), vars(old)
    torch._C._swap_tensor_impl(old, new)
