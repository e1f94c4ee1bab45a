"""torch.npu and torch_npu.npu: devices, streams and graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from labkit.errors import NoSuchModelError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu.npu.graphs import NPUGraph, graph, is_current_stream_capturing
from labkit.extras.virtual.torch_npu.npu.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "Event",
    "NPUGraph",
    "Stream",
    "current_stream",
    "default_stream",
    "graph",
    "is_current_stream_capturing",
    "set_stream",
    "stream",
]

_NAMES = {"310P": "Ascend310P3", "A2": "Ascend910B4", "A3": "Ascend910_9391", "950": "Ascend950PR"}

Device = torch.device | str | int | None


class _Config:
    """Only 310P allows tiled formats by default, and 950 never does (npu_sys_ctrl.cpp)."""

    @property
    def allow_internal_format(self) -> bool:
        if machine.internal_format is None:
            return machine.chip.family == "310P"
        return machine.internal_format and machine.chip.family != "950"

    @allow_internal_format.setter
    def allow_internal_format(self, allowed: bool) -> None:
        machine.internal_format = bool(allowed)


config = _Config()


def get_option(name: str) -> bytes | None:
    if name != "ALLOW_INTERNAL_FORMAT":
        return None
    return b"enable" if config.allow_internal_format else b"disable"


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def is_bf16_supported() -> bool:
    return torch.bfloat16 in machine.chip.floats


def get_amp_supported_dtype() -> list[torch.dtype]:
    dtypes = [torch.float16, torch.float32]
    return [*dtypes, torch.bfloat16] if is_bf16_supported() else dtypes


def device_count() -> int:
    return machine.devices


def current_device() -> int:
    return machine.device


def get_device_name(device_name: Device = None) -> str:
    _index(device_name)
    return _NAMES[machine.chip.name]


def set_device(device: Device) -> None:
    machine.device = _index(device)


@contextmanager
def device(device: Device) -> Iterator[None]:
    before = machine.device
    set_device(device)
    try:
        yield
    finally:
        machine.device = before


def synchronize(device: Device = None) -> None:
    _index(device)
    machine.wait("synchronize")


def set_compile_mode(jit_compile: bool = False) -> None:
    """The model has only the prebuilt kernels, so the mode changes nothing."""


def empty_cache() -> None:
    """The virtual device keeps no freed memory."""


# Random numbers come from the CPU's generator, so they differ from a device's.
def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(new_state)


def _is_in_bad_fork() -> bool:
    return False


def _index(device: Device) -> int:
    if isinstance(device, str):
        device = torch.device(device)
    return machine.index(device.index if isinstance(device, torch.device) else device)


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch.npu.{name}")
