"""Start the virtual NPU in this process: make "npu" a device of torch, and trace its calls."""

import importlib
import importlib.util
import os
import pkgutil
import sys
import warnings
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import backend_registration
from torch.utils._pytree import tree_map_only

from labkit.ascend.chips import chip_named
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops import operators
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import write_case
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.extras.virtual import torch_atb, torch_npu
from labkit.extras.virtual.autocast import register_autocast
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.tensor import DeviceTensor, on_host
from labkit.extras.virtual.torch_npu import npu
from labkit.files.writing import destination, is_unused

MAX_DEVICES = 16
_SET_UP = "_setup_privateuseone_for_python_backend"
MAX_CASES = 1000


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
    prefix = f"{__package__}."
    inner = pkgutil.walk_packages(torch_npu.__path__, f"{torch_npu.__name__}.")
    for name in (torch_npu.__name__, torch_atb.__name__, *(module.name for module in inner)):
        sys.modules[name.removeprefix(prefix)] = importlib.import_module(name)
    for name in operators():
        if name.startswith("npu_"):
            setattr(torch.ops.npu, name, getattr(torch_npu, name))


@cache
def _register_device() -> list[torch.library.Library]:
    """Make "npu" a device of torch, for good. Its kernels last while the cache holds them."""
    if not hasattr(backend_registration, _SET_UP):
        raise LabError(
            f"torch {torch.__version__} is too old for the virtual NPU: it cannot add a device "
            "from Python. Install torch 2.13. In a clone that uses the host's torch, delete .venv "
            "and run `LABKIT_ROUTE=venv ./lab`. Or call the operators on labkit.backend()."
        )
    getattr(backend_registration, _SET_UP)("npu", backend_module=npu)
    # Every other operation starts from a tensor that one of these has made.
    library = torch.library.Library("aten", "IMPL")
    library.impl("empty.memory_format", _empty, "PrivateUse1")
    library.impl("empty_strided", _empty_strided, "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    torch.load = _load_through_the_host(torch.load)
    Module._apply = _keeping_parameters(Module._apply)  # type: ignore[method-assign]
    return [library, *register_autocast()]


def _empty(size: Any, *, device: torch.device, **options: Any) -> Tensor:
    return DeviceTensor(torch.empty(size, device="cpu", **options), machine.index(device.index))


def _empty_strided(size: Any, stride: Any, *, device: torch.device, **options: Any) -> Tensor:
    host = torch.empty_strided(size, stride, device="cpu", **options)
    return DeviceTensor(host, machine.index(device.index))


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Reached by torch.tensor(..., device="npu"), which passes over the subclass."""
    machine.wait("A copy to or from the host")
    on_host(target).copy_(on_host(source))
    return target


def _load_through_the_host(load: Any) -> Any:
    """torch.load moves bare storages, and the virtual device has none."""

    @wraps(load)
    def load_to(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not str(map_location).startswith("npu"):
            return load(f, map_location, *args, **kwargs)
        loaded = load(f, "cpu", *args, **kwargs)
        return tree_map_only(Tensor, lambda tensor: tensor.to(map_location), loaded)

    return load_to


def _keeping_parameters(apply: Any) -> Any:
    """On a device a parameter stays the same object, which ties and optimizers rely on.

    torch makes a new one when the type changes, as it does between Tensor and DeviceTensor.
    """

    @wraps(apply)
    def apply_in_place(module: Module, *args: Any, **kwargs: Any) -> Module:
        before: dict[str, Any] = dict(module._parameters)
        apply(module, *args, **kwargs)
        for name, old in before.items():
            new: Any = module._parameters[name]
            if new is not old and {old.device.type, new.device.type} == {"cpu", "npu"}:
                _exchange(old, new)
                module._parameters[name] = old
        return module

    return apply_in_place


def _exchange(old: Tensor, new: Tensor) -> None:
    """Swap their contents. torch.utils.swap_tensors refuses while an earlier output is alive."""
    own = {name: value for name, value in vars(old).items() if name not in ("host", "_is_param")}
    old.__class__, new.__class__ = new.__class__, old.__class__
    old.__dict__, new.__dict__ = own | vars(new), vars(old)
    torch._C._swap_tensor_impl(old, new)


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
