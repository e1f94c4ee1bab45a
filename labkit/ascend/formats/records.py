"""Every narrow format, as data."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from statistics import NormalDist
from typing import Any, Literal

import numpy as np
import torch

from labkit.errors import LabError

# "even", "away" and "up" take the nearest value and differ on ties. "zero" truncates.
Rounding = Literal["even", "away", "up", "zero", "floor"]
# No cast of a chip's is modelled as stochastic, so only plain arithmetic takes that rule.
RoundingRule = Literal[Rounding, "stochastic"]

MOST_BITS = 16
_MOST_EXPONENT_BITS = 7  # with eight, the largest codes would overflow float32
_LEVEL_RANGE = (1e-6, 1e18)  # for the largest level, so that scales stay within float32


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    bits: int
    min: float
    max: float
    storage: torch.dtype  # holds one code per element
    values: tuple[float, ...] = ()  # by code; empty for integers, whose code is their value
    rounding: Rounding = "even"  # what the chip's cast does
    mantissa_bits: int | None = None  # of a plain float, whose values are even within a binade
    is_list: bool = False  # a code is a place among ascending levels, and has no sign bit

    @property
    def is_integer(self) -> bool:
        return not self.values and not self.storage.is_floating_point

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
    fmt = _float_format(name, magnitudes + [-value for value in magnitudes], storage)
    return replace(fmt, mantissa_bits=mantissa_bits)


def _code_type(bits: int) -> torch.dtype:
    return torch.uint8 if bits <= 8 else torch.int32


def _list_format(name: str, levels: tuple[float, ...]) -> Format:
    bits = (len(levels) - 1).bit_length()
    return Format(name, bits, levels[0], levels[-1], _code_type(bits), levels, is_list=True)


def _normal_float4() -> Format:
    """Build NF4 (Dettmers et al., QLoRA, 2023): evenly spaced quantiles of a normal, and zero."""
    outermost = 1 - (1 / 30 + 1 / 32) / 2  # half a bin from the end, for 15 bins and for 16
    quantile = NormalDist().inv_cdf
    below = [-quantile(share) for share in np.linspace(outermost, 0.5, 8)[:-1]]
    above = [quantile(share) for share in np.linspace(0.5, outermost, 9)]
    return _list_format("nf4", tuple(level / above[-1] for level in below + above))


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

NF4 = _normal_float4()
# What is left unquantized, in float16 or bfloat16. As with an integer, its code is its value.
PLAIN16 = Format("16-bit float", 16, -math.inf, math.inf, torch.bfloat16)

FormatName = str | tuple[float, ...]  # as `read_format` returns it
_NAMED = {"e4m3": E4M3, "e5m2": E5M2, "hif8": HIF8, "fp4": E2M1, "e2m1": E2M1, "nf4": NF4}
_EXMY = re.compile(r"e([0-9]{1,2})m([0-9]{1,2})")
_FORMAT_HINT = (
    'Use "int", an eXmY such as "e4m3", "hif8", "fp4", "nf4", or a list of levels such as -1, 0, 1'
)


def read_format(given: Any) -> FormatName:
    """Check a format, and return its name in lower case, or its distinct levels in order.

    Levels may be a list, an array, a tensor, or text such as "-1, 0, 1".
    """
    if not isinstance(given, str):
        return _read_levels(given)
    name = given.strip().lower()
    if name == "int" or name in _NAMED:
        return name
    if not (match := _EXMY.fullmatch(name)):
        return _read_levels(name.strip("[]()").replace(",", " ").split())
    exponent_bits, mantissa_bits = map(int, match.groups())
    if not 1 <= exponent_bits <= _MOST_EXPONENT_BITS or exponent_bits + mantissa_bits >= MOST_BITS:
        raise LabError(
            f"An eXmY has 1 to {_MOST_EXPONENT_BITS} exponent bits, and at most {MOST_BITS} bits "
            "with its sign"
        )
    return f"e{exponent_bits}m{mantissa_bits}"


def _read_levels(given: Any) -> tuple[float, ...]:
    try:
        # One level too many is enough to refuse a list, however long it is.
        levels = [float(level) for level in given[: 2**MOST_BITS + 1]]
    except (TypeError, ValueError, LookupError, RuntimeError, OverflowError):
        raise LabError(_FORMAT_HINT) from None
    # Adding 0.0 turns a negative zero into a plain one. Levels that float32 merges are one level.
    distinct = dict(
        zip(torch.tensor(levels, dtype=torch.float32, device="cpu").tolist(), levels, strict=True)
    )
    if len(distinct) < 2 or len(levels) > 2**MOST_BITS:
        raise LabError(f"A list has 2 to {2**MOST_BITS:,} different levels. {_FORMAT_HINT}")
    low, high = _LEVEL_RANGE
    if not all(abs(level) <= high for level in levels) or max(levels) < low:
        raise LabError(f"Levels must lie within ±{high:g}, and the largest be at least {low:g}")
    return tuple(sorted(level + 0.0 for level in distinct.values()))


def named_format(name: FormatName, bits: int) -> Format:
    """Return the format that `read_format` names. `bits` counts for integers only."""
    if name == "int":
        return signed_int(bits)
    if isinstance(name, str) and name in _NAMED:
        return _NAMED[name]
    return _custom_format(name)


@lru_cache(maxsize=32)
def _custom_format(name: FormatName) -> Format:
    if not isinstance(name, str):
        return _list_format(f"{len(name)} levels", name)
    exponent_bits, mantissa_bits = map(int, name[1:].split("m"))
    return _minifloat(
        name=name,
        exponent_bits=exponent_bits,
        mantissa_bits=mantissa_bits,
        bias=2 ** (exponent_bits - 1) - 1,
        storage=_code_type(1 + exponent_bits + mantissa_bits),
    )


def dtype_name(dtype: torch.dtype) -> str:
    """Return a dtype's name without "torch."."""
    return str(dtype).removeprefix("torch.")
