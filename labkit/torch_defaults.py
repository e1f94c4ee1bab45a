"""Keep labkit's results apart from torch's defaults, which model code often changes."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from labkit.errors import within_memory

# The default dtype belongs to the process, so the last thread to leave restores it.
_lock = threading.Lock()
_displaced: list[torch.dtype] = []  # what each block that is still open found


@contextmanager
def standard_defaults() -> Iterator[None]:
    """Make new tensors float32 and on the CPU, without autocast, and then restore the caller's.

    Every entry point that computes has it as a decorator, so the code below them may rely on it.
    It is therefore also where running out of memory becomes a LabError.
    """
    with within_memory("The work on this data"), ExitStack() as stack:
        stack.enter_context(_float32())
        if _get_current_function_mode_stack():
            stack.enter_context(_no_default_device())
        if torch.is_autocast_enabled("cpu"):
            stack.enter_context(torch.autocast("cpu", enabled=False))
        yield


@contextmanager
def _float32() -> Iterator[None]:
    with _lock:
        _displaced.append(torch.get_default_dtype())
        if _displaced[-1] != torch.float32:
            torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        with _lock:
            found = _displaced.pop()
            if found != torch.float32:
                torch.set_default_dtype(found)


@contextmanager
def _no_default_device() -> Iterator[None]:
    """Set the default device aside. `with torch.device("cpu")` would slow every operation."""
    modes = _get_current_function_mode_stack()
    chosen = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    _set_modes([mode for mode in modes if not isinstance(mode, DeviceContext)], None)
    try:
        yield
    finally:
        _set_modes(modes, chosen)


def _set_modes(modes: list[object], default_device: DeviceContext | None) -> None:
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
    # torch.get_default_device reads this.
    state = vars(torch._GLOBAL_DEVICE_CONTEXT)
    state.pop("device_context", None)
    if default_device is not None:
        state["device_context"] = default_device
