"""Compile a PyPTO kernel and run its timing model, which needs neither CANN nor a device."""

import re
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from labkit.data.documents import read_json
from labkit.device.isolation import run_worker
from labkit.errors import LabError
from labkit.ops.core.chips import CHIPS
from labkit.ops.pypto_matmul.operator import PyptoMatmul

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


def missing_tool() -> str | None:
    if find_spec("pypto") is None:
        return "Simulation needs the pypto extra. Run: LABKIT_EXTRAS=pypto ./lab setup"
    if shutil.which("g++") is None:
        return "PyPTO compiles with g++, which is not on the PATH. Install it."
    return None


def simulate(call: PyptoMatmul) -> Simulation:
    call.verify(CHIPS["A2"])
    with TemporaryDirectory() as folder:
        outcome = run_worker(call, "simulate", Path(folder), _LIMIT_S)
        total = re.search(r"AICore End-to-End Time:\s*([\d.]+)", outcome.output)
        trace = next(Path(folder).rglob("merged_swimlane.json"), None)
        if outcome.status != "ran":
            raise LabError(f"PyPTO {outcome.status} ({outcome.detail}). Try other tiles.")
        if total is None or trace is None:
            raise LabError("PyPTO wrote no timing report. Its scripts need pandas and matplotlib.")
        events = read_json(trace)["traceEvents"]
    cores = {e["tid"]: e["args"]["name"] for e in events if e.get("name") == "thread_name"}
    tasks = [Task(cores[e["tid"]], e["ts"], e["dur"]) for e in events if e.get("ph") == "X"]
    return Simulation(float(total[1]), [task for task in tasks if task.core.startswith("AI")])
