"""Choosing devices and making inputs."""

import os
import unittest
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.extras.virtual.torch_npu import npu, npu_format_cast

# How much of a device's name a test gives. So "Ascend910B" leaves out A3.
_NAME_LENGTHS = {"Ascend910_": 12, "Ascend950": 9, "": 10}


def get_npu_device() -> str:
    return f"npu:{os.environ.get('SET_NPU_DEVICE', 0)}"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """Make the same uniform values on the CPU and the NPU. item is [dtype, format, shape]."""
    dtype, acl_format, shape = item[:3]
    on_cpu = torch.from_numpy(np.random.uniform(minValue, maxValue, shape).astype(dtype))
    on_npu = on_cpu.to(device or get_npu_device())
    if acl_format != -1:
        on_npu = npu_format_cast(on_npu, acl_format)
    return on_cpu, on_npu


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[..., Any]:
    def family() -> str:
        name = npu.get_device_name(0)
        return next(name[:end] for start, end in _NAME_LENGTHS.items() if name.startswith(start))

    return skip_unless(lambda: family() in supported_devices, f"needs one of {supported_devices}")


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[..., Any]:
    """Skip nothing: the virtual NPU has no CANN, and follows the operators' newest source."""
    return lambda test: test


def skip_unless(condition: Callable[[], bool], reason: str) -> Callable[..., Any]:
    """Return a decorator that asks when the test runs, since the chip may change until then."""

    def decorate(test: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(test)
        def run(*args: Any, **kwargs: Any) -> Any:
            if not condition():
                raise unittest.SkipTest(reason)
            return test(*args, **kwargs)

        return run

    return decorate
