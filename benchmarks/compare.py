"""The peak memory of `labkit.compare`, for each value compared. Linux only."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import torch

import labkit
from benchmarks.measure import Row, in_child
from benchmarks.memory import MIB, WIDTH, resident_mib

ROWS, TARGET_BYTES = 2048, 24
# The dtypes of the observed tensor, the golden and any baseline.
_CASES = {
    "float16": (torch.float16, torch.float16),
    "float16 against float32": (torch.float16, torch.float32),
    "float32 against float64, with a baseline": (torch.float32, torch.float64, torch.float32),
    "int8": (torch.int8, torch.int8),
    "int8 against float64": (torch.int8, torch.float64),
}


def bytes_a_value() -> dict[str, float]:
    found = {}
    for name, dtypes in _CASES.items():
        for m in (32, ROWS):  # the first loads code and starts threads
            exact = 20 * torch.randn(m, WIDTH)
            y, golden, *baseline = ((exact + torch.rand_like(exact) / 99).to(d) for d in dtypes)
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = resident_mib()
            labkit.compare(y, golden, baseline=baseline[0] if baseline else None)
            found[name] = (resident_mib("VmHWM") - before) * MIB / y.numel()
    return found


def rows() -> Iterator[Row]:
    for name, size in in_child(bytes_a_value).items():
        work, limit = f"Peak extra memory of `compare`, {name}", f"{TARGET_BYTES} bytes"
        yield Row(work, f"{size:.1f} bytes a value", limit, size / TARGET_BYTES, 1, False)
