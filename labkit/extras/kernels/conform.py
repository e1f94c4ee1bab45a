"""Run every probe on a device, and hold what it returned against the model.

A capture keeps the calls and their outputs in one safetensors file. Each call runs in a child, as
it may crash or hang: python -m labkit.extras.kernels.conform TARGET CAPTURE. TARGET is a back end,
whose outputs go back into the capture, or "simulate" for PyPTO's timing.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import BaseModel
from safetensors.torch import save
from torch import Tensor

from labkit.ascend.backends import backend
from labkit.ascend.backends.npu import NpuBackend
from labkit.ascend.child import ChildOutcome, run_python, virtual_launcher
from labkit.ascend.chips import Chip, chip_named
from labkit.ascend.doctor import doctor
from labkit.ascend.layouts import PLAIN, format_of
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import read_call, read_tensor, write_call, write_tensor
from labkit.extras.kernels.diagnosis.diagnose import diagnose_call
from labkit.extras.kernels.probes import Probe, probes
from labkit.files.documents import dump_json, parse_json, read_stored, stamp
from labkit.files.readers.cases import StoredCall, StoredTensor
from labkit.files.readers.safetensors import read_header
from labkit.files.writing import SEAL, destination, write_files
from labkit.progress import progress_bar

VERSION = 3  # 2 adds lists of tensors and memory formats; 3 has `input` for `self`, and a seal
_VARIABLES = ("ASDOPS_QUANT_MIN_NEG_127", "INF_NAN_MODE_FORCE_DISABLE", "TASK_QUEUE_ENABLE")
_FILE = "call.safetensors"


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    call: Operator
    status: str  # "ran", "failed", "crashed" or "timed out"
    detail: str
    outputs: Stages


@dataclass(frozen=True, eq=False)
class ProbeCapture:
    chip: str
    origin: str  # says whether the outputs were measured or modelled
    machine: dict[str, Any]  # versions, and the variables that change arithmetic
    rows: list[Row]


class _StoredRow(StoredCall):
    name: str
    status: str
    detail: str
    outputs: dict[str, StoredTensor]


class _StoredCapture(BaseModel):
    chip: str
    origin: str
    machine: dict[str, Any]
    rows: list[_StoredRow]


def write_capture(path: Path, capture: ProbeCapture) -> None:
    """Write a capture, whole or not at all."""
    tensors: Stages = {}

    def put(prefix: str, name: str, tensor: Tensor) -> str:
        tensors[prefix + name] = tensor
        return prefix + name

    rows = []
    for number, row in enumerate(capture.rows):
        store = partial(put, f"{number}.output.")
        rows.append(
            {"name": row.name, "status": row.status, "detail": row.detail}
            | write_call(row.call, partial(put, f"{number}.input."))
            | {"outputs": {name: write_tensor(name, t, store) for name, t in row.outputs.items()}}
        )
    document = stamp("capture", VERSION) | vars(capture) | {"rows": rows, "seal": SEAL}
    data = save(tensors, {"labkit": dump_json(document)})
    write_files({path: data})


def read_capture(path: Path) -> ProbeCapture:
    """Read a capture of any version, with its calls and outputs."""
    entries, metadata = read_header(path)
    document = parse_json(metadata.get("labkit", "{}"), path)
    stored = read_stored(document, _StoredCapture, "capture", VERSION, path)

    def get(name: str, _: torch.dtype, shape: list[int]) -> Tensor:
        if name not in entries or list(entries[name].shape) != shape:
            raise LabError(f"{path} lacks its tensor {name} of shape {shape}. Copy it again.")
        return entries[name].load()

    rows = []
    for row in stored.rows:
        outputs = {name: read_tensor(entry, get) for name, entry in row.outputs.items()}
        rows.append(Row(row.name, read_call(row, get), row.status, row.detail, outputs))
    return ProbeCapture(stored.chip, stored.origin, stored.machine, rows)


def conform(target: str, out: Path, *, only: str = "", limit_s: float = 300) -> ProbeCapture:
    """Run the probes on a back end, and write their capture to `out`.

    It is saved after every probe, so an interrupted run keeps what it has.
    """
    chosen = backend(target)
    if isinstance(chosen, NpuBackend):
        target = f"npu:{chosen.index}"  # a child does not inherit set_device
    if destination(out).exists():
        raise LabError(f"{out} exists, and a capture is never replaced. Choose another --out.")
    selected = [probe for probe in _offered(chosen.chip) if only in probe.name]
    if not selected:
        raise LabError(f"No probe for {chosen.chip.name} has {only!r} in its name.")
    machine = {**doctor().versions, **{name: os.environ.get(name) for name in _VARIABLES}}
    capture = ProbeCapture(chosen.chip.name, chosen.label, machine, [])
    write_capture(out, capture)
    for probe in progress_bar(selected, "Probing", unit="probe", disable=None):
        capture.rows.append(_run_isolated(probe.name, probe.call, target, limit_s))
        write_capture(out, capture)
    return capture


def replay(capture: ProbeCapture) -> list[dict[str, Any]]:
    """Return each row's name, result ("matches", "differs", or how its child ended) and reason."""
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


def run_worker(call: Operator, target: str, folder: Path, limit_s: float) -> ChildOutcome:
    """Run one call in a child that works in `folder`, where the vendor's tools will write."""
    row = Row(name="", call=call, status="", detail="", outputs={})
    write_capture(folder / _FILE, ProbeCapture(chip="", origin="", machine={}, rows=[row]))
    # The virtual NPU has a pypto of its own, and only the real one has a timing model.
    launcher = [] if target == "simulate" else virtual_launcher()
    arguments = [*launcher, "-m", "labkit.extras.kernels.conform", target, _FILE]
    return run_python(arguments, limit_s, folder=folder)


def _run_isolated(name: str, call: Operator, target: str, limit_s: float) -> Row:
    with TemporaryDirectory() as folder:
        outcome = run_worker(call, target, Path(folder), limit_s)
        outputs = read_capture(Path(folder, _FILE)).rows[0].outputs
    return Row(name, call, outcome.status, outcome.detail, outputs)


def _work(target: str, path: Path) -> None:
    capture = read_capture(path)
    (row,) = capture.rows
    if target == "simulate":
        import pypto

        assert isinstance(row.call, PyptoMatmul)
        row.call.run_kernel(pypto, simulate=True)
        return
    stages = backend(target).run(row.call)
    outputs = {name: stages[name] for name in row.call.outputs}
    write_capture(path, replace(capture, rows=[replace(row, outputs=outputs)]))


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]))
