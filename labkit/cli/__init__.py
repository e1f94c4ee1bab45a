"""The labkit command. Exit codes: 0 fine, 1 a mismatch or an error finding, 2 bad input."""

import io
import os
import sys
from collections.abc import Sequence

from labkit.cli.parser import build_parser
from labkit.errors import LabError


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, extra = parser.parse_known_args(argv)
    if extra and args.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    args.jupyter_options = extra
    # torch would load a broken torch_npu by itself and fail. The NPU back end loads it with care.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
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
