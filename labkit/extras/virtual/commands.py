"""The virtual NPU's commands. Each imports what it needs, so that --help is instant."""

import sys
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
    from labkit.extras.virtual.script import run_as_main
    from labkit.extras.virtual.start import emulate

    if not args.module:
        existing(args.target)
    emulate(args.chip, devices=args.devices, trace=args.trace, older_quantize=args.older_quantize)
    print(f"labkit: a virtual Ascend {args.chip}. Every result is modelled.", file=sys.stderr)
    sys.exit(run_as_main(args.target, args.arguments, module=args.module))
