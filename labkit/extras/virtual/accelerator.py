"""Make torch.accelerator answer for the virtual NPU.

torch asks a C++ allocator and device guard, which a device written in Python cannot supply.
"""

import torch

from labkit.extras.virtual.torch_npu import npu

_SAME_NAMES = """
    current_stream empty_cache max_memory_allocated max_memory_reserved memory_allocated
    memory_reserved memory_stats reset_peak_memory_stats set_stream synchronize
"""
_OTHER_NAMES = {
    "current_device_index": "current_device",
    "device_index": "device",
    "empty_host_cache": "host_empty_cache",
    "get_memory_info": "mem_get_info",
    "set_device_index": "set_device",
}


def register_accelerator() -> None:
    """Point torch.accelerator's functions, torch.Stream and torch.Event at those of torch.npu."""
    vars(torch).update(Stream=npu.Stream, Event=npu.Event)
    names = {name: name for name in _SAME_NAMES.split()} | _OTHER_NAMES
    for theirs, ours in names.items():
        setattr(torch.accelerator, theirs, getattr(npu, ours))
        if hasattr(torch.accelerator.memory, theirs):
            setattr(torch.accelerator.memory, theirs, getattr(npu, ours))
