"""What every back end has, the vendor's names in front of one generic call, and the CPU's."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from labkit.ascend import dtypes
from labkit.ascend.chips import Chip
from labkit.ascend.layouts import format_of
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops import make_call, missing_extras, operator_modules, operator_named
from labkit.errors import LabError, NoSuchModelError
from labkit.torch_defaults import standard_defaults


@dataclass(frozen=True)
class Replay:
    """A captured graph, replayed on fresh inputs."""

    matches_eager: list[bool]  # one for each set of inputs
    eager_us: float  # both are NaN on a virtual NPU
    replay_us: float


class Backend:
    """Has every operator as a method. `label` says whether results are modelled or measured."""

    measured: bool

    # The dtype numbers that torch_npu offers under the same names.
    int4 = dtypes.NPU_INT4
    hifloat8 = dtypes.HIFLOAT8
    float8_e8m0fnu = dtypes.FLOAT8_E8M0
    float4_e2m1fn_x2 = dtypes.FLOAT4_E2M1
    float4_e1m2fn_x2 = dtypes.FLOAT4_E1M2

    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    @property
    def label(self) -> str:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in operator_modules():
            function = self._function(operator_named(name))
            setattr(self, name, function)
            return function
        if name.startswith(("npu_", "_npu_")):
            raise NoSuchModelError(name, missing_extras() or "")
        raise AttributeError(f"A back end has no {name!r}.")

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *operator_modules()})

    def __repr__(self) -> str:
        return f"<labkit back end: {self.label}>"

    def run(self, call: Operator, keep: Collection[str] = ()) -> Stages:
        """Check the contract, then give the outputs. Inner stages in `keep` are always modelled."""
        raise NotImplementedError

    def place(self, tensor: Tensor) -> Tensor:
        """Return the tensor where this back end computes, so that later calls need not copy it."""
        raise NotImplementedError

    def get_npu_format(self, tensor: Tensor) -> int:
        """Return 2 for ND, or 29 for a tensor that npu_format_cast has made NZ."""
        return format_of(tensor)

    def time_us(self, work: Callable[[], object], repeats: int = 20) -> float:
        """Return the median time of `work` on the device, launch included."""
        raise NotImplementedError

    def profile(self, work: Callable[[], object], folder: str | Path) -> Path:
        """Record one step of `work` with torch_npu.profiler at Level1; return the result folder."""
        raise NotImplementedError

    def replay(self, work: Callable[..., Any], inputs: Sequence[Sequence[Tensor]]) -> Replay:
        """Capture work(*inputs[0]) in an NPUGraph, and check its replay on each later set."""
        raise NotImplementedError

    def _function(self, operator: type[Operator]) -> Callable[..., Any]:
        @standard_defaults()
        def function(*args: Any, **kwargs: Any) -> Any:
            call = make_call(operator.name, args, kwargs)
            return call.deliver(self.run(call))

        function.__name__ = function.__qualname__ = operator.name
        function.__doc__ = inspect.getdoc(operator)
        function.__signature__ = operator.signature()  # type: ignore[attr-defined]
        return function


class CpuBackend(Backend):
    """The CPU model of a chip."""

    measured = False

    def __init__(self, chip: Chip, reason: str | None = None) -> None:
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
