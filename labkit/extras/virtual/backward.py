"""Backward passes on a device that is written in Python.

torch asks such a device for its type even while an exception is on its way out of a hook. Python
fails any call that is made in that state, and torch then aborts the process. So the guard takes the
exception aside, and it is raised again once torch has returned.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

_NPU = torch._C._autograd.DeviceType.PrivateUse1
_raise_pending = ctypes.pythonapi.PyErr_Occurred  # ctypes raises what is pending after any call
_taken_aside: dict[int, BaseException] = {}  # by thread


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        try:
            _raise_pending()
        except BaseException as error:
            _taken_aside[threading.get_ident()] = error
        return _NPU


def register_backward() -> None:
    """Run every backward pass on the thread that asks for it, and let its exceptions out."""
    autograd: Any = torch.autograd
    run = _on_this_thread(autograd.graph._engine_run_backward)
    autograd._engine_run_backward = autograd.graph._engine_run_backward = run


def _on_this_thread(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run_backward)
    def run(*args: Any, **kwargs: Any) -> Any:
        _taken_aside.pop(threading.get_ident(), None)
        try:
            # torch starts a worker for npu:0 alone.
            with torch.autograd.set_multithreading_enabled(False):
                return run_backward(*args, **kwargs)
        except Exception as error:
            cause = _taken_aside.pop(threading.get_ident(), error)
        raise cause

    return run
