"""torch_npu.profiler: which operators ran, with their shapes. The model has no times to give."""

import csv
import json
import os
import socket
from collections.abc import Callable, Sequence
from datetime import datetime
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.profiler import ProfilerAction
from torch.profiler import schedule as torch_schedule

from labkit.ascend.formats.records import dtype_name
from labkit.errors import NoSuchModelError
from labkit.extras.virtual.machine import machine

ProfilerActivity = Enum("ProfilerActivity", "CPU NPU")
ProfilerLevel = Enum("ProfilerLevel", "Level0 Level1 Level2 Level_none")
ExportType = Enum("ExportType", "Db Text")
AiCMetrics = Enum(
    "AiCMetrics",
    "AiCoreNone PipeUtilization ArithmeticUtilization Memory MemoryL0 MemoryUB "
    "ResourceConflictRatio L2Cache MemoryAccess",
)
_ExperimentalConfig = SimpleNamespace

_ORIGIN = "modelled on a virtual NPU: no times"
_COLUMNS = ("Step Id", "Name", "Input Shapes", "Input Data Types", "Origin")
Schedule = Callable[[int], ProfilerAction]


def schedule(
    wait: int,
    active: int,
    warmup: int = 0,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Schedule:
    return torch_schedule(
        wait=wait,
        warmup=warmup,
        active=active,
        repeat=repeat,
        skip_first=skip_first,
        skip_first_wait=skip_first_wait,
    )


class profile:
    def __init__(
        self,
        *,
        schedule: Schedule | None = None,
        on_trace_ready: Callable[["profile"], None] | None = None,
        **_: Any,
    ) -> None:
        self.step_num = 0
        self.rows: list[dict[str, Any]] = []
        self._handed = False  # the rows belong to a cycle that has ended
        self._schedule = schedule or (lambda _: ProfilerAction.RECORD)
        self._on_trace_ready = on_trace_ready

    def __enter__(self) -> "profile":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        machine.profilers.append(self._record)

    def step(self) -> None:
        if self._schedule(self.step_num) is ProfilerAction.RECORD_AND_SAVE:
            self._hand_over()
            self._handed = True
        self.step_num += 1

    def stop(self) -> None:
        machine.profilers.remove(self._record)
        if self._recording and not self._handed:
            self._hand_over()

    def export_chrome_trace(self, path: str) -> None:
        """Instant events, whose `ts` is only their order."""
        events = [
            {"ph": "i", "name": row["Name"], "pid": 0, "tid": 0, "ts": order, "args": row}
            for order, row in enumerate(self.rows)
        ]
        Path(path).write_text(json.dumps(events), encoding="utf-8")

    @property
    def _recording(self) -> bool:
        action = self._schedule(self.step_num)
        return action in (ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE)

    def _record(self, name: str, inputs: Sequence[Tensor]) -> None:
        if not self._recording:
            return
        if self._handed:
            self.rows, self._handed = [], False
        shapes = ";".join(",".join(map(str, tensor.shape)) for tensor in inputs)
        dtypes = ";".join(dtype_name(tensor.dtype) for tensor in inputs)
        values = (self.step_num, name, shapes, dtypes, _ORIGIN)
        self.rows.append(dict(zip(_COLUMNS, values, strict=True)))

    def _hand_over(self) -> None:
        if self._on_trace_ready is not None:
            self._on_trace_ready(self)


def tensorboard_trace_handler(
    dir_name: str | None = None, worker_name: str | None = None, **_: Any
) -> Callable[[profile], None]:
    def write(session: profile) -> None:
        worker = worker_name or f"{socket.gethostname()}_{os.getpid()}"
        run = f"{worker}_{datetime.now():%Y%m%d%H%M%S%f}_ascend_pt"
        folder = Path(dir_name or ".", run, "ASCEND_PROFILER_OUTPUT")
        folder.mkdir(parents=True)
        with open(folder / "operator_details.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, _COLUMNS)
            writer.writeheader()
            writer.writerows(session.rows)
        session.export_chrome_trace(str(folder / "trace_view.json"))

    return write


def __getattr__(name: str) -> Any:
    raise NoSuchModelError(f"torch_npu.profiler.{name}")
