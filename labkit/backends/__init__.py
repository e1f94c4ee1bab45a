"""Where operators run: on an NPU through torch_npu, or on the CPU model of a chip."""

import os
import re
from dataclasses import replace

from labkit.backends.base import Backend
from labkit.backends.cpu import CpuBackend
from labkit.backends.npu import NpuBackend
from labkit.errors import LabError
from labkit.ops.core.chips import CHIPS, chip_named


def backend(name: str | None = None, *, token_scale_first: bool = False) -> Backend:
    """The operators, under torch_npu's names.

    With no name: the NPU if there is one, else the CPU model of A2. "310P", "A2", "A3" or "950"
    is that chip's model. "npu:0" is that device, or an error that says why not.

    A2's tiler picks between two orders for the scales of a per-token matmul. The model takes
    (sum * scale) * token_scale, or with `token_scale_first` the order of the small-M kernel.
    """
    if device := re.fullmatch(r"npu(?::(\d+))?", str(name).lower()):
        return NpuBackend(int(device[1]) if device[1] else _default_device())
    reason = ""
    if name in (None, "auto"):
        try:
            return NpuBackend(_default_device())
        except LabError as error:
            name, reason = "A2", str(error)
    if str(name).upper() not in CHIPS:
        raise LabError(f"Unknown back end {name!r}. Choose {', '.join(CHIPS)} or 'npu:0'.")
    return CpuBackend(replace(chip_named(str(name)), token_scale_first=token_scale_first), reason)


def choose_backend(name: str | None, home_chip: str = "A2") -> Backend:
    """The back end named. With none named: the NPU, or else the model of `home_chip`."""
    chosen = backend(name)
    fell_back = name in (None, "auto") and isinstance(chosen, CpuBackend)
    return backend(home_chip) if fell_back else chosen


def _default_device() -> int:
    chosen = os.environ.get("TILE_FWK_DEVICE_ID", "")
    return int(chosen) if chosen.isdigit() else 0
