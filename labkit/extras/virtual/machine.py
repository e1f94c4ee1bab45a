"""The state of the virtual host, and the launches of a graph that it captures.

torch has one slot for such a device, so a process has one host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import nan
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from labkit.ascend.chips import CHIPS, Chip
from labkit.ascend.operator import Operator, Stages
from labkit.errors import ContractError

Result = TypeVar("Result")


def tensors_in(tree: Any) -> list[Tensor]:
    """Return the tensors in any nest of lists, tuples and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Recording:
    """A capture must seem not to run, yet only running gives the shapes of the outputs.

    So each step runs, and `finish` undoes them all. Nothing can read the device in between.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Any], dict[int, Tensor]]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def add(
        self, step: Callable[[], Result], inputs: list[Tensor], written: list[Tensor]
    ) -> Result:
        """Run and record one launch, and return its result."""
        self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = step()
        known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        fresh = {
            place: tensor
            for place, tensor in enumerate(tensors_in(result))
            if tensor.untyped_storage().data_ptr() not in known
        }
        if fresh or written:
            self._steps.append((step, fresh))
        return result

    def finish(self) -> None:
        """Undo the recorded launches, and blank their results."""
        with torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for _, fresh in self._steps:
                for tensor in fresh.values():
                    tensor.fill_(nan if tensor.is_floating_point() else 0)

    def replay(self) -> None:
        """Run the recorded launches again, into the same output tensors."""
        with torch.inference_mode():
            for step, fresh in self._steps:
                results = tensors_in(step())
                for place, tensor in fresh.items():
                    tensor.copy_(results[place])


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
        """Return the device asked for, or the current one for None. Refuse one that is absent."""
        if asked is None:
            return self.device
        if not 0 <= asked < self.devices:
            raise RefusalError(
                f"There is no npu:{asked}: the virtual host has {self.devices}. "
                "Ask for more with `--devices` or `devices=`."
            )
        return asked

    def wait(self, reason: str) -> None:
        """Count one wait for the device, or refuse it while a graph is being captured."""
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
