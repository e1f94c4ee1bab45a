"""pypto.frontend: run a kernel's Python as it stands, on the tensors of the virtual NPU."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.nn.functional import pad

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import E2M1
from labkit.ascend.layouts import NZ_ROW_BYTES, NZ_ROWS, PLAIN, format_of
from labkit.errors import NoSuchModelError
from labkit.extras.virtual.machine import RefusalError, machine
from labkit.extras.virtual.pypto.enums import (
    ON_A_DEVICE,
    DataType,
    StatusType,
    TileOpFormat,
    data_type,
    require,
    torch_dtype,
)
from labkit.extras.virtual.pypto.scope import check_options, nested
from labkit.extras.virtual.pypto.tensors import Tensor, holding
from labkit.extras.virtual.tensor import common_device, on_host
from labkit.torch_defaults import standard_defaults


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Make a function a kernel, which takes tensors on the NPU and writes into some of them."""
    if func is None:
        return partial(jit, **options)
    kernel, signature = func, inspect.signature(func, eval_str=True)
    declared: dict[str, Any] = {
        name: Tensor() if parameter.annotation is Tensor else parameter.annotation
        for name, parameter in signature.parameters.items()
        if parameter.annotation is Tensor or isinstance(parameter.annotation, Tensor)
    }

    @wraps(kernel)
    def launch(*args: Any, **kwargs: Any) -> None:
        check_options(options)
        require(machine.chip.family != "310P", "PyPTO does not run on 310P. Use A2, A3 or 950.")
        call = signature.bind(*args, **kwargs)
        tensors = {name: v for name, v in call.arguments.items() if isinstance(v, torch.Tensor)}
        require(
            tensors and tensors.keys() == declared.keys(),
            f"{kernel.__name__} got torch tensors for {list(tensors)}, but its pypto.Tensor "
            f"parameters are {list(declared)}. These must be the same, and at least one.",
        )
        device = common_device(kernel.__name__, list(tensors.values()))
        hosts = {name: on_host(tensor).detach() for name, tensor in tensors.items()}
        for name, host in hosts.items():
            _check_argument(f"{kernel.__name__}: {name}", host, declared[name])

        def work() -> None:
            if machine.recording is not None:
                return  # a graph's capture needs no shapes from a kernel, which returns nothing
            with nested(device=device), standard_defaults():
                call.arguments.update(
                    {name: _inside(hosts[name], declared[name]) for name in hosts}
                )
                result = kernel(*call.args, **call.kwargs)
            require(result is None, f"{kernel.__name__} returns a value. Write to an argument.")

        machine.launch(kernel.__name__, work, list(hosts.values()), list(hosts.values()))

    return launch


def _layout(host: torch.Tensor) -> TileOpFormat:
    return TileOpFormat.TILEOP_ND if format_of(host) in PLAIN else TileOpFormat.TILEOP_NZ


def _check_argument(name: str, host: torch.Tensor, declared: Tensor) -> None:
    require(host.is_contiguous(), f"{name} is not contiguous. Pass .contiguous().")
    if declared.explicit_dtype is not None:
        is_right = torch_dtype(declared.dtype) == host.dtype
        require(is_right, f"{name} is {host.dtype}, but is declared as {declared.dtype.name}.")
    if declared.explicit_format not in (None, _layout(host)):
        if host.dtype == torch.uint8:  # PyPTO then trusts that the caller has tiled the bytes
            raise NoSuchModelError("NZ bytes that were arranged by hand", ON_A_DEVICE)
        raise RefusalError(
            f"{name} is {_layout(host).name}, but is declared {declared.format.name}."
        )
    shape = list(host.shape)
    if declared.dtype is DataType.DT_FP4_E2M1:
        shape[-1] *= 2
    sizes = [size for size in declared.shape if size is not ...]
    is_open = not sizes or not all(isinstance(size, int) for size in declared.shape)
    fits = len(shape) >= len(sizes) if is_open else len(shape) == len(sizes)
    differs = any(isinstance(s, int) and s != given for s, given in zip(sizes, shape, strict=False))
    require(fits and not differs, f"{name} has shape {shape}, but is declared {declared.shape}.")


def _inside(host: torch.Tensor, declared: Tensor) -> Tensor:
    """Return an argument as the kernel sees it: FP4 unpacked, and NZ with its padding of zeros."""
    dtype, layout = declared.explicit_dtype or data_type(host.dtype), _layout(host)
    values = host
    if layout is TileOpFormat.TILEOP_NZ:
        rows, row_bytes = host.shape[-2], host.shape[-1] * host.itemsize
        padding = (0, -row_bytes % NZ_ROW_BYTES, 0, -rows % NZ_ROWS)
        values = pad(host.view(torch.uint8), padding).view(host.dtype)
    if dtype is DataType.DT_FP4_E2M1:
        values = unpack_nibbles(values, E2M1)
    tensor = holding(values, values.shape, dtype, layout)
    tensor.is_argument, tensor.is_copy = True, values is not host
    return tensor


def function(func: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a function that kernels call. In an eager run it is an ordinary one."""
    return func


def dynamic(name: str) -> StatusType:
    """Stand for any size in an annotation. A kernel reads the size from its tensor's shape."""
    return StatusType.DYNAMIC


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"pypto.frontend.{name}", ON_A_DEVICE)
