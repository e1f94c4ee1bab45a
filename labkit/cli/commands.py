"""A function for each command. Each imports what it needs, so that --help is instant."""

import sys
import time
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from labkit.cli.reply import Reply, write_figure
from labkit.data.documents import existing


def lab(args: Namespace) -> Reply:
    """Copy the notebooks out and open JupyterLab. Other options go to Jupyter."""
    from labkit.jupyter.launcher import launch

    launch(args.dir, args.jupyter_options)


def doctor(args: Namespace) -> Reply:
    """Say what this machine has, and what stops it from using an NPU."""
    from labkit.device.doctor import doctor

    report = doctor()
    return Reply(repr(report), asdict(report), int(bool(report.problems)))


def run(args: Namespace) -> Reply:
    """Run a study without a browser, or replay an export's record."""
    from labkit.cli.settings import open_view
    from labkit.explorer.exports.files import export
    from labkit.progress import reporting_shares

    view = open_view(args.study, args.set, args.sweep)
    with reporting_shares(view.study.name) as progress:
        view.context = replace(view.context, progress=progress)
        files = export(view, args.out, args.inputs) if args.out else []
        sheet, remedies = view.sheet(whole=True), view.remedies()
    lines = [sheet.title, sheet.summary, f"Origin: {sheet.origin}.", f"Data: {sheet.data}."]
    document = {key: getattr(sheet, key) for key in ("summary", "origin", "data", "numbers")}
    document |= {"settings": view.settings.model_dump(), "files": list(map(str, files))}
    if view.study.remedies:
        lines += [f"{remedy.gain_db:+.1f} dB: {remedy.label}" for remedy in remedies]
        document["advice"] = list(map(asdict, remedies))
    if view.over:
        lines += _aligned(sheet.overview)
        document["points"] = [
            dict(zip(table, row, strict=True))
            for name, table in sheet.tables
            if name == "sweep"
            for row in zip(*table.values(), strict=True)
        ]
    return Reply("\n".join([*lines, *(f"Wrote {file}" for file in files)]), document)


def emulate(args: Namespace) -> Reply:
    """Run a torch_npu script, or a module such as pytest, on a chip's model."""
    from labkit.virtual.script import run_as_main
    from labkit.virtual.start import emulate

    if not args.module:
        existing(args.target)
    emulate(args.chip, devices=args.devices, trace=args.trace, older_quantize=args.older_quantize)
    print(f"labkit: a virtual Ascend {args.chip}. Every result is modelled.", file=sys.stderr)
    sys.exit(run_as_main(args.target, args.arguments, module=args.module))


def profile(args: Namespace) -> Reply:
    """Sum a profiler's output by operator, on any machine."""
    from labkit.data.profiles import read_profile

    found = read_profile(args.path)
    lines = [f"{'total (us)':>14} {'count':>8}  type"]
    lines += [f"{c.total_us:14,.2f} {c.count:8,}  {c.type}" for c in found.operators]
    if found.untimed_rows:
        lines.append(f"{found.untimed_rows} rows have no time.")
    lines += [f"Counted once: {name} repeats another file." for name in found.repeats]
    lines += write_figure("profile", args.out, path=args.path)
    return Reply("\n".join(lines), asdict(found))


def conform(args: Namespace) -> Reply:
    """Probe every operator on a device, save a capture, and hold it against the model."""
    from labkit.device.captures import read_capture
    from labkit.device.conform import conform, replay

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


def diagnose(args: Namespace) -> Reply:
    """Explain a saved case, or replay a folder of cases or an msprobe dump."""
    from labkit.diagnosis.cases import observed_origin, read_case
    from labkit.diagnosis.diagnose import Diagnosis, examine
    from labkit.diagnosis.dumps import is_case, replay_all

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


def audit(args: Namespace) -> Reply:
    """Check a quantized checkpoint for what would break or mislead a server."""
    from labkit.checkpoints.audit import audit

    report = audit(args.folder, chip=args.chip, dtype=args.dtype)
    return Reply(repr(report), report.to_dict(), 1 if report.errors else 0)


def _aligned(table: dict[str, list[str]]) -> list[str]:
    columns = [[name, *cells] for name, cells in table.items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
