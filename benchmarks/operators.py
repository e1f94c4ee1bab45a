"""The exact model against the inexact tools that people would use instead."""

from collections.abc import Iterator
from functools import partial

import en_dtypes
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.quantization.quant_primitives import (
    MappingType,
    choose_qparams_affine,
    quantize_affine,
)

import labkit
from benchmarks.measure import Row, faster, in_child, interleaved
from labkit.ascend.cube import uses_int_mm

SIZE = 4096


def matmul_ms() -> list[float]:
    torch.manual_seed(0)
    x, weight = (torch.randint(-128, 128, (m, SIZE), dtype=torch.int8) for m in (512, SIZE))
    scale, npu = torch.rand(SIZE) / 1e4, labkit.backend("A2")
    return interleaved(
        lambda: npu.npu_quant_matmul(x, weight.T, scale, output_dtype=torch.float16),
        lambda: (torch.matmul(x.int(), weight.T.int()) * scale).half(),
        rounds=3,
    )


def matmul_without_onednn_ms() -> list[float]:
    uses_int_mm()  # a choice made before the switch must not outlive it
    torch.backends.mkldnn.enabled = False
    return matmul_ms()


def matmul_with_slow_int_mm_ms() -> list[float]:
    """The stand-in is the golden's own product, so picking it would give a ratio near 1."""
    torch._int_mm = lambda a, b: a.int() @ b.int()
    return matmul_ms()


def matmul_rows() -> Iterator[Row]:
    work, golden = "`npu_quant_matmul`, 512×4096×4096", "int32 `matmul`"
    route, target = ("`_int_mm`", 20) if uses_int_mm() else ("float32", 4)
    ours, theirs = matmul_ms()
    yield faster(f"{work}, by {route}", ours, golden, theirs, target)
    avx2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
    for case, function, environment in (
        ("without VNNI", matmul_ms, avx2),
        ("with oneDNN off", matmul_without_onednn_ms, {}),
        ("with a slow, exact `_int_mm`", matmul_with_slow_int_mm_ms, {}),
    ):
        ours, theirs = in_child(function, **environment)
        yield faster(f"The same, {case}", ours, golden, theirs, 4)


def rows() -> Iterator[Row]:
    yield from matmul_rows()

    torch.manual_seed(0)
    x, a2, newest = torch.randn(SIZE, SIZE).bfloat16(), labkit.backend("A2"), labkit.backend("950")

    def affine() -> torch.Tensor:
        scale, zero = choose_qparams_affine(x, MappingType.SYMMETRIC, (1, SIZE), torch.int8)
        return quantize_affine(x, (1, SIZE), scale, zero, torch.int8)

    ours, theirs = interleaved(lambda: a2.npu_dynamic_quant(x), affine, rounds=21)
    yield faster("`npu_dynamic_quant`, 4096×4096 bf16", ours, "torchao", theirs, 5)
    for name, dtype, target in (
        ("MXFP8", torch.float8_e4m3fn, 4),
        ("MXFP4", torch.float4_e2m1fn_x2, 5),
    ):
        ours, theirs = interleaved(
            partial(newest.npu_dynamic_mx_quant, x, dst_type=dtype), partial(to_mx, x, dtype, 32)
        )
        yield faster(f"{name}, same size", ours, "torchao's `to_mx`", theirs, target)
    array, one = x.float().numpy(), torch.ones(1)
    ours, theirs = interleaved(
        lambda: newest.npu_quantize(x, one, None, newest.hifloat8),
        lambda: array.astype(en_dtypes.hifloat8),
    )
    yield faster("HiFloat8, same size", ours, "en-dtypes", theirs, 5)
