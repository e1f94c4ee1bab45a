"""The grouped matmul, in NumPy."""

import numpy as np
import torch

from tests.support.kernels.core import (
    Case,
    added,
    codes,
    cut,
    f16,
    f32,
    half,
    kernel,
    nibbles,
    size,
    swapped,
    words,
)


def grouped(x, weight, counts, run, **lists):
    options = {name: [torch.from_numpy(value)] for name, value in lists.items()}
    options |= {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 2}
    operands = [torch.from_numpy(x)], [torch.from_numpy(weight)]
    return Case("npu_grouped_matmul", operands, run, options | {"output_dtype": torch.float16})


def routed(first, last):
    """The counts of three experts, of which one is idle, and each row's expert."""
    counts = np.array([first, 0, last])
    return counts, np.repeat(np.arange(3), counts)


def sums(x, weight):
    return np.einsum("mk,mkn->mn", x.astype(int), weight.astype(int)).astype(f32)


@kernel("truncation")
def grouped_w8a8(random):
    counts, expert = routed(size(random), size(random))
    m, k, n = counts.sum(), size(random), size(random)
    x, weight = (random.integers(-128, 128, s).astype(np.int8) for s in ((m, k), (3, k, n)))
    scale, token = (random.uniform(0.01, 0.1, s).astype(f32) for s in ((3, n), m))

    def run(fault):
        return half(sums(x, weight[expert]) * scale[expert] * token[:, None], fault)

    return grouped(x, weight, counts, run, scale=scale, per_token_scale=token)


@kernel("truncation", "bias-missing")
def grouped_w4a8(random):
    counts, expert = routed(size(random), size(random))
    m, n = counts.sum(), size(random, 8)
    x = random.integers(-128, 128, (m, 512)).astype(np.int8)
    weight = random.integers(-8, 8, (3, 512, n)).astype(np.int8)
    scale, token = (random.uniform(0.01, 0.1, s).astype(f32) for s in ((3, 2, n), m))
    bias = 8 * (weight * scale.repeat(256, 1)).sum(1)

    def through_cube(part):
        total = np.zeros((m, n), f16)
        for group, span in enumerate((slice(0, 256), slice(256, 512))):
            exact = sums(part[:, span], weight[expert, span])
            total += (exact * cut(scale)[expert, group]).astype(f16)
        return total.astype(f32)

    def run(fault):
        value = through_cube(x // 16) * 16 + through_cube(x % 16 - 8) + added(bias, fault)[expert]
        return half(value * token[:, None], fault)

    lists = {"scale": words(scale), "bias": bias, "per_token_scale": token}
    return grouped(x, nibbles(weight), counts, run, **lists)


@kernel("truncation")
def quant_grouped_matmul_dequant(random):
    counts, expert = routed(size(random), size(random))
    k, n = size(random, 16), size(random, 16)
    x = random.standard_normal((counts.sum(), k)).astype(f16)
    weight = random.integers(-9, 9, (3, n, k)).astype(np.int8)
    scale = random.uniform(0.01, 0.1, (3, n)).astype(f32)

    def run(fault):
        token = np.abs(x.astype(f32)).max(1, keepdims=True) / f32(127)
        total = sums(codes(x.astype(f32) * (1 / token), fault), weight.swapaxes(1, 2)[expert])
        return half(total * scale[expert] * token, None)

    args = x, weight, scale, counts.cumsum()
    return Case("npu_quant_grouped_matmul_dequant", args, run, chip="310P")


@kernel("truncation", "nibble-order", "int4-offset")
def grouped_w4a4(random):
    counts, expert = routed(size(random), size(random))
    m, k, n = counts.sum(), size(random, 8), size(random, 8)
    x, weight = (random.integers(-8, 8, shape).astype(np.int8) for shape in ((m, k), (3, k, n)))
    scale, token = (random.uniform(0.01, 0.1, s).astype(f32) for s in ((3, n), m))

    def run(fault):
        piped = (sums(x, swapped(weight, fault)[expert]) * cut(scale)[expert]).astype(f16)
        return half(piped.astype(f32) * token[:, None], fault)

    lists = {"scale": words(scale), "per_token_scale": token}
    return grouped(nibbles(x), nibbles(weight), counts, run, **lists)
