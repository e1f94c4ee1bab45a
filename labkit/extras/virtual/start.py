"""Start the virtual NPU in this process: make "npu" a device of torch, and trace its calls."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from functools import cache
from pathlib import Path

import torch
from torch.utils import backend_registration

from labkit.ascend.chips import chip_named
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import write_case
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.extras.virtual import torch_npu, torchair
from labkit.extras.virtual.accelerator import register_accelerator
from labkit.extras.virtual.autocast import register_autocast
from labkit.extras.virtual.kernels import register_kernels
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu import npu
from labkit.extras.virtual.torch_npu.names import NPU_OPERATORS
from labkit.files.writing import destination, is_unused

MAX_DEVICES = 16
_SET_UP = "_setup_privateuseone_for_python_backend"
MAX_CASES = 1000
_PACKAGES = ("torch_npu", "torch_atb", "torchair", "pypto")


def emulate(
    chip: str = "A2",
    *,
    devices: int = 1,
    trace: str | os.PathLike[str] | None = None,
    older_quantize: bool = False,
) -> None:
    """Make `import torch_npu`, `.npu()` and `device="npu"` work, on that chip's model.

    Call it again to change the chip; tensors stay where they are. With `trace`, each quantized
    call is saved as a case in that folder. `older_quantize` makes npu_quantize as strict as in
    torch_npu 2.7.1 to 2.9.0. Only a new process is free of the virtual NPU again.
    """
    target = chip_named(chip)
    if devices not in range(1, MAX_DEVICES + 1):
        raise LabError(f"devices is {devices!r}. Choose from 1 to {MAX_DEVICES}.")
    tracers = [] if trace is None else [Tracer(Path(trace))]
    if sys.modules.get("torch_npu") is not torch_npu:
        _check_for_a_real_one()
        _register_device()
        _offer_modules()
    machine.chip, machine.devices, machine.device = target, devices, 0
    machine.older_quantize = older_quantize
    machine.tracers[:] = tracers


def _check_for_a_real_one() -> None:
    if "torch_npu" in sys.modules:
        raise LabError(
            "The real torch_npu is loaded, and labkit does not replace it. To emulate here, start "
            "Python with TORCH_DEVICE_BACKEND_AUTOLOAD=0, and call this before importing it."
        )
    if importlib.util.find_spec("torch_npu"):
        warnings.warn("The virtual NPU hides the installed torch_npu from now on.", stacklevel=3)


def _offer_modules() -> None:
    """Let scripts import the vendor's packages by their own names."""
    prefix = f"{__package__}."
    for package in _PACKAGES:
        module = importlib.import_module(prefix + package)
        inner = pkgutil.walk_packages(getattr(module, "__path__", []), f"{module.__name__}.")
        for name in (module.__name__, *(each.name for each in inner)):
            if not name.endswith("transfer_to_npu"):  # importing that one changes torch
                sys.modules[name.removeprefix(prefix)] = importlib.import_module(name)
    for name in NPU_OPERATORS:
        setattr(torch.ops.npu, name, getattr(torch_npu, name))
    torchair.register_back_ends()


@cache
def _register_device() -> list[torch.library.Library]:
    """Make "npu" a device of torch, for good. Its kernels last while the cache holds them."""
    if not hasattr(backend_registration, _SET_UP):
        raise LabError(
            f"torch {torch.__version__} is too old for the virtual NPU: it cannot add a device "
            "from Python. Install torch 2.13. In a clone that uses the host's torch, delete .venv "
            "and run `LABKIT_ROUTE=venv ./lab`. Or call the operators on labkit.backend()."
        )
    # These read parts of torch that an older one lacks.
    from labkit.extras.virtual.backward import DeviceGuard, register_backward
    from labkit.extras.virtual.host import register_host_objects
    from labkit.extras.virtual.parameters import register_parameters

    getattr(backend_registration, _SET_UP)("npu", backend_module=npu, device_guard=DeviceGuard())
    register_parameters()
    register_host_objects()
    register_backward()
    register_accelerator()
    return [register_kernels(), *register_autocast()]


class Tracer:
    """Saves each quantized call of a script as a case."""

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
