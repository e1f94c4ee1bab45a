"""The state of the virtual host. torch has one slot for such a device, so a process has one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.operator import Operator, Stages
from labkit.errors import ContractError
from labkit.extras.virtual.recording import Recording

Result = TypeVar("Result")


class RefusalError(ContractError, RuntimeError):
    """torch_npu raises RuntimeError, and scripts catch that."""


@dataclass
class Machine:
    chip: Chip = CHIPS["A2"]
    devices: int = 1
    device: int = 0  # the current one
    older_quantize: bool = False  # hold npu_quantize to the rule of the older releases
    internal_format: bool | None = None  # config.allow_internal_format, once a script sets it
    synchronized: int = 0  # how often the host has waited for the device
    recording: Recording | None = None
    # Told of every launch, by name and inputs; and of every modelled call, with its outputs.
    profilers: list[Callable[[str, Sequence[Tensor]], None]] = field(default_factory=list)
    tracers: list[Callable[[Operator, Stages], None]] = field(default_factory=list)

    def index(self, asked: int | None) -> int:
        if asked is None:
            return self.device
        if not 0 <= asked < self.devices:
            raise RefusalError(
                f"There is no npu:{asked}: the virtual host has {self.devices}. "
                "Ask for more with `--devices` or `devices=`."
            )
        return asked

    def wait(self, reason: str) -> None:
        if self.recording is not None:
            raise RefusalError(
                f"{reason} waits for the device, which a graph capture does not allow. "
                "Move it before or after the capture."
            )
        self.synchronized += 1

    def launch(
        self, name: str, work: Callable[[], Result], inputs: list[Tensor], written: list[Tensor]
    ) -> Result:
        """Run `work` on host tensors, or record it while a graph is being captured."""

        def step() -> Any:
            for profiler in self.profilers if self.recording is None else ():
                profiler(name, inputs)
            return work()

        return step() if self.recording is None else self.recording.add(step, inputs, written)


machine = Machine()
