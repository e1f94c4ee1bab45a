"""How finely a tensor is known that was read from text: only to the last digit that was printed."""

import heapq
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SAMPLED = 1000  # the longest words hold the most digits
_FLOAT64_DIGITS = 17
_MAX_DECIMALS = 300
_PRINTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Digits(NamedTuple):
    """The most digits that any value of a print has. Some printers drop trailing zeros."""

    decimals: int | None  # None in scientific notation
    significant: int

    def __str__(self) -> str:
        if self.decimals is None:
            return f"{self.significant} digit(s)"
        return f"{self.decimals} decimal(s)"

    def bounds(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest float64 that would be printed as each value."""
        values = values.double()
        unit = 10 ** (values.abs().log10().floor() + 1 - self.significant)
        if self.decimals is not None:
            unit = unit.clamp(min=10.0**-self.decimals)
        # Reading into a narrow dtype moved each value off the digits that were printed.
        printed = (values / unit).round() * unit
        reach = unit / 2 + printed.abs() * 2**-50  # a tie may be printed either way
        is_number = printed.isfinite()
        low, high = printed - reach, printed + reach
        return low.where(is_number, values), high.where(is_number, values)

    def covers(self, printed: Tensor, values: Tensor) -> Tensor:
        """Return where `values` may be what was printed."""
        low, high = self.bounds(printed)
        return (low <= values.double()) & (values.double() <= high)


def digits_in(words: Iterable[str]) -> Digits | None:
    """Count the digits of printed numbers, or return None if they were printed exactly."""
    places, significant, is_scientific, is_rounded = 0, 1, False, False
    for word in heapq.nlargest(_SAMPLED, words, key=len):
        with suppress(InvalidOperation):
            number = Decimal(word.replace(",", "."))
            _, figures, exponent = number.as_tuple()
            if isinstance(exponent, int):  # else it is NaN or inf
                places, significant = max(places, -exponent), max(significant, len(figures))
                is_scientific |= "e" in word.lower()
                # Rounding seldom gives only binary fractions with no padding, such as 1.25 and 2.0.
                is_padded = exponent < -1 and figures[-1] == 0
                is_rounded |= is_padded or number != float(number)
    if significant >= _FLOAT64_DIGITS or not (is_rounded or is_scientific):
        return None
    return Digits(None if is_scientific else min(places, _MAX_DECIMALS), significant)


def digits_of(value: Any) -> Digits | None:
    """Return the digits of a tensor that was read from text, or None if it is exact."""
    digits = getattr(value, "labkit_digits", None)
    return None if digits is None else Digits(*digits)


def with_digits(tensor: Tensor, digits: Iterable[Any] | None) -> Tensor:
    """Mark a float tensor as printed, and return it. Its views and copies lack the mark."""
    if digits is not None and tensor.dtype in _PRINTED_DTYPES:
        # A plain tuple, so that torch.load needs no labkit.
        tensor.labkit_digits = tuple(digits)  # type: ignore[attr-defined]
    return tensor
