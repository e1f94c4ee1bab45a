"""torch_npu on the virtual NPU. Every result is modelled."""

import inspect
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from torch import Tensor

from labkit.errors import NoSuchModelError, NotModelledError
from labkit.ops import operators
from labkit.ops.core import dtypes, layouts
from labkit.virtual.launch import launch
from labkit.virtual.tensor import common_device, on_host
from labkit.virtual.torch_npu import npu, profiler

__all__ = ["npu", "profiler"]
__version__ = "2.14.0+labkit.virtual"  # the release whose schemas the operators have
labkit_virtual = True

int4 = dtypes.NPU_INT4
hifloat8 = dtypes.HIFLOAT8
float8_e8m0fnu = dtypes.FLOAT8_E8M0
float4_e2m1fn_x2 = dtypes.FLOAT4_E2M1
float4_e1m2fn_x2 = dtypes.FLOAT4_E1M2


class Format(IntEnum):
    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = layouts.ND
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NDHWC = 27
    FRACTAL_NZ = layouts.NZ
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33


def get_npu_format(tensor: Tensor) -> Format:
    common_device("get_npu_format", [tensor])
    return Format(layouts.format_of(on_host(tensor)))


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
