"""The labkit command. Exit codes: 0 fine, 1 a mismatch or an error finding, 2 bad input."""

import io
import os
import sys
from collections.abc import Sequence

from labkit.cli.parser import build_parser
from labkit.errors import LabError


def set_default_environment() -> None:
    """What torch reads as it loads, here and in the lab's kernels. The user's own values stay."""
    # torch would load a broken torch_npu by itself and fail. The NPU back end loads it with care.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    # OpenMP's idle threads spin by default, and on a busy host take the core from the thread that
    # they wait for. A runtime's own KMP_BLOCKTIME or GOMP_SPINCOUNT outranks this.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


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
        print(reply.as_json() if args.json else reply.text, flush=True)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (LabError, OSError) as error:
        print(f"labkit: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return reply.code
