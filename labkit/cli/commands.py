"""The lab's own commands. Each imports what it needs, so that --help is instant."""

from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from labkit.command import FIGURE_HELP, INPUTS_HELP, Reply, add_command
from labkit.errors import LabError


def add_commands(subparsers: Any) -> None:
    """Declare the commands and their arguments."""
    add = add_command(subparsers, lab, json=False)
    add("--dir", type=Path, default=Path("labkit-notebooks"), help="default: labkit-notebooks")

    add_command(subparsers, doctor)

    add = add_command(subparsers, run)
    add("study", metavar="STUDY|RECORD.json", help="error, scales, matmul, recipes, ...")
    add(
        "--set", action="append", default=[], metavar="KEY=VALUE",
        help="a setting, or an input such as x=FILE, with x.name=, x.dtype= and x.shape=",
    )  # fmt: skip
    add(
        "--sweep", action="append", default=[], metavar="KEY=V1,V2,...",
        help="run at each of these values; give it twice for two settings",
    )  # fmt: skip
    add("--seeds", type=int, metavar="N", help="run each point of a sweep with so many seeds")
    add("--y", metavar="NUMBER", help="the number that a sweep plots, such as sqnr_db")
    add("--out", type=Path, help=FIGURE_HELP)
    add("--panel", metavar="NAME", help="draw only this panel")
    add("--width", type=float, metavar="INCHES", help="the figure's width, such as 3.3")
    add("--no-text", action="store_true", help="leave out the title, the prose and the footer")
    add("--inputs", action="store_true", help=INPUTS_HELP)


def lab(args: Namespace) -> Reply:
    """Copy the notebooks out and open JupyterLab. Other options go to Jupyter."""
    from labkit.jupyter.launcher import launch

    launch(args.dir, args.jupyter_options)


def doctor(args: Namespace) -> Reply:
    """Say what this machine has, and what stops it from using an NPU."""
    from labkit.ascend.doctor import doctor

    report = doctor()
    return Reply(repr(report), asdict(report), int(bool(report.problems)))


def run(args: Namespace) -> Reply:
    """Run a study without a browser, or replay an export's record."""
    from labkit.cli.settings import open_view, recorded_layout
    from labkit.explorer.exports import export
    from labkit.progress import reporting_shares

    asked = {"panel": args.panel, "width": args.width, "text": False if args.no_text else None}
    asked = {name: value for name, value in asked.items() if value is not None}
    if asked and not args.out:
        raise LabError("--panel, --width and --no-text shape a figure. Add --out FILE.")
    layout = replace(recorded_layout(args.study), **asked)
    view = open_view(args.study, args.set, args.sweep, args.seeds, args.y)
    with reporting_shares(view.study.name) as progress:
        view.context = replace(view.context, progress=progress)
        files = export(view, args.out, args.inputs, layout) if args.out else []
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


def _aligned(table: dict[str, list[str]]) -> list[str]:
    columns = [[name, *cells] for name, cells in table.items()]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
