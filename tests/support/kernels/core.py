"""The registry of kernels, and the steps that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

f16, f32 = np.float16, np.float32
ROUNDING = ("tie-rule", "truncation")
CLAMPING = ("narrow-range", "wraparound")
BIAS = ("bias-missing", "bias-twice")
SUMS = (*BIAS, "scale-width", "early-fp16", "float-accumulator", "inverted-scale", "transposed")
KERNELS = {}


@dataclass
class Case:
    operator: str
    args: tuple
    run: Callable  # of a fault or None; gives the outputs as NumPy arrays
    kwargs: dict = field(default_factory=dict)
    chip: str = "A2"

    def __post_init__(self):
        self.args = tuple(map(_tensor, self.args))
        self.kwargs = {name: _tensor(value) for name, value in self.kwargs.items()}

    def outputs(self, fault=None):
        with np.errstate(all="ignore"):
            found = self.run(fault)
        return tuple(_tensor(a.copy()) for a in (found if isinstance(found, tuple) else (found,)))


def kernel(*faults):
    def register(make):
        KERNELS[make.__name__] = make, faults
        return make

    return register


def _tensor(value):
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def whole(v, fault):
    if fault == "tie-rule":
        return np.sign(v) * np.floor(np.abs(v.astype(float)) + 0.5)
    return np.trunc(v) if fault == "truncation" else np.rint(v)


def codes(v, fault, top=127):
    v = whole(v, fault)
    if fault == "wraparound":
        return ((v.astype(int) + top + 1) % (2 * top + 2) - top - 1).astype(np.int8)
    return v.clip(-top - (fault != "narrow-range"), top).astype(np.int8)


def half(v, fault):
    """float32 to float16."""
    nearest = v.astype(f16)
    inward = np.where(np.abs(nearest) > np.abs(v), np.nextafter(nearest, f16(0)), nearest)
    if fault == "tie-rule":
        outward = np.nextafter(inward, np.copysign(f16(np.inf), inward))
        return np.where(inward.astype(float) + outward == 2.0 * v, outward, nearest)
    return inward if fault == "truncation" else nearest


def early(v, fault):
    return v.astype(f16).astype(f32) if fault == "early-fp16" else v


def cut(scale):
    return (np.asarray(scale, f32).view(np.int32) & np.int32(~0x1FFF)).view(f32)


def words(scale, offset=0):
    bits = scale.view(np.uint32).astype(np.int64)
    return bits | 1 << 46 | (np.asarray(offset).astype(np.int64) & 0x1FF) << 37


def nibbles(values, fault=None, container=np.int32):
    values = values + 8 * (fault == "int4-offset")
    low, high = (values[..., start::2].astype(np.uint8) & 15 for start in (0, 1))
    pairs = high | low << 4 if fault == "nibble-order" else low | high << 4
    return np.ascontiguousarray(pairs).view(container)


def swapped(values, fault):
    """The int4 values as a kernel with this fault unpacks them."""
    if fault == "int4-offset":
        return values % 16 - 8
    pairs = values.reshape(len(values), -1, 2)
    return pairs[..., ::-1].reshape(values.shape) if fault == "nibble-order" else values


def added(bias, fault):
    return bias * {"bias-missing": 0, "bias-twice": 2, "offset-sign": -1}.get(fault, 1)


def inverse(scale, fault):
    return 1 / scale if fault == "inverted-scale" else scale


def size(random, step=1):
    return step * int(random.integers(-(-8 // step), 64 // step + 1))


def activations(random, step=1):
    """Coarse values, so that ties occur."""
    shape = size(random), size(random, step)
    return (np.rint(random.standard_normal(shape) * 64) / 16).astype(f16)


def operands(random, step=1, top=127):
    m, k, n = size(random), size(random, step), size(random, step)
    return (random.integers(-top - 1, top + 1, s).astype(np.int8) for s in ((m, k), (k, n)))


def product(a, b, fault, bias=0):
    b = b.reshape(b.T.shape).T if fault == "transposed" else b
    if fault != "float-accumulator":
        return a.astype(float) @ b.astype(float) + added(bias, fault)
    total = np.zeros((len(a), b.shape[1]), f16)
    for column, row in zip(a.T.astype(f32), b.astype(f32), strict=True):
        total = (total + column[:, None] * row).astype(f16)
    return total.astype(float) + bias


def fixpipe(total, scale, fault):
    scale = inverse(scale, fault)
    return early(total.astype(f32), fault) * (scale if fault == "scale-width" else cut(scale))


def saturated(v, fault):
    return half(v if fault in ("wraparound", "early-fp16") else v.clip(-65504, 65504), fault)
