"""The commands for checkpoints. Each imports what it needs, so that --help is instant."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from labkit.command import CHIP_HELP, FIGURE_HELP, Reply, add_command


def add_commands(subparsers: Any) -> None:
    """Declare the commands and their arguments."""
    add = add_command(subparsers, audit)
    add("folder", type=Path, help="an AscendV1, compressed-tensors or FP8 export")
    add("--chip", help=f"{CHIP_HELP}; default: this host's, or one that serves every layer")
    add("--dtype", help="what it will be served in; default: the config's")
    add("--tp", type=int, default=1, metavar="N", help="the cards that share it; default: 1")
    add("--ep", action="store_true", help="give each card whole experts (expert parallelism)")
    add("--out", type=Path, help=FIGURE_HELP)


def audit(args: Namespace) -> Reply:
    """Check a quantized checkpoint for what would break or mislead a server."""
    from labkit.explorer.exports import check_export
    from labkit.extras.checkpoints.audit import audit
    from labkit.studies import write_figure

    if args.out:
        check_export(args.out)
    report = audit(args.folder, chip=args.chip, dtype=args.dtype, tp=args.tp, ep=args.ep)
    lines = [repr(report), *write_figure("audit", args.out, audit=report)]
    return Reply("\n".join(lines), report.to_dict(), 1 if report.errors else 0)
