"""The virtual NPU's commands. Each imports what it needs, so that --help is instant."""

import runpy
import sys
import traceback
from argparse import REMAINDER, Namespace
from pathlib import Path
from typing import Any

from labkit.command import CHIP_HELP, Reply, add_command
from labkit.files.documents import existing


def add_commands(subparsers: Any) -> None:
    """Declare the commands and their arguments."""
    add = add_command(subparsers, emulate, json=False)
    add("--chip", default="A2", help=f"{CHIP_HELP}; default: A2")
    add("--devices", type=int, default=1, metavar="N", help="how many NPUs; default: 1")
    add("--trace", type=Path, metavar="FOLDER", help="save each quantized call as a case")
    add("--older-quantize", action="store_true", help="npu_quantize of torch_npu 2.7.1 to 2.9.0")
    add("-m", dest="module", action="store_true", help="run a module, such as pytest")
    add("target", metavar="SCRIPT|MODULE")
    add("arguments", nargs=REMAINDER, metavar="ARG", help="passed on")


def emulate(args: Namespace) -> Reply:
    """Run a torch_npu script, or a module such as pytest, on a chip's model."""
    from labkit.extras.virtual.start import emulate

    if not args.module:
        existing(args.target)
    emulate(args.chip, devices=args.devices, trace=args.trace, older_quantize=args.older_quantize)
    print(f"labkit: a virtual Ascend {args.chip}. Every result is modelled.", file=sys.stderr)
    sys.exit(_run_as_main(args.target, args.arguments, module=args.module))


def _run_as_main(target: str, arguments: list[str], *, module: bool) -> int:
    """Run a script or module as `python` would, and return the exit code.

    A SystemExit passes through, so Python treats it in its usual way.
    """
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
