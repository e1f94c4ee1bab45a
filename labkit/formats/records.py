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
    storage = torch.int8 if bits <= 8 else torch.int32
    return Format(f"int{bits}", bits, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1, storage)


def _signed(
    name: str, magnitudes: list[float], storage: torch.dtype, rounding: Rounding = "even"
) -> Format:
    largest = max(value for value in magnitudes if math.isfinite(value))
    values = [*magnitudes, *(-value for value in magnitudes)]
    if name == "hif8":
        values[0x80] = math.nan  # HiFloat8 spends its negative zero on NaN
    bits = len(magnitudes).bit_length()
    return Format(name, bits, -largest, largest, storage, tuple(values), rounding)


def _minifloat(exponent_bits: int, mantissa_bits: int, bias: int, *top: float) -> list[float]:
    """Magnitudes by code, with the highest codes replaced by `top`."""
    steps = 2**mantissa_bits
    magnitudes = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return [*magnitudes[: len(magnitudes) - len(top)], *top]


def _hifloat8(code: int) -> float:
    """The magnitude of a 7-bit code, whose prefix splits it between exponent and mantissa."""
    if code < 0x08:
        return 2.0 ** (code - 23) if code else 0.0
    if code < 0x10:
        return 1 + (code & 7) / 8
    if code == 0x6F:
        return math.inf
    exponent_bits, mantissa_bits = [(0, 3), (1, 3), (2, 2), (3, 1)][code >> 5]
    field, mantissa = divmod(code, 2**mantissa_bits)
    exponent = 2**exponent_bits + field % 2**exponent_bits
    sign = -1 if field >> exponent_bits & 1 else 1
    return 2.0 ** (sign * exponent) * (1 + mantissa / 2**mantissa_bits)


INT4, INT8, INT32 = signed_int(4), signed_int(8), signed_int(32)
UINT8 = Format("uint8", 8, 0, 255, torch.uint8)
E4M3 = _signed("e4m3", _minifloat(4, 3, 7, math.nan), torch.float8_e4m3fn)
E5M2 = _signed("e5m2", _minifloat(5, 2, 15, math.inf, *[math.nan] * 3), torch.float8_e5m2)
HIF8 = _signed("hif8", [_hifloat8(code) for code in range(128)], torch.uint8, "away")
E2M1 = _signed("e2m1", _minifloat(2, 1, 1), torch.uint8)
E1M2 = _signed("e1m2", _minifloat(1, 2, 1), torch.uint8)

FormatName = Literal["int", "e4m3", "e5m2", "hif8", "fp4"]


def named_format(name: FormatName, bits: int) -> Format:
    """The format behind a menu entry. `bits` counts for integers only."""
    floats = {"e4m3": E4M3, "e5m2": E5M2, "hif8": HIF8, "fp4": E2M1}
    return signed_int(bits) if name == "int" else floats[name]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
