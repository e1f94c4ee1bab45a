"""The CPU model of a chip."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from labkit.ascend.backends.base import Backend, Replay
from labkit.ascend.chips import Chip
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError


class CpuBackend(Backend):
    measured = False

    def __init__(self, chip: Chip, reason: str = "") -> None:
        super().__init__(chip)
        self._reason = reason  # why an installed torch_npu was passed over

    @property
    def label(self) -> str:
        reason = f" ({self._reason.removesuffix('.')})" if self._reason else ""
        return f"modelled on the CPU as Ascend {self.chip.name}{reason}"

    def run(self, call: Operator, keep: Collection[str] = ()) -> Stages:
        call.verify(self.chip)
        return call.map_tensors(self.place).compute(self.chip, keep)

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.detach().cpu()

    def time_us(self, work: Callable[[], object], repeats: int = 20) -> float:
        raise self._needs_device("Timing")

    def profile(self, work: Callable[[], object], folder: str | Path) -> Path:
        raise self._needs_device("Profiling")

    def replay(self, work: Callable[..., Any], inputs: Sequence[Sequence[Tensor]]) -> Replay:
        raise self._needs_device("Graph replay")

    def _needs_device(self, task: str) -> LabError:
        return LabError(
            f"{task} needs an Ascend NPU with CANN and torch_npu, and this is the CPU model of "
            f"{self.chip.name}. `labkit doctor` says what is missing."
        )
