"""A device, real or virtual, through torch_npu. No part of this file has yet run on hardware."""

import importlib
import os
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import nan
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from labkit.ascend.backends.base import Backend, Replay
from labkit.ascend.chips import chip_of_device
from labkit.ascend.cube import stride_order
from labkit.ascend.layouts import NZ, NZ_VARIANTS, PLAIN, format_of, tagged
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError, without_folders
from labkit.metrics import differs

_WARM_UP_RUNS = 3
_SUPPLIERS = {
    "torch_atb": "It comes with CANN's NNAL package: install that and source atb/set_env.sh.",
    "pypto": "Install labkit's pypto extra: LABKIT_EXTRAS=pypto ./lab setup",
}


class NotInstalledError(LabError):
    """The host has no torch_npu at all, so nobody expects a device."""


class DeviceError(LabError, RuntimeError):
    """torch_npu refused a call that meets the chip's contract."""


def load_torch_npu() -> Any:
    """Import torch_npu, or raise a LabError that says why it does not load."""
    try:
        import torch_npu
    except Exception as error:  # without CANN's libraries it raises more than ImportError
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            absent = "No NPU: torch_npu is not installed. See `labkit doctor`."
            raise NotInstalledError(absent) from None
        cause = _cause(error)
        raise LabError(f"No NPU: torch_npu does not load: {cause}. See `labkit doctor`.") from None
    return torch_npu


class NpuBackend(Backend):
    """Results come back on the CPU when every input was there, and otherwise stay on the device.

    Without an index, a call runs on the NPU that its tensors are on, or else on the current one.
    """

    def __init__(self, index: int | None = None) -> None:
        self.torch_npu, self._chosen = load_torch_npu(), index
        self._npu = torch.npu  # type: ignore[attr-defined]
        try:
            count = self._npu.device_count() if self._npu.is_available() else 0
            name = self._npu.get_device_name(self.index) if (index or 0) < count else None
        except RuntimeError as error:
            raise LabError(f"No NPU: the device does not start: {_cause(error)}.") from None
        if name is None:
            raise LabError(f"No NPU npu:{index or 0}: {count} are visible. See `labkit doctor`.")
        super().__init__(chip_of_device(name))
        self.measured = not getattr(self.torch_npu, "labkit_virtual", False)
        self._origin = f"{'measured on' if self.measured else 'modelled on a virtual'} {name}"

    @property
    def index(self) -> int:
        """The device that tensors from the host go to."""
        return self._npu.current_device() if self._chosen is None else self._chosen

    @property
    def label(self) -> str:
        return f"{self._origin} (npu:{self.index})"

    def defaults_of(self, name: str) -> dict[str, Any]:
        """Return the defaults in the installed release's schema of an operator."""
        return {
            argument.name: argument.default_value
            for schema in torch._C._jit_get_schemas_for_operator(f"npu::{name}")
            for argument in schema.arguments
            if not schema.overload_name and argument.has_default_value()
        }

    def load(self, module: str) -> Any:
        try:
            return importlib.import_module(module)
        except Exception as error:
            raise LabError(f"{module} does not load ({error}). {_SUPPLIERS[module]}") from None

    def synchronize(self) -> None:
        self._npu.synchronize()

    def place(self, tensor: Tensor) -> Tensor:
        return self._move(tensor, f"npu:{self._index_for([tensor])}")

    def get_npu_format(self, tensor: Tensor) -> int:
        if tensor.device.type != "npu":
            return format_of(tensor)
        found = int(self.torch_npu.get_npu_format(tensor))
        return NZ if found in NZ_VARIANTS else found

    def run(self, call: Operator, keep: Collection[str] = ()) -> Stages:
        call = call.map_tensors(lambda t: tagged(t, self.get_npu_format(t)))
        tensors = [tensor for tensor in call.tensors().values() if isinstance(tensor, Tensor)]
        from_host = all(tensor.is_cpu for tensor in tensors)
        index = call.device_index(self._index_for(tensors))
        with self._npu.device(index):
            # A capture cannot read the device. `replay` has checked the values in an eager run.
            call.verify(self.chip, values=not self._npu.is_current_stream_capturing())
            placed = call.map_tensors(lambda t: self._move(t, f"npu:{index}"))
            with self._tiles_allowed() if call.gives_tiles else nullcontext():
                results = self._launch(placed)
            results = (results,) if isinstance(results, Tensor) else results
            measured = [self._move(tensor, "cpu") if from_host else tensor for tensor in results]
        inner = {}
        if keep:
            inner = call.map_tensors(lambda t: self._move(t, "cpu")).compute(self.chip, keep)
        return inner | dict(zip(call.outputs, measured, strict=True))

    def time_us(self, work: Callable[[], object], repeats: int = 20) -> float:
        if not self.measured:
            raise LabError("Timing needs an Ascend NPU. A virtual one has no times to give.")
        seconds = []
        with self._npu.device(self.index):
            for _ in range(_WARM_UP_RUNS + repeats):
                self.synchronize()
                start = time.perf_counter()
                work()
                self.synchronize()
                seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[_WARM_UP_RUNS:]) * 1e6

    def profile(self, work: Callable[[], object], folder: str | Path) -> Path:
        profiler, folder = self.torch_npu.profiler, Path(folder)
        earlier = set(folder.glob("*_ascend_pt"))
        session = profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            schedule=profiler.schedule(wait=1, warmup=1, active=1, repeat=1, skip_first=1),
            on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
            record_shapes=True,
            # The default, Level0, writes no op_statistic.csv.
            experimental_config=profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1
            ),
        )
        with self._npu.device(self.index), session:
            for _ in range(5):  # the schedule records step 3
                work()
                self.synchronize()  # or kernels get an empty step id
                session.step()
        written = set(folder.glob("*_ascend_pt")) - earlier
        if not written:
            raise LabError(f"The profiler wrote nothing in {folder}. Check that it is writable.")
        return max(written)

    def replay(self, work: Callable[..., Any], inputs: Sequence[Sequence[Tensor]]) -> Replay:
        if os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise LabError("NPUGraph cannot capture with TASK_QUEUE_ENABLE=2. Restart with 1.")
        layouts = {tuple((t.shape, t.dtype) for t in tensors) for tensors in inputs}
        if len(inputs) < 2 or len(layouts) > 1:
            raise LabError(
                "Graph replay needs two or more sets of inputs, alike in shape and dtype."
            )
        with self._npu.device(self._index_for(inputs[0])):
            fixed = [self.place(tensor).clone() for tensor in inputs[0]]
            work(*fixed)  # one eager run builds the kernels, which a capture cannot do
            graph = self._npu.NPUGraph()
            with self._npu.graph(graph, stream=self._npu.Stream()):
                output = work(*fixed)
            matches = []
            for fresh in inputs[1:]:
                # The eager run comes first, so a set that breaks a contract is never replayed.
                eager = [tensor.cpu() for tensor in tree_leaves(work(*map(self.place, fresh)))]
                for target, tensor in zip(fixed, fresh, strict=True):
                    target.copy_(tensor)  # the graph holds addresses, so data goes in place
                graph.replay()
                self.synchronize()
                pairs = zip(tree_leaves(output), eager, strict=True)
                matches.append(not any(differs(new.cpu(), old).any() for new, old in pairs))
            if not self.measured:
                return Replay(matches, nan, nan)
            return Replay(matches, self.time_us(lambda: work(*fixed)), self.time_us(graph.replay))

    def _index_for(self, tensors: Sequence[Tensor]) -> int:
        held = [tensor.device.index for tensor in tensors if tensor.device.type == "npu"]
        return held[0] if held and self._chosen is None else self.index

    def _launch(self, call: Operator) -> Any:
        try:
            return call.launch(self)
        except (LabError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError) as error:
            raise DeviceError(
                f"torch_npu {self.torch_npu.__version__} refused {call.name}: {_cause(error)}. "
                "An older torch_npu or CANN may lack this argument or form. Upgrade them, or "
                f'call the model, labkit.backend("{self.chip.name}").'
            ) from error

    @contextmanager
    def _tiles_allowed(self) -> Iterator[None]:
        """Allow NZ for a moment. A2 and A3 forbid it by default, and then give ND unasked."""
        forbidden = self.torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"disable"
        if not forbidden or self.chip.family == "950":  # 950's casts do not read the option
            yield
            return
        self._npu.config.allow_internal_format = True
        try:
            yield
        finally:
            self._npu.config.allow_internal_format = False

    def _move(self, tensor: Tensor, device: str) -> Tensor:
        """Copy to a device. Operators read the order of strides, and NZ, so both are kept."""
        if str(tensor.device) == device:
            return tensor
        order = stride_order(tensor)
        moved = tensor.detach().permute(order).contiguous().to(device)
        if self.get_npu_format(tensor) == NZ:
            moved = tagged(moved, NZ) if moved.is_cpu else self._to_nz(moved)
        return moved.permute([order.index(axis) for axis in range(tensor.dim())])

    def _to_nz(self, tensor: Tensor) -> Tensor:
        with self._tiles_allowed():
            tiled = self.torch_npu.npu_format_cast(tensor, NZ)
        if tensor.dim() > 1 and self.get_npu_format(tiled) in PLAIN:
            raise DeviceError("The device left a tensor in ND that must be NZ. Keep the weight ND.")
        return tiled


def _cause(error: Exception) -> str:
    """Return the first line of the vendor's message, which may end up in a shared result."""
    return without_folders(str(error).strip().partition("\n")[0].removesuffix("."))
