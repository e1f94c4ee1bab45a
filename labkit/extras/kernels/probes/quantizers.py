"""Probes of the quantizers."""

from collections.abc import Iterator
from math import inf, nan

import torch
from torch import Tensor, float16, int8

from labkit.ascend.dtypes import HIFLOAT8
from labkit.extras.kernels.probes.core import Probe, probe, random_codes


def _rows(*starts: list[float]) -> Tensor:
    return torch.tensor([start + [0.0] * (128 - len(start)) for start in starts], dtype=float16)


def probes() -> Iterator[Probe]:
    halves = torch.arange(-63.5, 63).tolist()
    inputs = {
        "ties": _rows([127.0, *halves]),
        "zero and constant rows": _rows([0.0], [3.0] * 128, [2e-6]),
        "overflow and NaN": _rows([6e4, -6e4, 1], [inf, -inf, 1], [nan, 1, -2]),
        "division": torch.randn(64, 128).half() * 20,
    }
    for question, x in inputs.items():
        scale = torch.rand(128) + 0.1 if question == "division" else torch.ones(128)
        zero, y = torch.full((128,), 3, dtype=int8), torch.zeros_like(x, dtype=int8)
        yield probe(question, "npu_quantize", x, scale.half(), None, torch.qint8, 1)
        yield probe(question, "_npu_quantize_per_tensor", x, scale.half(), zero, y)
        for dynamic in ("quant", "quant_asymmetric", "block_quant", "mx_quant"):
            yield probe(question, f"npu_dynamic_{dynamic}", x)
    # Quotients within an ulp or two of a half show how exact the divider is.
    step = torch.rand(127) + 0.1
    near = torch.tensor(halves) * step * (1 + torch.arange(-2, 3)[:, None] * 2.0**-23)
    yield probe("quotients beside a tie", "npu_quantize", near, step, None, torch.qint8, 1)
    ties, ones = inputs["ties"], torch.ones(128).half()
    yield probe("ties, multiply mode", "npu_quantize", ties, ones, ones, torch.qint8, -1, False)
    yield probe("zero scale", "npu_quantize", _rows([0, 1, -1]), ones * 0, None, torch.qint8, 1)
    yield probe("nibble order", "npu_dynamic_quant", ties, dst_type=torch.quint4x2)
    yield probe("HiFloat8 ties", "npu_quantize", ties, ones, None, HIFLOAT8, 1)
    yield probe("long rows", "npu_dynamic_quant", torch.randn(8, 16384).half())
    yield probe("overflow", "npu_anti_quant", random_codes(2, 128), torch.full((128,), 1000.0))
    offsets = torch.tensor(halves) * 5
    yield probe("offset ties and range", "npu_trans_quant_param", torch.randn(127), offsets)
