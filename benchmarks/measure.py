"""Interleaved timing, and a row of the table."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    beside: str
    ratio: float
    target: float
    at_least: bool = True

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.target if self.at_least else self.ratio <= self.target

    def __str__(self) -> str:
        target = (
            f"{'≥' if self.at_least else '≤'} {self.target:g}{'' if self.is_met else ', MISSED'}"
        )
        return f"| {self.work} | {self.ours} | {self.beside} | {self.ratio:.2f} | {target} |"


def faster(work: str, ours_ms: float, rival: str, theirs_ms: float, target: float) -> Row:
    """Return the row for work that should be `target` times as fast as a rival's."""
    return Row(
        work, f"{ours_ms:.0f} ms", f"{rival}, {theirs_ms:.0f} ms", theirs_ms / ours_ms, target
    )


def interleaved(*works: Callable[[], object], rounds: int = 9) -> list[float]:
    """Return the median time of each in ms, taking turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for work, taken in zip(works, times, strict=True):
            start = time.perf_counter()
            work()
            taken.append(1e3 * (time.perf_counter() - start))
    return [statistics.median(taken[1:]) for taken in times]


def in_child(function: Callable[..., Any], *args: Any, **environment: str) -> Any:
    """Call a benchmark's function in a fresh process."""
    module, name = function.__module__, function.__name__
    code = f"import json, {module}; print(json.dumps({module}.{name}(*{args!r})))"
    return json.loads(
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment)
    )
