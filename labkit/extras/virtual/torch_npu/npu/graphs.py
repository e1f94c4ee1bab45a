"""NPUGraph, with the refusals of torch_npu/csrc/core/npu/NPUGraph.cpp."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.extras.virtual.machine import Recording, RefusalError, machine
from labkit.extras.virtual.torch_npu.npu import streams

_pools = itertools.count(1)


class NPUGraph:
    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._stream: streams.Stream | None = None  # only during the capture

    def capture_begin(self, pool: Any = None, capture_error_mode: str = "global") -> None:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise RefusalError("NPUGraph cannot capture with TASK_QUEUE_ENABLE=2. Set it to 1.")
        if self._recording is not None:
            raise RefusalError("This NPUGraph already holds a capture. Make a new one, or reset().")
        if machine.recording is not None:
            raise RefusalError("Another capture has not ended. Call its capture_end() first.")
        if streams.current_stream() is streams.default_stream():
            raise RefusalError(
                "NPU graphs must be captured on a non-default stream. Use torch.npu.graph()."
            )
        self._stream = streams.current_stream()
        machine.recording = self._recording = Recording()

    def capture_end(self) -> None:
        if self._recording is None or streams.current_stream() is not self._stream:
            raise RefusalError("A capture must end on the stream on which capture_begin() ran.")
        machine.recording = self._stream = None
        self._recording.finish()

    def replay(self) -> None:
        if self._recording is None or machine.recording is not None:
            raise RefusalError("replay() needs a finished capture. Call capture_end() first.")
        self._recording.replay()

    def reset(self) -> None:
        if machine.recording is self._recording:
            machine.recording = None
        self._recording = self._stream = None

    def pool(self) -> tuple[int, int]:
        return id(self), 0


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Any = None,
    stream: streams.Stream | None = None,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    machine.wait("torch.npu.graph")
    with streams.stream(stream or streams.Stream()):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            npu_graph.capture_end()


def graph_pool_handle() -> tuple[int, int]:
    """Return a new token for `pool=`. Graphs share no memory here."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    return machine.recording is not None
