"""Streams and events. Every launch finishes at once, so they only keep the rules."""

from typing import Any

import torch

from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu.npu.devices import Device, device_index


class Event:
    def __init__(self, enable_timing: bool = False, **_: Any) -> None:
        self.enable_timing = enable_timing

    def record(self, stream: "Stream | None" = None) -> None:
        """All earlier work has already finished."""

    wait = record

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        machine.wait("Event.synchronize")

    def elapsed_time(self, end_event: "Event") -> float:
        raise NotModelledError("Time on the device (Event.elapsed_time)")


class ExternalEvent(Event):
    def reset(self, stream: "Stream | None" = None) -> None:
        """Nothing waits, so there is nothing to reset."""


class Stream:
    def __init__(self, device: Device = None, priority: int = 0) -> None:
        self._index = device_index(device)
        self.priority = priority

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self.device_index)

    @property
    def device_index(self) -> int:
        """One object stands for the default stream of whichever device is current."""
        return machine.device if self is _default else self._index

    def __enter__(self) -> "Stream":
        _current.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.pop()

    def synchronize(self) -> None:
        machine.wait("Stream.synchronize")

    def query(self) -> bool:
        return True

    def wait_stream(self, stream: "Stream") -> None:
        """All earlier work has already finished."""

    def wait_event(self, event: Event) -> None:
        """All earlier work has already finished."""

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


_default = Stream()
_current = [_default]


def default_stream(device: Device = None) -> Stream:
    return _default


def current_stream(device: Device = None) -> Stream:
    return _current[-1]


def set_stream(stream: Stream) -> None:
    _current[-1] = stream


def stream(stream: Stream | None) -> Stream:
    return stream or current_stream()
