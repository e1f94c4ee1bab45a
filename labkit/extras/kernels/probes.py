"""Calls whose results on a device would settle what the vendor's source leaves open."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, int8

from labkit.ascend.dtypes import FLOAT8_E8M0, HIFLOAT8
from labkit.ascend.formats.scales import pack_word
from labkit.ascend.layouts import NZ
from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call

_COUNTS = [12, 0, 20]  # the rows of each expert in a grouped matmul
_E, _M = len(_COUNTS), sum(_COUNTS)


@dataclass(frozen=True)
class Probe:
    question: str
    call: Operator

    @property
    def name(self) -> str:
        return f"{self.call.name}: {self.question}"


def probes() -> list[Probe]:
    """Return the probes for every chip. An operator's contract decides which a chip takes."""
    kinds = _casts, _grouped_matmuls, _int4_packing, _matmuls, _norms, _quantizers, _swiglus
    found: list[Probe] = []
    for kind in kinds:
        # Each kind starts from the seed, so a new probe leaves the data of other kinds alone.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            found += kind()
    return found


def probe(question: str, operator: str, *args: Any, **kwargs: Any) -> Probe:
    """Make a probe from the question that it settles and a call's arguments."""
    return Probe(question, make_call(operator, args, kwargs))


def _random_codes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=int8)


def _casts() -> Iterator[Probe]:
    edges = torch.tensor([[2049.0, 2051.0, 1.0625, 1.1875, -2.5, 500.0, 1e5, -1e5]])
    yield probe("ties and overflow", "npu_dtype_cast", edges, torch.float16)
    yield probe("ties and overflow in FP8", "npu_dtype_cast", edges, torch.float8_e4m3fn)
    yield probe("ties and overflow in HiFloat8", "npu_dtype_cast", edges, HIFLOAT8)
    yield probe("a ragged matrix in NZ", "npu_format_cast", _random_codes(17, 33), NZ)


def _grouped_matmuls() -> Iterator[Probe]:
    yield _grouped(
        "float16, with an empty group", torch.randn(_M, 64).half(), torch.randn(_E, 64, 32).half()
    )
    yield _grouped(
        "order of the scales, with an empty group",
        _random_codes(_M, 256),
        _random_codes(_E, 256, 64),
        scale=[(torch.rand(_E, 64) + 0.5) / 1000],
        per_token_scale=[torch.rand(_M)],
        output_dtype=torch.float16,
    )
    yield _w4a8("W4A8 by group sums in float16", groups=2, n=64)
    yield _w4a8("W4A8 with few rows goes through as nibbles", groups=1, n=64)
    yield _w4a8("W4A8 with many rows floors the scale to bfloat16", groups=1, n=32)
    for question, n in (("int8 weights are rounded to float16", 64), ("x as two int8 terms", 1024)):
        yield _grouped(
            question,
            torch.randn(_M, 128).half(),
            _random_codes(_E, 128, n),
            antiquant_scale=[(torch.rand(_E, n) / 100).half()],
            antiquant_offset=[torch.randn(_E, n).half()],
        )
    yield _grouped(
        "MXFP8",
        torch.randn(_M, 128).to(torch.float8_e4m3fn),
        torch.randn(_E, 128, 32).to(torch.float8_e4m3fn),
        scale=[torch.randint(124, 130, (_E, 2, 32, 2), dtype=torch.uint8)],
        per_token_scale=[torch.randint(124, 130, (_M, 2, 2), dtype=torch.uint8)],
        scale_dtype=FLOAT8_E8M0,
        per_token_scale_dtype=FLOAT8_E8M0,
        output_dtype=torch.bfloat16,
    )


def _w4a8(question: str, groups: int, n: int) -> Probe:
    return _grouped(
        question,
        _random_codes(_M, 512),
        _random_codes(_E, 512, n // 2).view(torch.int32),
        scale=[pack_word((torch.rand(_E, groups, n) + 0.5) / 100)],
        bias=[torch.randn(_E, n)],
        per_token_scale=[torch.rand(_M)],
        output_dtype=torch.bfloat16,
    )


def _grouped(question: str, x: Tensor, weight: Tensor, **options: Any) -> Probe:
    return probe(
        question,
        "npu_grouped_matmul",
        [x],
        [weight],
        group_list=torch.tensor(_COUNTS),
        group_list_type=1,
        group_type=0,
        split_item=2,
        **options,
    )


def _int4_packing() -> Iterator[Probe]:
    weight = torch.randint(-8, 8, (16, 64), dtype=torch.int32)
    yield probe("order of the nibbles", "npu_convert_weight_to_int4pack", weight)


def _matmuls() -> Iterator[Probe]:
    a, b, scale = _random_codes(32, 256), _random_codes(256, 64), (torch.rand(64) + 0.5) / 1000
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
        x, token = _random_codes(m, 64), torch.rand(m)
        yield probe(
            f"scale order, M = {m}",
            matmul,
            x,
            _random_codes(64, 64),
            scale,
            pertoken_scale=token,
            **half,
        )
    int4 = _random_codes(256, 32).view(torch.int32)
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
    experts = torch.stack([weight, weight, weight.flip(0)]), scale.repeat(3, 1)
    totals = torch.tensor([7, 7, 32])
    yield probe("an idle expert", "npu_quant_grouped_matmul_dequant", x, *experts, totals)
    for m in (1, 4):
        yield probe(
            f"M = {32 * m}", "npu_weight_quant_batchmatmul", x.repeat(m, 1), b, scale.half()
        )
    bias = torch.randint(-999, 999, (1, 64), dtype=torch.int32)
    yield probe("fixpipe", "atb_linear", a, weight, pack_word(scale), out_dtype=float16, bias=bias)
    yield probe(
        "the reported crash",
        "atb_linear",
        _random_codes(3, 7),
        _random_codes(9, 7),
        -torch.rand(9),
        out_dtype=bfloat16,
    )
    yield probe(
        "ReLU, negative scale", "pypto_matmul", a, b, float16, bias=bias, scale=-0.0123, relu=True
    )


def _norm_inputs(rows: int, dtype: torch.dtype) -> list[Tensor]:
    return [torch.randn(shape).to(dtype) for shape in ((rows, 256), (rows, 256), (256,))]


def _norms() -> Iterator[Probe]:
    scales = (torch.rand(256) + 1) / 64
    zero_points = torch.randint(-8, 8, (256,), dtype=torch.int32)
    for question, rows, dtype in (
        ("width of the norm", 64, torch.float16),
        ("rounding of the sum, few rows", 16, torch.bfloat16),
        ("rounding of the sum, many rows", 64, torch.bfloat16),
    ):
        yield probe(
            question, "npu_add_rms_norm_quant", *_norm_inputs(rows, dtype), scales, zero_points
        )
    yield probe(
        "width of the norm, with beta",
        "npu_add_rms_norm_dynamic_quant",
        *_norm_inputs(64, torch.float16),
        beta=torch.randn(256).half(),
        output_mask=[True, False],
    )


def _rows(*starts: list[float]) -> Tensor:
    return torch.tensor([start + [0.0] * (128 - len(start)) for start in starts], dtype=float16)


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
        yield probe(question, "npu_quantize", x, scale.half(), None, torch.qint8, axis=1)
        yield probe(question, "_npu_quantize_per_tensor", x, scale.half(), zero, y)
        for dynamic in ("quant", "quant_asymmetric", "block_quant", "mx_quant"):
            yield probe(question, f"npu_dynamic_{dynamic}", x)
    # Quotients within an ulp or two of a half show how exact the divider is.
    step = torch.rand(127) + 0.1
    near = torch.tensor(halves) * step * (1 + torch.arange(-2, 3)[:, None] * 2.0**-23)
    yield probe("quotients beside a tie", "npu_quantize", near, step, None, torch.qint8, axis=1)
    ties, ones = inputs["ties"], torch.ones(128).half()
    yield probe(
        "ties, multiply mode",
        "npu_quantize",
        ties,
        ones,
        ones,
        torch.qint8,
        axis=-1,
        div_mode=False,
    )
    yield probe(
        "zero scale", "npu_quantize", _rows([0, 1, -1]), ones * 0, None, torch.qint8, axis=1
    )
    yield probe("nibble order", "npu_dynamic_quant", ties, dst_type=torch.quint4x2)
    yield probe("HiFloat8 ties", "npu_quantize", ties, ones, None, HIFLOAT8, axis=1)
    yield probe("long rows", "npu_dynamic_quant", torch.randn(8, 16384).half())
    yield probe("overflow", "npu_anti_quant", _random_codes(2, 128), torch.full((128,), 1000.0))
    offsets = torch.tensor(halves) * 5
    yield probe("offset ties and range", "npu_trans_quant_param", torch.randn(127), offsets)


def _swiglus() -> Iterator[Probe]:
    sums = torch.randint(-20000, 20000, (32, 256), dtype=torch.int32)
    scales, tokens = (torch.rand(3, 256) + 0.5) / 10000, torch.rand(32) + 0.5
    dynamic = {"activation_scale": tokens, "activate_left": True, "quant_mode": 1}
    name = "npu_dequant_swiglu_quant"
    yield probe("the error of exp", name, sums, weight_scale=scales[0], **dynamic)
    counts = torch.tensor([12, 0, 20])
    yield probe("an empty group", name, sums, weight_scale=scales, group_index=counts, **dynamic)

    # Tiles laid out by hand need no format cast on the device.
    x, tiles, ends = _random_codes(32, 64), _random_codes(3, 8, 4, 16, 32), counts.cumsum(0)
    name = "npu_grouped_matmul_swiglu_quant"
    yield probe("NZ tiles, and rounding through float16", name, x, tiles, ends, scales, tokens)
    yield probe("NZ tiles, and rounding once", f"{name}_v2", x, [tiles], [scales], tokens, ends)
