"""Faults of an MX quantizer: how a block's exponent is rounded, and what pads the scales."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.extras.kernels.diagnosis.causes import Variant, set_to

_USUAL_PAD = 127  # the byte that stands for 1


def exponents(call: Operator) -> Iterator[Variant]:
    """Yield the other rules for a block's exponent."""
    if not isinstance(call, DynamicMxQuant):
        return
    power = 2.0**call.format.max_exponent
    # scale_alg 2 takes ceil(log2(peak / dst_type_max)), which gives any rule of that form.
    rules = {
        "rounds each block's exponent down, as floor(log2(peak)),": (0, 0.0),
        "rounds each block's exponent up until its peak fits, as scale_alg=1 does,": (1, 0.0),
        "rounds each block's exponent up, as ceil(log2(peak)),": (2, power),
        "rounds each block's exponent to nearest, as round(log2(peak)),": (2, power * math.sqrt(2)),
    }
    for story, (algorithm, top) in rules.items():
        edits = set_to("scale_alg", algorithm), set_to("dst_type_max", top)
        yield Variant(("block-exponent",), story, inputs=edits)


def pads(call: Operator, observed: Stages) -> Iterator[Variant]:
    """Yield a kernel that pads an odd count of scales with the bytes that were observed there."""
    if not isinstance(call, DynamicMxQuant):
        return
    count, axis = ceil_div(call.input.shape[call.axis], call.block_size), call.axis
    if count % 2 == 0:
        return
    axis %= call.input.dim()
    pad: Tensor | int = _USUAL_PAD
    if "mxscale" in observed:
        seen = _pad_of(axis, observed["mxscale"])
        pad = int(seen.max()) if len(seen.unique()) == 1 else seen
    is_stale = isinstance(pad, Tensor)
    words = "whatever was in memory" if is_stale else f"the byte {pad}"
    story = f"pads its {count} scale(s) with {words}, where the chip has 0,"
    edit = "mxscale", partial(_padded, axis, pad)
    yield Variant(("scale-padding",), story, outputs=(edit,), mixes_rows=is_stale)


def _pad_of(axis: int, scale: Tensor) -> Tensor:
    return scale.select(axis, -1)[..., 1]


def _padded(axis: int, pad: Tensor | int, scale: Tensor) -> Tensor:
    scale = scale.clone()
    _pad_of(axis, scale)[...] = pad
    return scale
