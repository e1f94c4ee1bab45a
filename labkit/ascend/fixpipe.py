"""The two ways from an accumulator to an output: the fixpipe, and the vector unit."""

import torch
from torch import Tensor

from labkit.ascend.chips import Habits
from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.rounding import encode, round_whole
from labkit.ascend.formats.scales import INT9, is_word, store_scale, word_offset
from labkit.ascend.operator import Freedom, Stages
from labkit.ascend.vector import nudge, to_codes, to_float

FIXPIPE_HABITS = Habits(scale_type="19-bit", saturates=True)
TILING_ORDER = Freedom(
    "tiling decides which scale is applied first",
    ({"token_scale_first": False}, {"token_scale_first": True}),
)


def fixpipe_freedom(dtype: torch.dtype) -> Freedom:
    """Return what the vendor leaves open in the fixpipe's conversion to `dtype`."""
    if dtype == torch.int8:
        return Freedom("the fixpipe's tie rule is unknown", ({"tie_error": -1}, {"tie_error": 1}))
    reason = "the fixpipe may not round its product to float32"
    return Freedom(reason, ({"ulp_error": -1}, {"ulp_error": 1}))


def fixpipe_offset(scale: Tensor, offset: Tensor | None) -> Tensor | None:
    """Return the 9-bit offset as float32: that of a packed scale, or else `offset` rounded."""
    if is_word(scale):
        return word_offset(scale)
    return None if offset is None else encode(offset, INT9).float()


def fixpipe(
    accumulator: Tensor,
    dtype: torch.dtype,
    habits: Habits,
    *,
    bias: Tensor | None = None,
    relu: bool = False,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
) -> Stages:
    """Apply bias, ReLU, scale and conversion, as a tile leaves the cube unit."""
    biased = accumulator if bias is None else accumulator + bias
    rectified = biased.clamp(min=0) if relu or habits.relu else biased
    stages = {"accumulator": accumulator, "biased": biased, "rectified": rectified}
    if dtype == torch.int32:
        return stages | {"scaled": rectified, "y": rectified.int()}
    scaled = habits.hold("sum", rectified.float())
    if scale is not None:
        wide, used = scaled, store_scale(scale, habits.scale_type)
        scaled = habits.hold("product", wide * used)
        if habits.ulp_error:
            scaled = nudge(scaled, wide.double() * used.double() != scaled, habits.ulp_error)
    y = _to_int8(scaled, offset, habits) if dtype == torch.int8 else to_float(scaled, dtype, habits)
    return stages | {"scaled": scaled, "y": y}


def _to_int8(scaled: Tensor, offset: Tensor | None, habits: Habits) -> Tensor:
    if habits.tie_error:
        # Several of the vendor's references treat a value within 1e-5 of a half as a tie.
        scaled = scaled.double() + habits.tie_error * 1e-5
    whole = round_whole(scaled, habits.rounding).float()
    if not habits.wraps:
        whole = whole.clamp(INT9.min, INT9.max)
    return to_codes(whole if offset is None else whole + offset, INT8, habits)


def dequantize(
    accumulator: Tensor,
    dtype: torch.dtype,
    habits: Habits,
    *,
    scale: Tensor,
    token_scale: Tensor | None = None,
    bias: Tensor | None = None,
) -> Stages:
    """Scale on the vector unit. An integer bias comes before the scales, a float one after."""
    late_bias = bias is not None and bias.is_floating_point()
    biased = accumulator if bias is None or late_bias else accumulator + bias
    wide, scale = habits.hold("sum", biased.float()), store_scale(scale, habits.scale_type)
    if token_scale is None:
        scaled = habits.hold("product", wide * scale)
    elif habits.token_scale_first:
        scaled = habits.hold("product", (token_scale * scale) * wide)
    else:
        scaled = habits.hold("product", wide * scale).mul_(token_scale)
    if bias is not None and late_bias:
        scaled = scaled + bias.float()
    y = to_float(scaled, dtype, habits)
    return {"accumulator": accumulator, "biased": biased, "scaled": scaled, "y": y}
