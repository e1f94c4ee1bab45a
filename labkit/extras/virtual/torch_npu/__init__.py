"""torch_npu on the virtual NPU. Every result is modelled."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from labkit.ascend import dtypes, layouts
from labkit.ascend.ops import operators
from labkit.errors import NoSuchModelError, NotModelledError
from labkit.extras.virtual.launch import launch
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu import npu, profiler
from labkit.extras.virtual.torch_npu.casts import (
    get_npu_format,
    npu_dtype_cast,
    npu_format_cast,
    npu_format_cast_,
)

__all__ = [
    "get_npu_format",
    "npu",
    "npu_dtype_cast",
    "npu_format_cast",
    "npu_format_cast_",
    "profiler",
]
__version__ = "2.14.0+labkit.extras.virtual"  # the release whose schemas the operators have
labkit_virtual = True

int4 = dtypes.NPU_INT4
hifloat8 = dtypes.HIFLOAT8
float8_e8m0fnu = dtypes.FLOAT8_E8M0
float4_e2m1fn_x2 = dtypes.FLOAT4_E2M1
float4_e1m2fn_x2 = dtypes.FLOAT4_E1M2


Format = layouts.AclFormat
_C = SimpleNamespace(_npu_getOption=npu.get_option)


def labkit_launcher() -> list[str]:
    """Python's arguments that start a child on the same virtual host."""
    options = ["--chip", machine.chip.name, "--devices", str(machine.devices)]
    return ["-m", "labkit", "emulate", *options, *["--older-quantize"] * machine.older_quantize]


def __getattr__(name: str) -> Callable[..., Any]:
    """Any operator can be imported, as on a device. One without a model says so when called."""
    if not name.startswith(("npu_", "_npu_")):
        raise NoSuchModelError(f"torch_npu.{name}")

    def function(*args: Any, **kwargs: Any) -> Any:
        if name not in operators():
            raise NotModelledError(f"torch_npu.{name}")
        return launch(name, args, kwargs)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = inspect.getdoc(operators()[name]) if name in operators() else None
    return function
