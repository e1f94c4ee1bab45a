"""Memory statistics: the tensors' own bytes, with no cache and no operator's workspace."""

from typing import Any

from labkit.errors import NoSuchModelError, NotModelledError
from labkit.extras.virtual.allocator import usage
from labkit.extras.virtual.torch_npu.npu.devices import Device, device_index, get_device_properties


def memory_allocated(device: Device = None) -> int:
    """Return the bytes of the device's live tensors, each storage padded as on a device."""
    return usage[device_index(device)].current


def max_memory_allocated(device: Device = None) -> int:
    """Return the most bytes that were allocated at once, since the start or the last reset."""
    return usage[device_index(device)].peak


def reset_peak_memory_stats(device: Device = None) -> None:
    usage[device_index(device)].peak = memory_allocated(device)


memory_reserved = memory_cached = memory_allocated
max_memory_reserved = max_memory_cached = max_memory_allocated
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def memory_stats(device: Device = None) -> dict[str, int]:
    """Return the current and peak bytes under torch's keys."""
    figures = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    return {
        f"{kind}_bytes.all.{moment}": size
        for kind in ("active", "allocated", "reserved")
        for moment, size in figures.items()
    }


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Return the free and the total bytes. An allocation past the total is not refused."""
    total = get_device_properties(device).total_memory
    return max(total - memory_allocated(device), 0), total


def empty_cache() -> None:
    """Do nothing: the virtual device keeps no freed memory."""


host_empty_cache = empty_cache


class MemPool:
    """Libraries name this class in annotations. Making one is refused."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotModelledError(f"torch.npu.{type(self).__name__}")


class NPUPluggableAllocator(MemPool):
    """Refused as MemPool is."""


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch.npu.memory.{name}")
