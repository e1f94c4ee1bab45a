"""A stand-in for torch_npu. Its operators are labkit's own model, so it proves wiring only.

STAND_IN_FAULT makes npu_dynamic_quant "crash", "hang" or be "wrong". STAND_IN_DEVICES names the
devices, with commas between them.
"""

import ctypes
import os
import resource
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from labkit.ops import make_call, operators
from labkit.ops.core.chips import chip_of_device

calls, events, queue, moved_to = [], [], [], set()
_capturing = []
_to = torch.Tensor.to


def _names():
    return [name for name in os.environ.get("STAND_IN_DEVICES", "Ascend910B4").split(",") if name]


def _move(tensor, *args, **kwargs):
    if args and str(args[0]).startswith("npu"):
        moved_to.add(args[0])
        return tensor
    return _to(tensor, *args, **kwargs)


def _synchronize():
    events.append("synchronize")
    while queue:
        queue.pop(0)()


def _operator(name):
    def function(*args, **kwargs):
        calls.append((name, args, kwargs))
        fault = os.environ.get("STAND_IN_FAULT") if name == "npu_dynamic_quant" else None
        if fault == "crash":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        time.sleep(600 * (fault == "hang"))
        call, chip = make_call(name, args, kwargs), chip_of_device(_names()[0])
        stages = call.compute(chip, **{"rounding": "away"} if fault == "wrong" else {})
        for graph in _capturing:
            graph.steps.append(lambda: stages["y"].copy_(call.compute(chip)["y"]))
        return call.deliver(stages)

    return function


class NPUGraph:
    def __init__(self):
        self.steps = []

    def replay(self):
        for step in self.steps:
            step()


@contextmanager
def _graph(npu_graph, stream=None):
    events.append(f"capture on {stream}")
    _capturing.append(npu_graph)
    yield
    _capturing.pop()


@contextmanager
def _device(index):
    events.append(f"device {index}")
    yield


class _Profile:
    def __init__(self, **options):
        self.options = options
        events.append(options)

    def __enter__(self):
        return self

    def step(self):
        events.append("step")

    def __exit__(self, *_):
        folder = Path(
            self.options["on_trace_ready"], "host_1_2_ascend_pt", "ASCEND_PROFILER_OUTPUT"
        )
        folder.mkdir(parents=True)
        (folder / "kernel_details.csv").write_text("Name,Type,Duration(us)\na,StandIn,1\n")


globals().update({name: _operator(name) for name in operators() if "npu_" in name})
profiler = SimpleNamespace(
    profile=_Profile,
    schedule=dict,
    tensorboard_trace_handler=str,
    _ExperimentalConfig=dict,
    ProfilerActivity=SimpleNamespace(CPU="CPU", NPU="NPU"),
    ProfilerLevel=SimpleNamespace(Level1="Level1"),
)
torch.Tensor.to = _move
torch.npu = SimpleNamespace(
    is_available=lambda: bool(_names()),
    device_count=lambda: len(_names()),
    get_device_name=lambda index: _names()[index],
    device=_device,
    synchronize=_synchronize,
    NPUGraph=NPUGraph,
    graph=_graph,
    Stream=lambda: "a side stream",
)
