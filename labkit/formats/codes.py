"""Read codes in the form that an operator returns them."""

from torch import Tensor

from labkit.formats.packing import unpack_nibbles
from labkit.formats.records import Format
from labkit.formats.rounding import decode


def code_values(stored: Tensor, fmt: Format) -> Tensor:
    """The float32 value of each code. Four-bit codes come packed, and wider ones do not."""
    codes = unpack_nibbles(stored, fmt) if fmt.bits == 4 else stored
    return decode(codes, fmt)
