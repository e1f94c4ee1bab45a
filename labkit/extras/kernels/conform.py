"""Run every probe on a device, and hold a capture of that against the model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.ascend.backends import backend
from labkit.ascend.backends.npu import NpuBackend
from labkit.ascend.chips import Chip, chip_named
from labkit.ascend.doctor import doctor
from labkit.ascend.layouts import PLAIN, format_of
from labkit.errors import LabError
from labkit.extras.kernels.captures import Capture, Row, write_capture
from labkit.extras.kernels.diagnosis.diagnose import diagnose_call
from labkit.extras.kernels.isolation import run_isolated
from labkit.extras.kernels.probes import Probe, probes
from labkit.files.writing import destination
from labkit.progress import progress_bar

_VARIABLES = ("ASDOPS_QUANT_MIN_NEG_127", "INF_NAN_MODE_FORCE_DISABLE", "TASK_QUEUE_ENABLE")


def conform(target: str, out: Path, *, only: str = "", limit_s: float = 300) -> Capture:
    """The capture is saved after every probe, so an interrupted run keeps what it has."""
    chosen = backend(target)
    if isinstance(chosen, NpuBackend):
        target = f"npu:{chosen.index}"  # a child does not inherit set_device
    if destination(out).exists():
        raise LabError(f"{out} exists, and a capture is never replaced. Choose another --out.")
    selected = [probe for probe in _offered(chosen.chip) if only in probe.name]
    if not selected:
        raise LabError(f"No probe for {chosen.chip.name} has {only!r} in its name.")
    machine = {**doctor().versions, **{name: os.environ.get(name) for name in _VARIABLES}}
    capture = Capture(chosen.chip.name, chosen.label, machine, [])
    write_capture(out, capture)
    for probe in progress_bar(selected, "Probing", unit="probe", disable=None):
        capture.rows.append(run_isolated(probe.name, probe.call, target, limit_s))
        write_capture(out, capture)
    return capture


def replay(capture: Capture) -> list[dict[str, Any]]:
    """For each row: its name, a result ("matches", "differs", or how the child ended), and why."""
    return [{"name": row.name} | _judge(row, chip_named(capture.chip)) for row in capture.rows]


def _judge(row: Row, chip: Chip) -> dict[str, Any]:
    if row.status != "ran":
        return {"result": row.status, "causes": [], "detail": row.detail}
    if row.call.gives_tiles and "y" in row.outputs and format_of(row.outputs["y"]) in PLAIN:
        detail = "The result is in the ND format, where the model's is tiled."
        return {"result": "differs", "causes": [], "detail": detail}
    try:
        found = diagnose_call(row.call, chip, tuple(map(row.outputs.get, row.call.outputs)))
    except LabError as error:
        return {"result": "differs", "causes": [], "detail": str(error)}
    detail = " ".join([found.verdict, *(f.evidence for f in found.findings)])
    result = "matches" if found.matches else "differs"
    return {"result": result, "causes": found.causes, "detail": detail}


def _offered(chip: Chip) -> Iterator[Probe]:
    for probe in probes():
        try:
            probe.call.verify(chip)
        except LabError:
            continue
        yield probe
