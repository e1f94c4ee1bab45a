"""The quantizers that add a residual and take the RMS norm, in NumPy."""

import numpy as np
import torch

from tests.support.kernels.core import (
    BIAS,
    CLAMPING,
    Case,
    added,
    codes,
    early,
    f16,
    f32,
    inverse,
    kernel,
    nibbles,
    size,
)


def inputs(random):
    m, k = size(random), size(random, 32)
    return [random.standard_normal(shape).astype(f16) for shape in ((m, k), (m, k), k, k)]


def exact_inverse_rms(x):
    return (1 / np.sqrt((x * x).astype(float).mean(1, keepdims=True) + 1e-6)).astype(f32)


def static(random, chip, inverse_rms=exact_inverse_rms, arrays=None):
    x1, x2, gamma, beta = arrays or inputs(random)
    scales = random.uniform(0.01, 0.03, gamma.shape).astype(f32)
    zero_points = random.integers(-9, 9, gamma.shape).astype(np.int32)

    def run(fault):
        if chip == "950" or fault == "early-fp16":  # on A2 the fault is to stay in float32
            x = x1.astype(f32) + x2
            normed = x * inverse_rms(x) * gamma
        else:
            x = (x1 + x2).astype(f32)
            normed = ((x * inverse_rms(x)).astype(f16) * gamma).astype(f32)
        # Only beta takes the faults of a bias, and only the zero points a wrong sign.
        normed = normed + added(beta, fault if fault in BIAS else None)
        offset = -zero_points if fault == "offset-sign" else zero_points
        y = codes(normed / inverse(scales, fault) + offset.astype(f32), fault)
        return y, np.zeros_like(y), x.astype(f16)

    args = x1, x2, gamma, scales, zero_points, beta
    return Case("npu_add_rms_norm_quant", args, run, chip=chip)


def dynamic(random, chip, top=127, inverse_rms=exact_inverse_rms, arrays=None):
    x1, x2, gamma, beta = arrays or inputs(random)
    smooth = random.uniform(0.5, 2, gamma.shape).astype(f16)

    def quantize(values, fault):
        peak = np.abs(values).max(1, keepdims=True)
        if chip == "950":
            scale = peak * f32(1 / top)
            ratio = values / scale
        else:
            multiplier = f32(top) / peak
            scale, ratio = 1 / multiplier, values * multiplier
        y = codes(ratio, fault, top)
        return y if top == 127 else nibbles(y), scale[:, 0]

    def run(fault):
        x = early(x1.astype(f32) + x2, fault)
        normed = x * inverse_rms(x) * gamma + added(beta, fault)
        (y1, scale1), (y2, scale2) = quantize(normed * smooth, fault), quantize(normed, fault)
        return y1, y2, x.astype(f16), scale1, scale2

    options = {"smooth_scale1": smooth, "beta": beta, "output_mask": [True, True]}
    options["y_dtype"] = None if top == 127 else torch.quint4x2
    return Case("npu_add_rms_norm_dynamic_quant", (x1, x2, gamma), run, options, chip)


@kernel("truncation", *CLAMPING, *BIAS, "offset-sign", "inverted-scale", "early-fp16")
def add_rms_norm_quant(random):
    return static(random, "A2")


@kernel("truncation", *BIAS, "early-fp16")
def add_rms_norm_dynamic_quant(random):
    return dynamic(random, "A2")
