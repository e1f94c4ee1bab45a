"""Count the bytes that the virtual devices' tensors hold."""

import weakref
from collections import defaultdict
from dataclasses import dataclass

from torch import Tensor

from labkit.ascend.formats.packing import round_up
from labkit.extras.virtual.machine import machine

# round_size in torch_npu's NPUCachingAllocator.cpp. A 950 needs no padding.
_BLOCK_BYTES, _PADDING_BYTES = 512, 32


@dataclass(slots=True)
class Usage:
    """One device's bytes in use: now, and the most since the last reset."""

    current: int = 0
    peak: int = 0


usage: defaultdict[int, Usage] = defaultdict(Usage)


class _Block(weakref.ref):
    """A weak reference to a storage, with what to give back when it is freed."""

    __slots__ = ("key", "size", "usage")
    key: int
    size: int
    usage: Usage


_blocks: dict[int, _Block] = {}


def count(host: Tensor, index: int) -> None:
    """Charge a tensor's storage to a device until it is freed. Views of it cost nothing more."""
    storage = host.untyped_storage()
    key = id(storage)  # torch keeps one Python object for a storage, as long as it lives
    if key in _blocks:
        return
    block = _blocks[key] = _Block(storage, _release)
    block.key = key
    size = storage.nbytes()
    if size and machine.chip.family != "950":
        size += _PADDING_BYTES
    block.size = round_up(size, _BLOCK_BYTES)
    device = block.usage = usage[index]
    device.current += block.size
    if device.current > device.peak:
        device.peak = device.current


def _release(block: _Block, blocks: dict[int, _Block] = _blocks) -> None:
    """Give a block back. It reads no global, because it also runs while Python shuts down."""
    block.usage.current -= block.size
    del blocks[block.key]
