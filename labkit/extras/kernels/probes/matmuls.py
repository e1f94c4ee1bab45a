"""Probes of the dense matmuls."""

from collections.abc import Iterator

import torch
from torch import bfloat16, float16

from labkit.ascend.dtypes import FLOAT8_E8M0
from labkit.ascend.formats.scales import pack_word
from labkit.extras.kernels.probes.core import Probe, probe, random_codes


def probes() -> Iterator[Probe]:
    a, b, scale = random_codes(32, 256), random_codes(256, 64), (torch.rand(64) + 0.5) / 1000
    matmul, half = "npu_quant_matmul", {"output_dtype": float16}
    yield probe("int8 ties", matmul, a // 64, b // 64, torch.full((64,), 0.5))
    yield probe(
        "int8 offset and overflow", matmul, a, b, scale * 4, offset=torch.full((64,), -200.0)
    )
    yield probe("19-bit scale", matmul, a, b, scale, **half)
    yield probe("fixpipe overflow", matmul, a, b, scale * 1000, **half)
    yield probe(
        "packed offset, fp16 out", matmul, a, b, pack_word(scale, torch.full((64,), 5.0)), **half
    )
    yield probe(
        "vector overflow", matmul, a, b, scale, pertoken_scale=torch.full((32,), 1e3), **half
    )
    for m in (16, 1024):
        x, token = random_codes(m, 64), torch.rand(m)
        yield probe(
            f"scale order, M = {m}",
            matmul,
            x,
            random_codes(64, 64),
            scale,
            pertoken_scale=token,
            **half,
        )
    int4 = random_codes(256, 32).view(torch.int32)
    w4a8 = {"offset": torch.randn(64), "pertoken_scale": torch.rand(32)}
    yield probe("int4 weights", matmul, a, int4, pack_word(scale), **w4a8, **half)
    a8, b8 = (t.float().to(torch.float8_e4m3fn) for t in (a, b))
    yield probe(
        "FP8 sums", matmul, a8, b8, scale, pertoken_scale=torch.rand(32), output_dtype=torch.float32
    )
    x_bytes, w_bytes = (torch.randint(120, 128, s).byte() for s in ((32, 4, 2), (4, 64, 2)))
    mx = {
        "scale_dtype": FLOAT8_E8M0,
        "pertoken_scale_dtype": FLOAT8_E8M0,
        "group_sizes": [1, 1, 32],
    }
    yield probe("MX sums", matmul, a8, b8, w_bytes, pertoken_scale=x_bytes, **mx, **half)

    x, weight = torch.randn(32, 256).half(), b.T.contiguous()
    x[0] = 0
    yield probe("zero row and division", "npu_quant_matmul_dequant", x, weight, scale)
    for m in (1, 4):
        yield probe(
            f"M = {32 * m}", "npu_weight_quant_batchmatmul", x.repeat(m, 1), b, scale.half()
        )
    bias = torch.randint(-999, 999, (1, 64), dtype=torch.int32)
    yield probe("fixpipe", "atb_linear", a, weight, pack_word(scale), out_dtype=float16, bias=bias)
    yield probe(
        "the reported crash",
        "atb_linear",
        random_codes(3, 7),
        random_codes(9, 7),
        -torch.rand(9),
        out_dtype=bfloat16,
    )
    yield probe(
        "ReLU, negative scale", "pypto_matmul", a, b, float16, bias=bias, scale=-0.0123, relu=True
    )
