"""Run Python in a child process with a time limit, so that a native crash is only a result."""

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from labkit.errors import without_folders


@dataclass(frozen=True)
class ChildOutcome:
    status: Literal["ran", "failed", "crashed", "timed out"]
    output: str
    detail: str = ""  # the signal, or the last line of the error


def virtual_launcher() -> list[str]:
    """Return Python's arguments that give a child this process's virtual NPU, if it has one."""
    return getattr(sys.modules.get("torch_npu"), "labkit_launcher", list)()


def run_python(
    arguments: list[str], limit_s: float, *, folder: Path | None = None, **environment: str
) -> ChildOutcome:
    """Run Python in `folder`, with `environment` added, and end it after `limit_s` seconds."""
    # PyPTO starts its report scripts with whichever python3 is first on the PATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"PATH": path} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        start_new_session=True,
    ) as child:
        try:
            output, errors = child.communicate(timeout=limit_s)
        except subprocess.TimeoutExpired:
            return ChildOutcome("timed out", "", f"no result after {limit_s:g} s")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it started
    if child.returncode < 0:
        return ChildOutcome("crashed", output, signal.strsignal(-child.returncode) or "")
    if child.returncode:
        lines = errors.strip().splitlines() or [f"exit code {child.returncode}"]
        named = [line for line in lines if "Error" in line.partition(":")[0]]
        return ChildOutcome("failed", output, without_folders((named or lines)[-1])[:500])
    return ChildOutcome("ran", output)
