"""Where operators run: on an NPU through torch_npu, or on the CPU model of a chip."""

import re
from dataclasses import replace

from labkit.ascend.backends.base import Backend, CpuBackend
from labkit.ascend.backends.npu import NotInstalledError, NpuBackend
from labkit.ascend.chips import CHIPS, Chip, chip_named
from labkit.errors import LabError


def backend(name: str | None = None, *, token_scale_first: bool = False) -> Backend:
    """Return the operators, under torch_npu's names.

    With no name: the NPU if there is one, else the CPU model of A2. "310P", "A2", "A3" or "950"
    is that chip's model. "npu:0" is that device, or an error that says why not.

    A2's tiler picks between two orders for the scales of a per-token matmul. The model takes
    (sum * scale) * token_scale, or with `token_scale_first` the order of the small-M kernel.
    """
    chosen = choose_backend(name)
    if token_scale_first and isinstance(chosen, CpuBackend):
        chosen.chip = replace(chosen.chip, token_scale_first=True)
    return chosen


def choose_backend(name: str | None, home_chip: str = "A2") -> Backend:
    """Return the back end named. With none named: the NPU, or else the model of `home_chip`."""
    if device := re.fullmatch(r"npu(?::(\d+))?", str(name).lower()):
        return NpuBackend(int(device[1]) if device[1] else None)
    if name in (None, "auto"):
        try:
            return NpuBackend()
        except NotInstalledError:
            return CpuBackend(chip_named(home_chip))
        except LabError as error:
            return CpuBackend(chip_named(home_chip), reason=str(error))
    if str(name).upper() not in CHIPS:
        raise LabError(f"Unknown back end {name!r}. Choose {', '.join(CHIPS)} or 'npu:0'.")
    return CpuBackend(chip_named(str(name)))


def host_chip() -> Chip | None:
    """Return the chip of this host's NPU, real or virtual, or None if it has none that works."""
    try:
        return NpuBackend().chip
    except LabError:
        return None
