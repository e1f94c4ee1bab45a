"""Calls whose results on a device would settle what the vendor's source leaves open."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, int8

from labkit.formats.scales import pack_word
from labkit.ops import make_call
from labkit.ops.core.dtypes import FLOAT8_E8M0, HIFLOAT8
from labkit.ops.core.operator import Operator


@dataclass(frozen=True)
class Probe:
    question: str
    call: Operator

    @property
    def name(self) -> str:
        return f"{self.call.name}: {self.question}"


def probes() -> list[Probe]:
    """For every chip; the contract decides which a given chip takes."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return [*_quantizers(), *_matmuls()]


def _probe(question: str, operator: str, *args: Any, **kwargs: Any) -> Probe:
    return Probe(question, make_call(operator, args, kwargs))


def _rows(*starts: list[float]) -> Tensor:
    return torch.tensor([start + [0.0] * (128 - len(start)) for start in starts], dtype=float16)


def _codes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=int8)


def _quantizers() -> Iterator[Probe]:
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
        yield _probe(question, "npu_quantize", x, scale.half(), None, torch.qint8, 1)
        yield _probe(question, "_npu_quantize_per_tensor", x, scale.half(), zero, y)
        for dynamic in ("quant", "quant_asymmetric", "block_quant", "mx_quant"):
            yield _probe(question, f"npu_dynamic_{dynamic}", x)
    # Quotients within an ulp or two of a half show how exact the divider is.
    step = torch.rand(127) + 0.1
    near = torch.tensor(halves) * step * (1 + torch.arange(-2, 3)[:, None] * 2.0**-23)
    yield _probe("quotients beside a tie", "npu_quantize", near, step, None, torch.qint8, 1)
    ties, ones = inputs["ties"], torch.ones(128).half()
    yield _probe("ties, multiply mode", "npu_quantize", ties, ones, ones, torch.qint8, -1, False)
    yield _probe("zero scale", "npu_quantize", _rows([0, 1, -1]), ones * 0, None, torch.qint8, 1)
    yield _probe("nibble order", "npu_dynamic_quant", ties, dst_type=torch.quint4x2)
    yield _probe("HiFloat8 ties", "npu_quantize", ties, ones, None, HIFLOAT8, 1)
    yield _probe("long rows", "npu_dynamic_quant", torch.randn(8, 16384).half())
    yield _probe("overflow", "npu_anti_quant", _codes(2, 128), torch.full((128,), 1000.0))
    offsets = torch.tensor(halves) * 5
    yield _probe("offset ties and range", "npu_trans_quant_param", torch.randn(127), offsets)


def _matmuls() -> Iterator[Probe]:
    a, b, scale = _codes(32, 256), _codes(256, 64), (torch.rand(64) + 0.5) / 1000
    matmul, half = "npu_quant_matmul", {"output_dtype": float16}
    yield _probe("int8 ties", matmul, a // 64, b // 64, torch.full((64,), 0.5))
    yield _probe(
        "int8 offset and overflow", matmul, a, b, scale * 4, offset=torch.full((64,), -200.0)
    )
    yield _probe("19-bit scale", matmul, a, b, scale, **half)
    yield _probe("fixpipe overflow", matmul, a, b, scale * 1000, **half)
    yield _probe(
        "packed offset, fp16 out", matmul, a, b, pack_word(scale, torch.full((64,), 5.0)), **half
    )
    yield _probe(
        "vector overflow", matmul, a, b, scale, pertoken_scale=torch.full((32,), 1e3), **half
    )
    for m in (16, 1024):
        x, token = _codes(m, 64), torch.rand(m)
        yield _probe(
            f"scale order, M = {m}", matmul, x, _codes(64, 64), scale, pertoken_scale=token, **half
        )
    int4 = _codes(256, 32).view(torch.int32)
    w4a8 = {"offset": torch.randn(64), "pertoken_scale": torch.rand(32)}
    yield _probe("int4 weights", matmul, a, int4, pack_word(scale), **w4a8, **half)
    a8, b8 = (t.float().to(torch.float8_e4m3fn) for t in (a, b))
    yield _probe(
        "FP8 sums", matmul, a8, b8, scale, pertoken_scale=torch.rand(32), output_dtype=torch.float32
    )
    x_bytes, w_bytes = (torch.randint(120, 128, s).byte() for s in ((32, 4, 2), (4, 64, 2)))
    mx = {
        "scale_dtype": FLOAT8_E8M0,
        "pertoken_scale_dtype": FLOAT8_E8M0,
        "group_sizes": [1, 1, 32],
    }
    yield _probe("MX sums", matmul, a8, b8, w_bytes, pertoken_scale=x_bytes, **mx, **half)

    x, weight = torch.randn(32, 256).half(), b.T.contiguous()
    x[0] = 0
    yield _probe("zero row and division", "npu_quant_matmul_dequant", x, weight, scale)
    for m in (1, 4):
        yield _probe(
            f"M = {32 * m}", "npu_weight_quant_batchmatmul", x.repeat(m, 1), b, scale.half()
        )
    bias = torch.randint(-999, 999, (1, 64), dtype=torch.int32)
    yield _probe("fixpipe", "atb_linear", a, weight, pack_word(scale), out_dtype=float16, bias=bias)
    yield _probe(
        "the reported crash",
        "atb_linear",
        _codes(3, 7),
        _codes(9, 7),
        -torch.rand(9),
        out_dtype=bfloat16,
    )
    yield _probe(
        "ReLU, negative scale", "pypto_matmul", a, b, float16, bias=bias, scale=-0.0123, relu=True
    )
