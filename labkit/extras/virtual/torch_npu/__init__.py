"""torch_npu on the virtual NPU. Every result is modelled."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from labkit.ascend import dtypes
from labkit.ascend.layouts import PLAIN, AclFormat, format_of, tagged
from labkit.ascend.ops import operators
from labkit.errors import NoSuchModelError, NotModelledError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.references import references
from labkit.extras.virtual.tensor import common_device, launch, on_host
from labkit.extras.virtual.torch_npu import _C, npu, profiler
from labkit.extras.virtual.torch_npu.names import ATB_OPERATORS, NPU_OPERATORS

__all__ = [
    "_C",
    "get_npu_format",
    "npu",
    "npu_dtype_cast",
    "npu_format_cast",
    "npu_format_cast_",
    "profiler",
]
__version__ = "2.14.0+labkit.virtual"  # the release whose schemas the operators have
labkit_virtual = True
# The wheel's dtypes are numbers: 256 plus CANN's.
float32, float16, int8, int32, uint8, int64, bfloat16 = 256, 257, 258, 259, 260, 265, 283
float8_e5m2, float8_e4m3fn = 291, 292
int4 = dtypes.NPU_INT4
hifloat8 = dtypes.HIFLOAT8
float8_e8m0fnu = dtypes.FLOAT8_E8M0
float4_e2m1fn_x2 = dtypes.FLOAT4_E2M1
float4_e1m2fn_x2 = dtypes.FLOAT4_E1M2
Format = AclFormat


class _PassGradient(torch.autograd.Function):
    """Unlike the other operators, the casts have overloads and gradients."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        return cast(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # autograd gives it the input's dtype


def get_npu_format(tensor: Tensor) -> AclFormat:
    """Return the memory format of a tensor on the device."""
    common_device("get_npu_format", [tensor])
    return AclFormat(format_of(on_host(tensor)))


def npu_dtype_cast(input: Tensor, dtype: dtypes.DType, *args: Any, **kwargs: Any) -> Tensor:
    """Cast to another dtype, and let gradients through. It also takes a fake tensor."""
    if isinstance(input, FakeTensor) and isinstance(dtype, torch.dtype):
        return input.to(dtype)
    cast = _launcher("npu_dtype_cast")
    return _PassGradient.apply(input, lambda x: cast(x, dtype, *args, **kwargs))


def npu_format_cast(input: Tensor, acl_format: int | Tensor, **kwargs: Any) -> Tensor:
    """Cast to a memory format, or to that of another tensor."""
    wanted = get_npu_format(acl_format) if isinstance(acl_format, Tensor) else acl_format
    # As below CANN 9.1, the stricter case. 950's cast does not read the option.
    allowed = npu.config.allow_internal_format or machine.chip.family == "950"
    if wanted not in PLAIN and not allowed:
        warnings.warn(
            "npu_format_cast gives ND, as a device with CANN below 9.1 does. For a tiled format, "
            "first set torch.npu.config.allow_internal_format = True.",
            stacklevel=2,
        )
        wanted = AclFormat.ND
    return _PassGradient.apply(input, lambda x: launch("npu_format_cast", (x, wanted), kwargs))


def npu_format_cast_(input: Tensor, acl_format: int, **kwargs: Any) -> Tensor:
    """Cast to a memory format in place."""
    tagged(on_host(input), get_npu_format(npu_format_cast(input, acl_format, **kwargs)))
    return input


def labkit_launcher() -> list[str]:
    """Return Python's arguments that start a child on the same virtual host."""
    options = ["--chip", machine.chip.name, "--devices", str(machine.devices)]
    if machine.older_quantize:
        options.append("--older-quantize")
    return ["-m", "labkit", "emulate", *options]


def __getattr__(name: str) -> Callable[..., Any]:
    """Give any of the wheel's operators, as on a device. One without a model says so if called."""
    if name not in NPU_OPERATORS | ATB_OPERATORS:
        raise NoSuchModelError(f"torch_npu.{name}")
    globals()[name] = function = references().get(name) or _launcher(name)
    return function


def _launcher(name: str) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if name not in operators():
            raise NotModelledError(f"torch_npu.{name}")
        if any(isinstance(argument, FakeTensor) for argument in args):
            raise NotModelledError(f"torch_npu.{name} on fake tensors", "Run it eagerly.")
        return launch(name, args, kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = inspect.getdoc(operators()[name]) if name in operators() else None
    return function
