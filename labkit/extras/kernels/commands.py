"""The commands for kernel authors. Each imports what it needs, so that --help is instant."""

import time
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from labkit.command import CHIP_HELP, FIGURE_HELP, Reply, add_command
from labkit.files.documents import existing


def add_commands(subparsers: Any) -> None:
    """Declare the commands and their arguments."""
    add = add_command(subparsers, diagnose)
    add("path", type=Path, help="a saved case, a folder of cases, or an msprobe dump")
    add("--chip", help=f"{CHIP_HELP}; default: the case's, this host's, or A2")
    add("--save", type=Path, metavar="FOLDER", help="write the first departure as a case")

    add = add_command(subparsers, conform)
    add("--out", type=Path, help="the capture; default: capture-TIME.safetensors")
    add("--backend", default="npu", help="npu:N, or a chip's model to try the command")
    add("--only", default="", metavar="TEXT", help="run the probes whose names hold this")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each probe")
    add("--replay", type=Path, metavar="CAPTURE", help="judge a capture; needs no device")

    add = add_command(subparsers, profile)
    add("path", type=Path, help="a profiler's folder or CSV")
    add("--out", type=Path, help=FIGURE_HELP)


def diagnose(args: Namespace) -> Reply:
    """Explain a saved case, or replay a folder of cases or an msprobe dump."""
    from labkit.extras.kernels.diagnosis.cases import observed_origin, read_case
    from labkit.extras.kernels.diagnosis.diagnose import Diagnosis, examine
    from labkit.extras.kernels.diagnosis.dumps import is_case, replay_all

    path = existing(args.path)
    first: Diagnosis | None
    complete = True
    if is_case(path):
        found = examine(read_case(path, args.chip))
        first, text, document = None if found.matches else found, repr(found), found.to_dict()
        document["observed_is"] = observed_origin(path)
        text += f"\nThe observed output is {document['observed_is']}."
    else:
        report = replay_all(path, args.chip)
        first = report.replayed.get(report.first_departure or "")
        text, document, complete = str(report), report.to_dict(), report.complete
    if first and args.save:
        text += f"\nWrote {first.save(args.save)}"
    return Reply(text, document, int(first is not None or not complete))


def conform(args: Namespace) -> Reply:
    """Probe every operator on a device, save a capture, and hold it against the model."""
    from labkit.extras.kernels.conform import conform, read_capture, replay

    path = args.replay or args.out or Path(time.strftime("capture-%Y%m%d-%H%M%S.safetensors"))
    if not args.replay:
        conform(args.backend, path, only=args.only, limit_s=args.timeout)
    capture = read_capture(existing(path))
    rows = replay(capture)
    lines = [f"{row['result']:<10}{row['name']}: {row['detail']}" for row in rows]
    matched = sum(row["result"] == "matches" for row in rows)
    lines.append(f"{matched} of {len(rows)} probes match the model. {path} was {capture.origin}.")
    document = vars(capture) | {"capture": str(path), "rows": rows}
    return Reply("\n".join(lines), document, int(matched < len(rows)))


def profile(args: Namespace) -> Reply:
    """Sum a profiler's output by operator, on any machine."""
    from labkit.extras.kernels.profiles import read_profile
    from labkit.studies import write_figure

    found = read_profile(args.path)
    lines = [f"{'total (us)':>14} {'count':>8}  type"]
    lines += [f"{c.total_us:14,.2f} {c.count:8,}  {c.type}" for c in found.operators]
    if found.untimed_rows:
        lines.append(f"{found.untimed_rows} rows have no time.")
    lines += [f"Counted once: {name} repeats another file." for name in found.repeats]
    lines += write_figure("profile", args.out, path=args.path)
    return Reply("\n".join(lines), asdict(found))
