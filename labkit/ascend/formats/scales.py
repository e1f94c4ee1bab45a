"""How scales are stored: narrow floats, E8M0 bytes, and the fixpipe's 64-bit word."""

import math
from typing import Literal

import torch
from torch import Tensor

from labkit.ascend.formats.records import signed_int
from labkit.ascend.formats.rounding import encode

ScaleType = Literal["fp32", "19-bit", "19-bit-rounded", "fp16", "bf16", "e8m0"]
SCALE_BITS = {"fp32": 32, "19-bit": 19, "19-bit-rounded": 19, "fp16": 16, "bf16": 16, "e8m0": 8}
MX_GROUP = 32  # values that share an E8M0 scale in the MX formats

# The fields of a float32, read as an int32.
MANTISSA_BITS = 23
MANTISSA_MASK = 0x7FFFFF
_EXPONENT_MASK = 0xFF  # once shifted down; all ones means inf or NaN
_SIGN_MASK = -(2**31)
# The fixpipe drops the low 13 bits of a float32 scale.
_DROPPED_BITS = 13
_DROPPED_MASK = 0x1FFF

# The fixpipe's word.
WORD_DTYPES = (torch.int64, torch.uint64)
INT9 = signed_int(9)
OFFSET_SHIFT = 37
SIGNED_OUTPUT = 1 << 46
_SCALE_MASK = 0xFFFFFFFF
_OFFSET_MASK = 0x1FF
_OFFSET_SIGN = 0x100

E8M0_ONE, E8M0_LARGEST, E8M0_NAN = 127, 254, 255
_E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float32)


def store_scale(scale: Tensor, kind: ScaleType) -> Tensor:
    """Return what is left of a float32 scale once stored, in float32. E8M0 rounds up."""
    if kind == "fp32":
        return scale
    if kind in ("fp16", "bf16"):
        return scale.to(torch.float16 if kind == "fp16" else torch.bfloat16).float()
    bits = scale.view(torch.int32)
    if kind == "e8m0":
        # Any mantissa but zero carries into the exponent.
        return e8m0_value(((bits + MANTISSA_MASK) >> MANTISSA_BITS).clamp(0, E8M0_LARGEST))
    if kind == "19-bit-rounded":
        bits = _carry_to_even(bits)
    return (bits & ~_DROPPED_MASK).view(torch.float32)


def _carry_to_even(bits: Tensor) -> Tensor:
    """Float32 bits that round to even once cut to 19. Subnormals give zero; inf and NaN stay."""
    exponent = (bits >> MANTISSA_BITS) & _EXPONENT_MASK
    is_odd = (bits >> _DROPPED_BITS) & 1
    just_under_half = _DROPPED_MASK // 2
    carried = torch.where(exponent == 0, bits & _SIGN_MASK, bits + just_under_half + is_odd)
    return torch.where(exponent == _EXPONENT_MASK, bits, carried)


def to_e8m0(scale: Tensor) -> Tensor:
    """Return the uint8 E8M0 byte of each float32 magnitude, rounded down to a power of two.

    What lies below 2^-126 gives byte 0, which stands for 2^-127. Inf and NaN give 255.
    """
    return ((scale.view(torch.int32) >> MANTISSA_BITS) & _EXPONENT_MASK).to(torch.uint8)


def e8m0_value(byte: Tensor) -> Tensor:
    """Return 2^(byte - 127) in float32, and NaN for 255."""
    return _E8M0[byte.long()]


def pack_word(scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Pack int64 words, with a float32 scale in bits 0..31 and a 9-bit offset in 37..45."""
    word = (scale.view(torch.int32).long() & _SCALE_MASK) | SIGNED_OUTPUT
    if offset is None:
        return word
    return word | ((encode(offset, INT9).long() & _OFFSET_MASK) << OFFSET_SHIFT)


def word_scale(word: Tensor) -> Tensor:
    """Return the low 32 bits as a float32. The fixpipe reads only the top 19 of them."""
    return word.view(torch.int64).int().view(torch.float32)


def word_offset(word: Tensor) -> Tensor:
    """Return the 9-bit offset, as float32."""
    field = (word.view(torch.int64) >> OFFSET_SHIFT) & _OFFSET_MASK
    return ((field ^ _OFFSET_SIGN) - _OFFSET_SIGN).float()  # extends the sign


def is_word(scale: Tensor) -> bool:
    """Return whether a scale is packed in the fixpipe's 64-bit words."""
    return scale.dtype in WORD_DTYPES


def scale_value(scale: Tensor) -> Tensor:
    """Return a float scale or a packed word, as float32."""
    return word_scale(scale) if is_word(scale) else scale.float()
