"""The labkit command. Exit codes: 0 fine, 1 a mismatch or an error finding, 2 bad input."""

import importlib
import io
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from labkit import __version__
from labkit.cli import commands
from labkit.command import CommandParser
from labkit.discovery import modules_in
from labkit.errors import LabError
from labkit.files.documents import dump_json


def set_default_environment() -> None:
    """What torch reads as it loads, here and in the lab's kernels. The user's own values stay."""
    # torch would load a broken torch_npu by itself and fail. The NPU back end loads it with care.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    # OpenMP's idle threads spin by default, and on a busy host take the core from the thread that
    # they wait for. A runtime's own KMP_BLOCKTIME or GOMP_SPINCOUNT outranks this.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def build_parser() -> ArgumentParser:
    """Return a parser with the lab's commands, and then those of each extra."""
    parser = ArgumentParser(
        "labkit",
        description="Quantization error, scales and matmul accuracy, as Ascend NPUs compute them.",
        epilog="Exit codes: 0 fine, 1 a fault found, a call not replayed or a target missed, "
        "2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    subparsers = parser.add_subparsers(
        dest="command", required=True, metavar="COMMAND", parser_class=CommandParser
    )
    commands.add_commands(subparsers)
    for extra in modules_in("extras"):
        if module := modules_in(f"extras/{extra}").get("commands"):
            importlib.import_module(module).add_commands(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, extra = parser.parse_known_args(argv)
    if extra and args.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.jupyter_options = extra
    set_default_environment()
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ASCII terminal must not stop a report
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        reply = args.action(args)
        print(dump_json(reply.document).rstrip() if args.json else reply.text, flush=True)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (LabError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return reply.code
