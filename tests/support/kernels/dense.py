"""The quantizers and the dense matmuls."""

import numpy as np
import torch

from tests.support.kernels.core import (
    BIAS,
    CLAMPING,
    ROUNDING,
    SUMS,
    Case,
    activations,
    added,
    codes,
    cut,
    early,
    f16,
    f32,
    fixpipe,
    half,
    inverse,
    kernel,
    nibbles,
    operands,
    product,
    saturated,
    size,
    swapped,
    whole,
    words,
)


@kernel(
    *ROUNDING,
    *CLAMPING,
    *BIAS,
    "reciprocal",
    "inverted-scale",
    "early-fp16",
    "offset-sign",
    "scale-width",
)
def quantize_divide(random):
    x = activations(random).astype(f32)
    scale = random.choice([1 / 8, 1 / 24, 7 / 120, 0.041], x.shape[1]).astype(f32)
    zero = random.integers(-9, 9, x.shape[1]).astype(np.int32)

    def run(fault):
        s = cut(scale) if fault == "scale-width" else scale
        ratio = {"reciprocal": x * (1 / s), "inverted-scale": x * s}.get(fault, x / s)
        return codes(early(ratio, fault) + added(zero, fault).astype(f32), fault)

    return Case("npu_quantize", (x, scale, zero, torch.qint8), run)


@kernel(*ROUNDING, *CLAMPING, "inverted-scale", "offset-sign", "nibble-order", "int4-offset")
def quantize_multiply_int4(random):
    x = activations(random, 8)
    scale, zero = random.choice([1, 0.5, 1.3], x.shape[1]).astype(f16), np.ones(x.shape[1], f16)

    def run(fault):
        wide, s = x.astype(f32), scale.astype(f32)
        ratio = wide / s if fault == "inverted-scale" else wide * s
        return nibbles(codes(ratio + added(zero, fault), fault, 7), fault)

    return Case("npu_quantize", (x, scale, zero, torch.quint4x2, -1, False), run)


@kernel(
    *ROUNDING,
    *CLAMPING,
    *BIAS,
    "reciprocal",
    "inverted-scale",
    "offset-sign",
    "early-fp16",
    "other-chip",
)
def quantize_per_tensor(random):
    x = activations(random)
    scale = random.uniform(0.04, 0.2, x.shape[1]).astype(f16)
    zero = random.integers(-9, 9, x.shape[1]).astype(np.int8)

    def run(fault):
        if fault == "other-chip":
            return codes(x.astype(f32) * (1 / scale) + zero, None)
        if fault == "early-fp16":  # here the chip is the narrow one
            return codes(x.astype(f32) / scale + zero, None)
        ratio = {"reciprocal": x * (1 / scale), "inverted-scale": x * scale}.get(fault, x / scale)
        return codes(ratio + added(zero, fault).astype(f16), fault)

    return Case("_npu_quantize_per_tensor", (x, scale, zero, np.zeros(x.shape, np.int8)), run)


def _dynamic(x, fault, top=127):
    wide = x.astype(f32)
    peak = np.abs(wide).max(-1, keepdims=True)
    scale, multiplier = peak * f32(1 / top), f32(top) / peak
    if fault == "other-chip":
        return codes(x * multiplier.astype(f16), "tie-rule"), scale[..., 0]
    if fault == "reciprocal":
        return codes(wide / (peak / f32(top)), None, top), (peak / f32(top))[..., 0]
    multiplier = cut(multiplier) if fault == "scale-width" else multiplier
    return codes(early(wide * multiplier, fault), fault, top), inverse(scale, fault)[..., 0]


@kernel(*ROUNDING, "reciprocal", "inverted-scale", "early-fp16", "scale-width", "other-chip")
def dynamic_quant(random):
    x = activations(random, 32)
    return Case("npu_dynamic_quant", (x,), lambda fault: _dynamic(x, fault))


@kernel(*ROUNDING, "nibble-order", "int4-offset")
def dynamic_quant_int4(random):
    x = activations(random, 8)

    def run(fault):
        y, scale = _dynamic(x, fault, 7)
        return nibbles(y, fault), scale

    return Case("npu_dynamic_quant", (x,), run, {"dst_type": torch.quint4x2})


@kernel(
    *ROUNDING,
    "narrow-range",
    "reciprocal",
    "inverted-scale",
    "early-fp16",
    "offset-sign",
    "other-chip",
)
def dynamic_quant_asymmetric(random):
    x = activations(random)
    wide = x.astype(f32)
    low, high = wide.min(1, keepdims=True), wide.max(1, keepdims=True)

    def run(fault):
        scale = (high - low) * f32(1 / 255) if fault == "other-chip" else (high - low) / f32(255)
        offset = 127 - high / scale
        ratio = wide / scale if fault in ("reciprocal", "other-chip") else wide * (1 / scale)
        y = codes(early(ratio, fault) + offset, fault)
        return y, inverse(scale, fault)[:, 0], added(offset, fault)[:, 0]

    return Case("npu_dynamic_quant_asymmetric", (x,), run)


@kernel(*ROUNDING, "reciprocal", "inverted-scale", "early-fp16", "other-chip")
def dynamic_block_quant(random):
    x = np.tile(activations(random), 5)
    x *= random.uniform(0.5, 1, x.shape[1]).astype(f16)
    blocks = np.pad(x.astype(f32), ((0, 0), (0, -x.shape[1] % 128))).reshape(len(x), -1, 128)
    peak = np.abs(blocks).max(-1, keepdims=True)

    def run(fault):
        scale, ratio = peak * f32(1 / 127), blocks * ((1 / peak) * f32(127))
        if fault in ("reciprocal", "other-chip"):
            scale = peak / f32(127)
            ratio = blocks / scale
        y = codes(early(ratio, fault), fault).reshape(len(x), -1)[:, : x.shape[1]]
        return y, inverse(scale, fault)[..., 0]

    return Case("npu_dynamic_block_quant", (x,), run)


@kernel(*ROUNDING, "nibble-order", "inverted-scale")
def dynamic_mx_quant(random):
    x = np.tile(activations(random, 32), 2)
    blocks, ladder = x.astype(float).reshape(len(x), -1, 32), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    power = np.floor(np.log2(np.abs(blocks).max(-1, keepdims=True))) - 2

    def run(fault):
        place = whole(np.interp(np.abs(blocks) / 2**power, ladder, range(8)), fault)
        y = (place + 8 * np.signbit(blocks)).reshape(x.shape)
        byte = 127 + (-power if fault == "inverted-scale" else power)
        return nibbles(y, fault, np.uint8), byte.astype(np.uint8).reshape(len(x), -1, 2)

    return Case("npu_dynamic_mx_quant", (x,), run, chip="950")


@kernel(
    "truncation",
    *BIAS,
    "offset-sign",
    "inverted-scale",
    "nibble-order",
    "int4-offset",
    "early-fp16",
    "scale-width",
)
def anti_quant(random):
    _, values = operands(random, 8, 7)
    scale, offset = random.uniform(0.1, 2, (2, values.shape[1])).astype(f32)

    def run(fault):
        s = cut(scale) if fault == "scale-width" else inverse(scale, fault)
        return half(early(swapped(values, fault) + added(offset, fault), fault) * s, fault)

    return Case("npu_anti_quant", (nibbles(values), scale), run, {"offset": offset})


@kernel(*ROUNDING, "scale-width", "offset-sign", "inverted-scale")
def trans_quant_param(random):
    scale = random.standard_normal(size(random)).astype(f32)
    offset = (random.integers(-600, 600, len(scale)) / 2).astype(f32)

    def run(fault):
        kept = scale if fault == "scale-width" else cut(inverse(scale, fault))
        return words(kept, whole(added(offset, fault), fault).clip(-256, 255))

    return Case("npu_trans_quant_param", (scale, offset), run)


def _through_fixpipe(random, top=127, step=1):
    a, b = operands(random, step, top)
    scale = (10 ** random.uniform(-3, 0.7, b.shape[1])).astype(f32)
    return a, b, scale, random.integers(-3000, 3000, b.shape[1]).astype(np.int32)


@kernel(*SUMS, "truncation", "wraparound")
def quant_matmul_fp16(random):
    a, b, scale, bias = _through_fixpipe(random)

    def run(fault):
        return saturated(fixpipe(product(a, b, fault, bias), scale, fault), fault)

    return Case("npu_quant_matmul", (a, b, scale), run, {"bias": bias, "output_dtype": torch.half})


@kernel(*SUMS, *CLAMPING, "truncation", "offset-sign")
def quant_matmul_int8(random):
    a, b, _, bias = _through_fixpipe(random, 40)
    scale = random.uniform(0.01, 0.03, len(bias)).astype(f32)
    offset = random.integers(-20, 20, len(bias)).astype(f32)

    def run(fault):
        rounded = whole(
            fixpipe(product(a, b, fault if fault != "offset-sign" else None, bias), scale, fault),
            fault,
        )
        rounded = rounded if fault == "wraparound" else rounded.clip(-256, 255)
        return codes(rounded + (-offset if fault == "offset-sign" else offset), fault)

    return Case("npu_quant_matmul", (a, b, scale), run, {"bias": bias, "offset": offset})


def _per_token(total, scale, token, fault):
    scale = cut(scale) if fault == "scale-width" else inverse(scale, fault)
    return early(total.astype(f32), fault) * scale * token[:, None]


@kernel(*SUMS[:-1], "truncation", "nibble-order", "int4-offset")
def quant_matmul_int4_per_token(random):
    a, b, scale, bias = _through_fixpipe(random, 7, 8)
    token = random.uniform(0.01, 0.1, len(a)).astype(f32)

    def run(fault):
        return half(
            _per_token(product(a, swapped(b, fault), fault, bias), scale, token, fault), fault
        )

    options = {"bias": bias, "pertoken_scale": token, "output_dtype": torch.half}
    return Case("npu_quant_matmul", (nibbles(a), nibbles(b), scale), run, options)


@kernel("float-accumulator", *BIAS)
def quant_matmul_long_int32(random):
    m, k, n = 8, int(random.integers(1300, 1500)), 8
    a, b = (random.integers(110, 128, s).astype(np.int8) for s in ((m, k), (k, n)))
    bias = random.integers(-99, 99, n).astype(np.int32)

    def run(fault):
        if fault != "float-accumulator":
            return product(a, b, fault, bias).astype(np.int32)
        return (a.astype(f32) @ b.astype(f32)).astype(np.int32) + bias

    options = {"bias": bias, "output_dtype": torch.int32}
    return Case("npu_quant_matmul", (a, b, np.ones(1, f32)), run, options)


@kernel(*ROUNDING, *SUMS[2:], "reciprocal")
def quant_matmul_dequant(random):
    x = activations(random, 16)
    weight = random.integers(-9, 9, (size(random, 16), x.shape[1])).astype(np.int8)
    scale = random.uniform(0.01, 0.1, len(weight)).astype(f32)

    def run(fault):
        wide = x.astype(f32)
        token = np.abs(wide).max(1) / f32(127)
        ratio = wide / token[:, None] if fault == "reciprocal" else wide * (1 / token[:, None])
        return half(
            _per_token(product(codes(ratio, fault), weight.T, fault), scale, token, fault), None
        )

    return Case("npu_quant_matmul_dequant", (x, weight, scale), run, chip="310P")


@kernel(*BIAS, "truncation", "offset-sign", "inverted-scale", "transposed", "float-accumulator")
def weight_quant_batchmatmul(random, pack=lambda weight: weight):
    x = np.tile(activations(random, 8), (9, 1))
    weight = random.integers(-8, 8, (x.shape[1], size(random, 8))).astype(np.int8)
    scale, offset, bias = random.uniform(0.1, 2, (3, weight.shape[1])).astype(f16)

    def run(fault):
        stored = (
            weight.reshape(weight.T.shape).T if fault == "transposed" else swapped(weight, fault)
        )
        real = (stored + (-offset if fault == "offset-sign" else offset)) * inverse(scale, fault)
        summed = product(x, real, fault if fault in (*BIAS, "float-accumulator") else None, bias)
        return half(summed.astype(f32), fault)

    return Case(
        "npu_weight_quant_batchmatmul", (x, pack(weight), scale, offset), run, {"bias": bias}
    )


@kernel("nibble-order", "int4-offset")
def weight_quant_batchmatmul_int4(random):
    return weight_quant_batchmatmul(random, nibbles)


@kernel(*SUMS, "truncation", "wraparound")
def atb_linear(random):
    a, b, scale, bias = _through_fixpipe(random)

    def run(fault):
        return saturated(fixpipe(product(a, b, fault, bias), scale, fault), fault)

    options = {"bias": bias, "out_dtype": torch.half}
    return Case("atb_linear", (a, b.T.copy(), words(scale)), run, options)


@kernel(*SUMS, "truncation", "wraparound")
def pypto_matmul(random):
    a, b, scale, bias = _through_fixpipe(random)

    def run(fault):
        return saturated(fixpipe(product(a, b, fault, bias).clip(0), -scale, fault), fault)

    options = {"bias": bias[None], "scale": words(-scale)[None], "relu": True}
    return Case("pypto_matmul", (a, b, torch.half), run, options)
