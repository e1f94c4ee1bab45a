"""The operators that end in SwiGLU and a quantizer, in NumPy."""

import numpy as np
import torch

from tests.support.kernels.core import (
    ROUNDING,
    Case,
    added,
    codes,
    cut,
    f16,
    f32,
    kernel,
    nibbles,
    size,
    swapped,
    words,
)

V1, V2 = "npu_grouped_matmul_swiglu_quant", "npu_grouped_matmul_swiglu_quant_v2"


def gated(gate, linear, fault, alpha=1):
    if fault == "swiglu-halves":
        gate, linear = linear, gate
    power = np.exp((gate * f32(-alpha)).astype(float)).astype(f32)
    if fault == "inexact-exp":  # no fault: up to 1 ulp, either way
        sides = np.random.default_rng(0).choice([0, np.inf], power.shape)
        power = np.nextafter(power, sides.astype(f32))
    return gate / (power + f32(1)) * linear


def peaks(v):
    return np.abs(v).max(1, keepdims=True)


def divided(v, fault):
    scale = peaks(v) * f32(1 / 127)
    return codes(v / scale, fault), scale[:, 0]


def through_half(v, fault):
    scale = peaks(v) / f32(127)
    return codes((v * (f32(1) / scale)).astype(f16).astype(f32), fault), scale[:, 0]


def routed(random):
    """Counts with an empty group, each row's expert, and each row's scale."""
    counts = np.array([size(random), 0, size(random)])
    return counts, np.repeat(np.arange(3), counts), random.uniform(0.5, 2, counts.sum()).astype(f32)


def tiles(weight, width=32):
    """[E, K, N] in NZ order: a column of tiles after another."""
    strips = [weight[:, :, at : at + width] for at in range(0, weight.shape[2], width)]
    return np.stack(strips, 1).reshape(len(weight), len(strips), -1, 16, width)


def sums(x, weight, expert):
    return np.einsum("mk,mkn->mn", x.astype(int), weight[expert].astype(int)).astype(f32)


@kernel("truncation", "bias-missing", "bias-twice", "swiglu-halves", "swiglu-clamp")
def dequant_swiglu_grouped(random):
    counts, expert, token = routed(random)
    x, bias = (random.integers(-9999, 9999, (m, 64)).astype(np.int32) for m in (len(token), 3))
    scale, smooth = (random.uniform(1e-4, 4e-4, (3, n)).astype(f32) for n in (64, 32))
    scale *= 4  # so that the clamp acts

    def run(fault):
        wide = (x + added(bias[expert], fault)).astype(f32) * scale[expert] * token[:, None]
        gate, linear = wide[:, ::2], wide[:, 1::2]
        if fault == "swiglu-halves":  # before the clamps, which differ
            gate, linear, fault = linear, gate, None
        if fault != "swiglu-clamp":
            gate, linear = gate.clip(None, 7), linear.clip(-7, 7)
        v = gated(gate, linear + f32(1), fault, 1.702)
        return divided(v * smooth[expert], fault)

    options = {"weight_scale": scale, "activation_scale": token, "bias": bias}
    options |= {"quant_scale": smooth, "group_index": counts, "quant_mode": 1, "swiglu_mode": 1}
    return Case("npu_dequant_swiglu_quant", (x,), run, options)


@kernel("truncation", "offset-sign", "narrow-range", "wraparound", "swiglu-halves")
def dequant_swiglu_static(random):
    m, h = size(random), size(random)
    x = (random.standard_normal((m, 2 * h)) * 3).astype(f16)
    scale, offset = random.uniform(0.02, 0.1, h).astype(f32), random.uniform(-9, 9, h).astype(f32)

    def run(fault):
        v = gated(x[:, h:].astype(f32), x[:, :h].astype(f32), fault)
        return codes(v / scale + added(offset, fault), fault), np.zeros(m, f32)

    return Case(
        "npu_dequant_swiglu_quant", (x,), run, {"quant_scale": scale, "quant_offset": offset}
    )


def w8a8(random):
    counts, expert, token = routed(random)
    k, n = size(random, 16), size(random, 32)
    x, weight = (
        random.integers(-128, 128, s).astype(np.int8) for s in ((len(token), k), (3, k, n))
    )
    scale = random.uniform(2e-5, 1e-4, (3, n)).astype(f32)
    halves = np.split(sums(x, weight, expert) * scale[expert] * token[:, None], 2, 1)
    return x, tiles(weight), counts.cumsum(), scale, token, halves


@kernel(*ROUNDING, "swiglu-halves")
def grouped_swiglu(random):
    *args, halves = w8a8(random)

    def run(fault):
        return *through_half(gated(*halves, fault), fault), np.zeros((), f32)

    return Case(V1, tuple(args), run)


@kernel("truncation", "swiglu-halves")
def grouped_swiglu_v2(random):
    x, weight, ends, scale, token, halves = w8a8(random)
    args = x, [torch.from_numpy(weight)], [torch.from_numpy(scale)], token, ends
    return Case(V2, args, lambda fault: divided(gated(*halves, fault), fault))


@kernel("truncation", "swiglu-halves", "int4-offset")
def grouped_swiglu_w4a8(random):
    counts, expert, token = routed(random)
    x = random.integers(-128, 128, (len(token), 64)).astype(np.int8)
    weight = random.integers(-8, 8, (3, 64, 128)).astype(np.int8)
    scale = random.uniform(2e-4, 1e-3, (3, 2, 128)).astype(f32)
    assist = (8 * weight * scale.repeat(32, 1)).sum(1)

    def piped(part, weight):
        first, second = (
            (sums(part[:, k], weight[:, k], expert) * cut(scale)[expert, group]).astype(f16)
            for group, k in enumerate((slice(32), slice(32, 64)))
        )
        return (first + second).astype(f32)

    def run(fault):
        read = swapped(weight, fault)
        wide = (piped(x // 16, read) * 16 + piped(x % 16 - 8, read) + assist[expert]) * token[
            :, None
        ]
        return through_half(gated(*np.split(wide, 2, 1), fault), fault)

    lists = [[torch.from_numpy(a)] for a in (nibbles(tiles(weight, 64)), words(scale), assist)]
    options = {"weight_assist_matrix": lists[2], "dequant_mode": 1, "group_list_type": 1}
    return Case(V2, (x, *lists[:2], token, counts), run, options)
