"""Run one operator call in a child process."""

from pathlib import Path
from tempfile import TemporaryDirectory

from labkit.ascend.child import Outcome, run_python, virtual_launcher
from labkit.ascend.operator import Operator
from labkit.extras.kernels.captures import Capture, Row, read_capture, write_capture

_FILE = "call.safetensors"


def run_worker(call: Operator, target: str, folder: Path, limit_s: float) -> Outcome:
    """The child works in `folder`, since the vendor's tools write into their working folder."""
    row = Row(name="", call=call, status="", detail="", outputs={})
    write_capture(folder / _FILE, Capture(chip="", origin="", machine={}, rows=[row]))
    arguments = [*virtual_launcher(), "-m", "labkit.extras.kernels.worker", target, _FILE]
    return run_python(arguments, limit_s, folder=folder)


def run_isolated(name: str, call: Operator, target: str, limit_s: float) -> Row:
    with TemporaryDirectory() as folder:
        outcome = run_worker(call, target, Path(folder), limit_s)
        outputs = read_capture(Path(folder, _FILE)).rows[0].outputs
    return Row(name, call, outcome.status, outcome.detail, outputs)
