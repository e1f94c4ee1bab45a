"""Save each quantized call of a script as a case."""

import warnings
from pathlib import Path

from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import write_case
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.extras.virtual.machine import machine
from labkit.files.writing import destination, is_unused

MAX_CASES = 1000


class Tracer:
    def __init__(self, folder: Path) -> None:
        self.folder, self.calls = destination(folder).absolute(), 0
        if not is_unused(self.folder):
            raise LabError(f"{folder} exists and is not an empty folder. Trace into a new one.")

    def __call__(self, call: Operator, outputs: Stages) -> None:
        if call.name.endswith("_cast"):
            return
        self.calls += 1
        if self.calls <= MAX_CASES:
            folder = self.folder / f"{self.calls:04}-{call.name.lstrip('_')}"
            origin = f"modelled on a virtual Ascend {machine.chip.name}"
            write_case(folder, Trial(call, machine.chip, outputs), [], origin)
        elif self.calls == MAX_CASES + 1:
            warnings.warn(f"The trace stops here, at {MAX_CASES} calls.", stacklevel=1)
