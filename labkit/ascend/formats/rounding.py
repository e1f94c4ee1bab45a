"""Round float32 values to a format's codes, as the chip's saturating casts do."""

from functools import cache

import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import Format, Rounding


def code_values(stored: Tensor, fmt: Format) -> Tensor:
    """Decode to float32. Four-bit codes come packed, and wider ones do not."""
    codes = unpack_nibbles(stored, fmt) if fmt.bits == 4 else stored
    return decode(codes, fmt)


def round_whole(x: Tensor, rounding: Rounding = "even") -> Tensor:
    """Round to whole numbers, in x's dtype."""
    if rounding == "even":
        return x.round()
    if rounding == "zero":
        return x.trunc()
    if rounding == "floor":
        return x.floor()
    # floor(x + 0.5) would round the sum first, and so take 0.49999997 to 1.
    if rounding == "up":
        below = x.floor()
        return below + (x - below >= 0.5)
    inner = x.trunc()
    return inner + x.sign() * ((x - inner).abs() >= 0.5)


def encode(
    x: Tensor,
    fmt: Format,
    rounding: Rounding | None = None,
    *,
    in_range: bool = False,
    overwrite: bool = False,
) -> Tensor:
    """Round each value to a code in `fmt.storage`. Overflow saturates, and NaN gives 0.

    With `in_range` the caller vouches that neither occurs, which saves two passes. With
    `overwrite` it gives up x as scratch space, which saves a buffer.
    """
    rounding = rounding or fmt.rounding
    x = x.float()
    if fmt.is_integer:
        exact = x.double() if fmt.bits > 24 else x
        in_place = overwrite and rounding == "even"
        whole = exact.round_() if in_place else round_whole(exact, rounding)
        if not in_range:
            whole.nan_to_num_(0.0).clamp_(fmt.min, fmt.max)
        return whole.to(fmt.storage)
    if rounding == "even" and fmt.storage.is_floating_point:
        # torch's own cast is faster than the table, but it does not saturate.
        if not in_range:
            x = torch.clamp(x, fmt.min, fmt.max, out=x if overwrite else None).nan_to_num_(0.0)
        return x.to(fmt.storage)
    index = _bfloat16_index(x, rounding, overwrite=overwrite)
    return _look_up(_code_table(fmt, rounding), index).view(fmt.storage)


def _bfloat16_index(x: Tensor, rounding: Rounding, *, overwrite: bool) -> Tensor:
    """Return, as int32, the bits of a bfloat16 that rounds to the same code as each float32.

    A format's values and midpoints are all bfloat16 values, so x's top 16 bits place it among them.
    """
    if rounding in ("away", "zero"):
        # Being just past a midpoint or a value is the same as being on it. A NaN must go first,
        # since its top bits alone may read as inf.
        bits = torch.nan_to_num(x, nan=0.0, out=x if overwrite else None).view(torch.int32)
    else:
        # Set the last of the top bits if any lower bit is set, which tells past from on.
        whole = x.view(torch.int32)
        bits = (whole & 0xFFFF).add_(0xFFFF).bitwise_or_(whole)
    return bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF)


def decode(codes: Tensor, fmt: Format) -> Tensor:
    """Return the float32 value of each code."""
    if fmt.is_integer:
        return codes.float()
    return _look_up(_value_table(fmt), codes.view(torch.uint8))


def decode_nibbles(packed: Tensor, fmt: Format) -> Tensor:
    """Return the float32 values [..., 2K] of FP4 bytes [..., K], low nibble first."""
    return _look_up(_pair_table(fmt), packed.view(torch.uint8).contiguous()).view(torch.float32)


@cache
def grid(fmt: Format) -> Tensor:
    """Return the format's distinct finite values, ascending, in float64."""
    if fmt.is_integer:
        return torch.arange(fmt.min, fmt.max + 1, dtype=torch.float64)
    values = _value_table(fmt).double()
    return values[values.isfinite()].unique()


def narrow(
    x: Tensor, dtype: torch.dtype, rounding: Rounding = "even", *, saturate: bool = False
) -> Tensor:
    """Cast float32 x to a float dtype. A saturating cast never gives inf, and takes NaN to 0."""
    if saturate:
        limit = torch.finfo(dtype).max
        x = x.clamp(-limit, limit).nan_to_num_(0.0)
    nearest = x.to(dtype)
    if rounding == "even" or dtype.itemsize > 2:
        return nearest
    # Adding 1 to a float's bits gives its neighbour of larger magnitude.
    inner_bits = nearest.view(torch.int16) - (nearest.float().abs() > x.abs()).short()
    inner, outer = inner_bits.view(dtype), (inner_bits + 1).view(dtype)
    gap_in, gap_out = (x - inner.float()).abs(), (outer.float() - x).abs()
    outward = _rounds_outward(gap_in, gap_out, x < 0, rounding, inner_bits % 2 == 1)
    return torch.where(
        outward | (nearest.isinf() & (rounding != "zero") & x.isfinite()), outer, inner
    )


def _rounds_outward(
    gap_in: Tensor, gap_out: Tensor, negative: Tensor, rounding: Rounding, inner_is_odd: Tensor
) -> Tensor:
    """Whether a value between two neighbours goes to the one of larger magnitude."""
    if rounding == "zero":
        return torch.zeros_like(negative)
    if rounding == "floor":
        return negative & (gap_in > 0)
    on_tie = {"even": inner_is_odd, "away": torch.ones_like(negative), "up": ~negative}[rounding]
    return (gap_in > gap_out) | ((gap_in == gap_out) & on_tie)


@cache
def _value_table(fmt: Format) -> Tensor:
    return torch.tensor(fmt.values, dtype=torch.float32)


@cache
def _pair_table(fmt: Format) -> Tensor:
    """Both values of each byte as one int64, which halves the look-ups."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    return decode(unpack_nibbles(every_byte, fmt), fmt).view(torch.int64)


@cache
def _code_table(fmt: Format, rounding: Rounding) -> Tensor:
    """The code of each of the 65,536 bfloat16 values."""
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).double()
    values = _value_table(fmt).double()
    sign_bit = len(values) // 2
    finite = values[:sign_bit].isfinite().nonzero()[:, 0]
    ladder, order = values[finite].sort()
    codes = finite[order]
    size = x.abs().nan_to_num(0.0).clamp(max=fmt.max)
    inner = torch.searchsorted(ladder, size, right=True) - 1
    outer = (inner + 1).clamp(max=len(ladder) - 1)
    negative = x.signbit() & ~x.isnan()
    outward = _rounds_outward(
        size - ladder[inner], ladder[outer] - size, negative, rounding, codes[inner] % 2 == 1
    )
    code = codes[torch.where(outward, outer, inner)]
    has_negative_zero = bool(values[sign_bit] == 0)
    signed = negative & ((code > 0) | has_negative_zero)
    return torch.where(signed, code + sign_bit, code).to(torch.uint8)


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    if index.dim() == 2 and not index.is_contiguous() and index.T.is_contiguous():
        return _look_up(table, index.T).T
    if index.numel() == 0:
        return table.new_empty(index.shape)
    # gather runs on every core, which indexing and index_select do not.
    rows = index.reshape(-1, index.shape[-1] if index.dim() else 1).long()
    return table.expand(len(rows), -1).gather(1, rows).reshape(index.shape)
