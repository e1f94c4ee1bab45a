"""Streams and events. Every launch finishes at once, so they only keep the rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.errors import NotModelledError
from labkit.extras.virtual.machine import machine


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


class Stream:
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.priority = priority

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


def default_stream(device: Any = None) -> Stream:
    return _default


def current_stream(device: Any = None) -> Stream:
    return _current[-1]


def set_stream(stream: Stream) -> None:
    _current[-1] = stream


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    _current.append(stream or current_stream())
    try:
        yield
    finally:
        _current.pop()
