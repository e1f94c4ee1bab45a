"""How scales are stored: narrow floats, E8M0 bytes, and the fixpipe's 64-bit word."""

import math
from typing import Literal

import torch
from torch import Tensor

from labkit.formats.records import signed_int
from labkit.formats.rounding import encode

ScaleType = Literal["fp32", "19-bit", "19-bit-rounded", "fp16", "bf16", "e8m0"]
SCALE_BITS = {"fp32": 32, "19-bit": 19, "19-bit-rounded": 19, "fp16": 16, "bf16": 16, "e8m0": 8}

INT9 = signed_int(9)
OFFSET_SHIFT = 37
SIGNED_OUTPUT = 1 << 46
_LOW_13 = 0x1FFF
_E8M0 = torch.tensor([2.0 ** (byte - 127) for byte in range(255)] + [math.nan], dtype=torch.float32)


def store_scale(scale: Tensor, kind: ScaleType) -> Tensor:
    """The float32 value that is left of a float32 scale once stored. E8M0 rounds up."""
    if kind == "fp32":
        return scale
    if kind in ("fp16", "bf16"):
        return scale.to(torch.float16 if kind == "fp16" else torch.bfloat16).float()
    bits = scale.view(torch.int32)
    if kind == "e8m0":
        return e8m0_value(((bits + 0x7FFFFF) >> 23).clamp(0, 254))
    if kind == "19-bit-rounded":
        exponent = bits >> 23 & 0xFF
        rounded = torch.where(exponent == 0, bits & -(2**31), bits + 0xFFF + (bits >> 13 & 1))
        bits = torch.where(exponent == 0xFF, bits, rounded)
    return (bits & ~_LOW_13).view(torch.float32)


def e8m0_value(byte: Tensor) -> Tensor:
    """2^(byte - 127) in float32, and NaN for 255."""
    return _E8M0[byte.long()]


def pack_word(scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """int64 words with the bits of a float32 scale in 0..31 and a 9-bit offset in 37..45."""
    word = scale.view(torch.int32).long() & 0xFFFFFFFF | SIGNED_OUTPUT
    if offset is None:
        return word
    return word | (encode(offset, INT9).long() & 0x1FF) << OFFSET_SHIFT


def word_scale(word: Tensor) -> Tensor:
    """The low 32 bits as a float32. The fixpipe reads only the top 19 of them."""
    return word.view(torch.int64).int().view(torch.float32)


def word_offset(word: Tensor) -> Tensor:
    """The 9-bit offset, as float32."""
    field = word.view(torch.int64) >> OFFSET_SHIFT & 0x1FF
    return ((field ^ 0x100) - 0x100).float()


def is_word(scale: Tensor) -> bool:
    return scale.dtype in (torch.int64, torch.uint64)


def scale_value(scale: Tensor) -> Tensor:
    """A float scale or a packed word, as float32."""
    return word_scale(scale) if is_word(scale) else scale.float()
