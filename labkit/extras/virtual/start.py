"""Start the virtual NPU in this process."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from pathlib import Path

import torch

from labkit.ascend.chips import chip_named
from labkit.ascend.ops import operators
from labkit.errors import LabError
from labkit.extras.virtual import torch_atb, torch_npu
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.registration import register_device
from labkit.extras.virtual.trace import Tracer

MAX_DEVICES = 16


def emulate(
    chip: str = "A2",
    *,
    devices: int = 1,
    trace: str | os.PathLike[str] | None = None,
    older_quantize: bool = False,
) -> None:
    """From here on `import torch_npu`, `.npu()` and `device="npu"` work, on that chip's model.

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
        register_device()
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
    prefix = f"{__package__}."
    inner = pkgutil.walk_packages(torch_npu.__path__, f"{torch_npu.__name__}.")
    for name in (torch_npu.__name__, torch_atb.__name__, *(module.name for module in inner)):
        sys.modules[name.removeprefix(prefix)] = importlib.import_module(name)
    for name in operators():
        if name.startswith("npu_"):
            setattr(torch.ops.npu, name, getattr(torch_npu, name))
