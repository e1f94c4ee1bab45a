"""Run a script or a module as `python` would."""

import runpy
import sys
import traceback
from pathlib import Path


def run_as_main(target: str, arguments: list[str], *, module: bool) -> int:
    """The exit code. A SystemExit passes through, so Python treats it in its usual way."""
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if module else Path(target).resolve().parent))
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    except Exception:
        traceback.print_exc()
        return 1
    return 0
