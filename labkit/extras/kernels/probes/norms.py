"""Probes of the quantizers that add a residual and take the RMS norm."""

from collections.abc import Iterator

import torch
from torch import Tensor

from labkit.extras.kernels.probes.core import Probe, probe


def _inputs(rows: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in ((rows, 256), (rows, 256), (256,))]


def probes() -> Iterator[Probe]:
    scales = (torch.rand(256) + 1) / 64
    zero_points = torch.randint(-8, 8, (256,), dtype=torch.int32)
    for question, rows, dtype in (
        ("width of the norm", 64, torch.float16),
        ("rounding of the sum, few rows", 16, torch.bfloat16),
        ("rounding of the sum, many rows", 64, torch.bfloat16),
    ):
        yield probe(question, "npu_add_rms_norm_quant", *_inputs(rows, dtype), scales, zero_points)
    yield probe(
        "width of the norm, with beta",
        "npu_add_rms_norm_dynamic_quant",
        *_inputs(64, torch.float16),
        beta=torch.randn(256).half(),
        output_mask=[True, False],
    )
