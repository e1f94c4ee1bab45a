"""Which devices there are, and what each says of itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

import torch

from labkit.extras.virtual.machine import machine

Device = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    """The nominal figures of one card of a chip's family. A real card has less memory free."""

    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    L2_cache_size: int

    @property
    def multi_processor_count(self) -> int:
        return self.vector_core_num


_GIB, _MIB = 2**30, 2**20
# From src/platform/platform_config in CANN's runtime. 950's are those of Ascend950PR_9589.
_CARDS = {
    "310P": DeviceProperties("Ascend310P3", 24 * 10**9, 8, 7, 16 * _MIB),
    "A2": DeviceProperties("Ascend910B4", 32 * _GIB, 20, 40, 96 * _MIB),
    "A3": DeviceProperties("Ascend910_9391", 64 * _GIB, 24, 48, 192 * _MIB),
    "950": DeviceProperties("Ascend950PR", 128 * _GIB, 32, 64, 128 * _MIB),
}
_SOC_VERSIONS = {"310P": 202, "A2": 224, "A3": 250, "950": 260}  # torch_npu's NpuVariables.h


def device_index(device: Device) -> int:
    """Return the index of an NPU, or of the current one for None. Refuse any other device."""
    if isinstance(device, str):
        device = torch.device(device)
    if not isinstance(device, torch.device):
        return machine.index(device)
    if device.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    return machine.index(device.index)


def device_count() -> int:
    return machine.devices


def current_device() -> int:
    return machine.device


def set_device(device: Device) -> None:
    machine.device = device_index(device)


@contextmanager
def device(device: Device) -> Iterator[None]:
    """Make a device the current one for a while. A negative index changes nothing."""
    before = machine.device
    if not (isinstance(device, int) and device < 0):
        set_device(device)
    try:
        yield
    finally:
        machine.device = before


def device_of(obj: torch.Tensor) -> AbstractContextManager[None]:
    return device(obj.device) if obj.device.type == "npu" else nullcontext()


def get_device_properties(device_name: Device = None) -> DeviceProperties:
    device_index(device_name)
    return _CARDS[machine.chip.name]


def get_device_name(device_name: Device = None) -> str:
    return get_device_properties(device_name).name


def get_soc_version() -> int:
    return _SOC_VERSIONS[machine.chip.name]


def synchronize(device: Device = None) -> None:
    device_index(device)
    machine.wait("synchronize")
