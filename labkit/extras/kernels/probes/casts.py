"""Probes of the two casts."""

from collections.abc import Iterator

import torch

from labkit.ascend.dtypes import HIFLOAT8
from labkit.ascend.layouts import NZ
from labkit.extras.kernels.probes.core import Probe, probe, random_codes


def probes() -> Iterator[Probe]:
    edges = torch.tensor([[2049.0, 2051.0, 1.0625, 1.1875, -2.5, 500.0, 1e5, -1e5]])
    yield probe("ties and overflow", "npu_dtype_cast", edges, torch.float16)
    yield probe("ties and overflow in FP8", "npu_dtype_cast", edges, torch.float8_e4m3fn)
    yield probe("ties and overflow in HiFloat8", "npu_dtype_cast", edges, HIFLOAT8)
    yield probe("a ragged matrix in NZ", "npu_format_cast", random_codes(17, 33), NZ)
