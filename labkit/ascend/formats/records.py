"""Every narrow format, as data."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

import torch

# "even", "away" and "up" take the nearest value and differ on ties. "zero" truncates.
Rounding = Literal["even", "away", "up", "zero", "floor"]


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    bits: int
    min: float
    max: float
    storage: torch.dtype  # holds one code per element
    values: tuple[float, ...] = ()  # by code; empty for integers, whose code is their value
    rounding: Rounding = "even"  # what the chip's cast does

    @property
    def is_integer(self) -> bool:
        return not self.values

    @property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.max))


@cache
def signed_int(bits: int) -> Format:
    """Return the two's-complement integer format of so many bits."""
    storage = torch.int8 if bits <= 8 else torch.int32
    half = 2 ** (bits - 1)
    return Format(name=f"int{bits}", bits=bits, min=-half, max=half - 1, storage=storage)


def _float_format(
    name: str, values: list[float], storage: torch.dtype, rounding: Rounding = "even"
) -> Format:
    largest = max(value for value in values if math.isfinite(value))
    return Format(
        name=name,
        bits=int(math.log2(len(values))),
        min=-largest,
        max=largest,
        storage=storage,
        values=tuple(values),
        rounding=rounding,
    )


def _minifloat(
    *,
    name: str,
    exponent_bits: int,
    mantissa_bits: int,
    bias: int,
    storage: torch.dtype,
    top_codes: tuple[float, ...] = (),
) -> Format:
    """A sign, an exponent and a mantissa. The highest magnitudes stand for `top_codes`."""
    steps = 2**mantissa_bits
    magnitudes = [mantissa / steps * 2.0 ** (1 - bias) for mantissa in range(steps)]  # subnormal
    for exponent in range(1, 2**exponent_bits):
        magnitudes += [
            (1 + mantissa / steps) * 2.0 ** (exponent - bias) for mantissa in range(steps)
        ]
    if top_codes:
        magnitudes[-len(top_codes) :] = top_codes
    return _float_format(name, magnitudes + [-value for value in magnitudes], storage)


# HiFloat8's codes below 0x08 are subnormal, and those up to 0x10 lie in [1, 2).
_HIF8_ONE, _HIF8_TWO, _HIF8_INF, _HIF8_NAN = 0x08, 0x10, 0x6F, 0x80
# The two bits after the sign say how wide the exponent's magnitude and the mantissa are.
_HIF8_WIDTHS = {0b00: (0, 3), 0b01: (1, 3), 0b10: (2, 2), 0b11: (3, 1)}


def _hifloat8_magnitude(code: int) -> float:
    if code == 0:
        return 0.0
    if code < _HIF8_ONE:
        return 2.0 ** (code - 23)
    if code < _HIF8_TWO:
        return 1 + (code - _HIF8_ONE) / 8
    if code == _HIF8_INF:
        return math.inf
    exponent_bits, mantissa_bits = _HIF8_WIDTHS[code >> 5]
    field, mantissa = divmod(code, 2**mantissa_bits)
    exponent = 2**exponent_bits + field % 2**exponent_bits  # its leading 1 is not stored
    if (field >> exponent_bits) & 1:
        exponent = -exponent
    return 2.0**exponent * (1 + mantissa / 2**mantissa_bits)


def _hifloat8() -> Format:
    magnitudes = [_hifloat8_magnitude(code) for code in range(128)]
    values = magnitudes + [-value for value in magnitudes]
    values[_HIF8_NAN] = math.nan  # in place of negative zero
    return _float_format("hif8", values, torch.uint8, rounding="away")


INT4, INT8, INT32 = signed_int(4), signed_int(8), signed_int(32)
UINT8 = Format(name="uint8", bits=8, min=0, max=255, storage=torch.uint8)
E4M3 = _minifloat(
    name="e4m3",
    exponent_bits=4,
    mantissa_bits=3,
    bias=7,
    storage=torch.float8_e4m3fn,
    top_codes=(math.nan,),
)
E5M2 = _minifloat(
    name="e5m2",
    exponent_bits=5,
    mantissa_bits=2,
    bias=15,
    storage=torch.float8_e5m2,
    top_codes=(math.inf, math.nan, math.nan, math.nan),
)
E2M1 = _minifloat(name="e2m1", exponent_bits=2, mantissa_bits=1, bias=1, storage=torch.uint8)
E1M2 = _minifloat(name="e1m2", exponent_bits=1, mantissa_bits=2, bias=1, storage=torch.uint8)
HIF8 = _hifloat8()

FormatName = Literal["int", "e4m3", "e5m2", "hif8", "fp4"]


def named_format(name: FormatName, bits: int) -> Format:
    """Return the format behind a menu entry. `bits` counts for integers only."""
    floats = {"e4m3": E4M3, "e5m2": E5M2, "hif8": HIF8, "fp4": E2M1}
    return signed_int(bits) if name == "int" else floats[name]


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without "torch."."""
    return str(dtype).removeprefix("torch.")
