"""torch.npu and torch_npu.npu: devices, memory, streams and graphs."""

# The imports are this module's public names, as in torch_npu.
# ruff: noqa: F401

from enum import IntEnum
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from labkit.errors import NoSuchModelError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu.npu import amp, memory, random
from labkit.extras.virtual.torch_npu.npu.devices import (
    current_device,
    device,
    device_count,
    device_of,
    get_device_name,
    get_device_properties,
    get_soc_version,
    set_device,
    synchronize,
)
from labkit.extras.virtual.torch_npu.npu.graphs import (
    NPUGraph,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
)
from labkit.extras.virtual.torch_npu.npu.memory import (
    MemPool,
    NPUPluggableAllocator,
    empty_cache,
    host_empty_cache,
    max_memory_allocated,
    max_memory_cached,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_cached,
    memory_reserved,
    memory_stats,
    reset_max_memory_allocated,
    reset_max_memory_cached,
    reset_peak_memory_stats,
)
from labkit.extras.virtual.torch_npu.npu.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    set_rng_state,
    set_rng_state_all,
)
from labkit.extras.virtual.torch_npu.npu.streams import (
    Event,
    ExternalEvent,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)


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

# Kept for scripts to set and read. torch's own products have the CPU's arithmetic either way.
CubeMathType = IntEnum(
    "CubeMathType", "KEEP_DTYPE ALLOW_FP32_DOWN_PRECISION USE_FP16 USE_HF32 USE_FP32_ADD", start=0
)
matmul = SimpleNamespace(allow_hf32=False, cube_math_type=None)
conv = SimpleNamespace(allow_hf32=True)


def is_available() -> bool:
    return True


def init() -> None:
    """Do nothing: the virtual device is always ready."""


_lazy_init = init


def is_initialized() -> bool:
    return True


def is_bf16_supported() -> bool:
    return torch.bfloat16 in machine.chip.floats


def get_amp_supported_dtype() -> list[torch.dtype]:
    dtypes = [torch.float16, torch.float32]
    return [*dtypes, torch.bfloat16] if is_bf16_supported() else dtypes


is_autocast_enabled = partial(torch.is_autocast_enabled, "npu")
set_autocast_enabled = partial(torch.set_autocast_enabled, "npu")
get_autocast_dtype = partial(torch.get_autocast_dtype, "npu")
set_autocast_dtype = partial(torch.set_autocast_dtype, "npu")


def set_compile_mode(jit_compile: bool = False) -> None:
    """The model has only the prebuilt kernels, so the mode changes nothing."""


def _is_in_bad_fork() -> bool:
    return False


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch.npu.{name}")
