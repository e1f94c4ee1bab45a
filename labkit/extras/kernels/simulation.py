"""Compile a PyPTO kernel and run its timing model, which needs neither CANN nor a device."""

import re
import shutil
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, Field, StrictFloat

from labkit.ascend.chips import CHIPS
from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.errors import LabError
from labkit.extras.kernels.conform import run_worker
from labkit.files.documents import read_json, validated

_LIMIT_S = 180


@dataclass(frozen=True)
class Task:
    core: str
    start_us: float
    time_us: float


@dataclass(frozen=True)
class Simulation:
    time_us: float  # PyPTO's "AICore End-to-End Time"
    tasks: list[Task]


class _Trace(BaseModel):
    """In Chrome's trace event format, where each kind of event has its own keys."""

    events: list[dict[str, Any]] = Field(alias="traceEvents")


class _Named(BaseModel):
    name: str


class _Thread(BaseModel):
    tid: int | str
    args: _Named


class _Span(BaseModel):
    tid: int | str
    ts: StrictFloat
    dur: StrictFloat


def missing_tool() -> str | None:
    """Say which tool a simulation lacks and how to install it, or return None."""
    if PathFinder.find_spec("pypto") is None:  # on disk, since the virtual NPU offers one too
        return "Simulation needs the pypto extra. Run: LABKIT_EXTRAS=pypto ./lab setup"
    if shutil.which("g++") is None:
        return "PyPTO compiles with g++, which is not on the PATH. Install it."
    return None


def simulate(call: PyptoMatmul) -> Simulation:
    """Compile the call's kernel in a child, and return what PyPTO's timing model says of it."""
    call.verify(CHIPS["A2"])
    with TemporaryDirectory() as folder:
        outcome = run_worker(call, "simulate", Path(folder), _LIMIT_S)
        total = re.search(r"AICore End-to-End Time:\s*([\d.]+)", outcome.output)
        trace = next(Path(folder).rglob("merged_swimlane.json"), None)
        if outcome.status != "ran":
            raise LabError(f"PyPTO {outcome.status} ({outcome.detail}). Try other tiles.")
        if total is None or trace is None:
            raise LabError("PyPTO wrote no timing report. Its scripts need pandas and matplotlib.")
        return Simulation(float(total[1]), read_tasks(trace))


def read_tasks(trace: Path) -> list[Task]:
    """Return the tasks that ran on the AI cores, from PyPTO's trace."""
    cores, spans = {}, []
    for index, event in enumerate(validated(_Trace, read_json(trace), "PyPTO's trace").events):
        source = f"traceEvents.{index} of PyPTO's trace"
        if event.get("name") == "thread_name":
            thread = validated(_Thread, event, source)
            cores[thread.tid] = thread.args.name
        if event.get("ph") == "X":
            spans.append(validated(_Span, event, source))
    if unnamed := [span.tid for span in spans if span.tid not in cores]:
        raise LabError(
            f"PyPTO's trace has no thread_name for the tid {unnamed[0]}. "
            "Install PyPTO again with: LABKIT_EXTRAS=pypto ./lab setup"
        )
    tasks = [Task(cores[span.tid], span.ts, span.dur) for span in spans]
    return [task for task in tasks if task.core.startswith("AI")]
