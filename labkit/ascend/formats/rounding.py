"""Round float32 values to a format's codes, as the chip's saturating casts do."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import Format, Rounding

_FLOAT32_EXPONENT = 0x7F800000
# A bfloat16 has seven mantissa bits. A midpoint takes one more than a value, and "past" another.
_MOST_TABLED_MANTISSA = 5
_FORMATS_KEPT = 64  # users can make any number of them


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


def uniform_draws(seed: int, positions: Tensor) -> Tensor:
    """Return a float32 in [0, 1) for each int64 position, which depends on that and the seed alone.

    It is the output of SplitMix64 (Steele, Lea and Flood, 2014) at that place in its sequence.
    """
    start = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    state = positions.numpy().view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + start
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(multiplier)
    return torch.from_numpy((state >> np.uint64(40)).view(np.int64)).float().mul_(2.0**-24)


def round_to_values(x: Tensor, fmt: Format, rounding: Rounding | Tensor) -> Tensor:
    """Return the value of the code that each float32 gets. Overflow saturates, and NaN gives 0.

    A tensor of uniform draws, shaped like x, rounds stochastically: a value goes to the level
    above it with the probability that makes the mean error zero.
    """

    def whole(steps: Tensor) -> Tensor:
        if isinstance(rounding, str):
            return round_whole(steps, rounding)
        below = steps.floor()
        return below + (steps - below > rounding)

    if fmt.is_integer:
        return whole(x).nan_to_num_(0.0).clamp_(fmt.min, fmt.max)
    if fmt.mantissa_bits:  # with none, a tie goes by the exponent's parity, which this cannot see
        inside = x.clamp(fmt.min, fmt.max).nan_to_num_(0.0)
        binade = (inside.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
        step = binade.mul_(2.0**-fmt.mantissa_bits).clamp_(min=fmt.values[1])
        steps = inside.div_(step)
        # Some other rules lose the sign of a zero.
        return (steps.round_() if rounding == "even" else whole(steps).copysign_(steps)).mul_(step)
    if isinstance(rounding, str):
        return decode(encode(x, fmt, rounding), fmt)
    levels, inside = grid(fmt).float(), x.nan_to_num(0.0).contiguous()
    place = torch.bucketize(inside, levels[1:-1], right=True)
    below, above = levels[place], levels[place + 1]
    return torch.where((inside - below) / (above - below) > rounding, above, below)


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
    if fmt.is_list or fmt.bits > 8 or (fmt.mantissa_bits or 0) > _MOST_TABLED_MANTISSA:
        return _search_codes(x, fmt, rounding).to(fmt.storage)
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
    if not fmt.values:
        return codes.float()
    return _look_up(_value_table(fmt), codes.view(torch.uint8) if fmt.bits <= 8 else codes)


def decode_nibbles(packed: Tensor, fmt: Format) -> Tensor:
    """Return the float32 values [..., 2K] of FP4 bytes [..., K], low nibble first."""
    return _look_up(_pair_table(fmt), packed.view(torch.uint8).contiguous()).view(torch.float32)


@lru_cache(_FORMATS_KEPT)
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


@lru_cache(_FORMATS_KEPT)
def _value_table(fmt: Format) -> Tensor:
    return torch.tensor(fmt.values, dtype=torch.float32)


@cache
def _pair_table(fmt: Format) -> Tensor:
    """Both values of each byte as one int64, which halves the look-ups."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    return decode(unpack_nibbles(every_byte, fmt), fmt).view(torch.int64)


@lru_cache(_FORMATS_KEPT)
def _code_table(fmt: Format, rounding: Rounding) -> Tensor:
    """Return the code of each of the 65,536 bfloat16 values."""
    x = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    return _search_codes(x, fmt, rounding).to(torch.uint8)


def _search_codes(x: Tensor, fmt: Format, rounding: Rounding) -> Tensor:
    """Find each float32's code, as int64, by its place among the format's thresholds."""
    thresholds, codes = _ladder(fmt, rounding)
    x = x.nan_to_num(0.0).contiguous()
    found = _look_up(codes, torch.bucketize(x, thresholds, right=True))
    sign_bit = len(fmt.values) // 2
    if fmt.is_list or fmt.values[sign_bit] != 0:  # it has no negative zero
        return found
    return found.masked_fill_((found == 0) & x.signbit(), sign_bit)


@lru_cache(_FORMATS_KEPT)
def _ladder(fmt: Format, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """Return the least float32 [L - 1] that reaches each level but the first, and the codes [L]."""
    levels = grid(fmt)
    ordered, order = _value_table(fmt).double().nan_to_num(torch.inf).sort(stable=True)
    codes = order[torch.searchsorted(ordered, levels)]
    below, above = levels[:-1], levels[1:]
    always = torch.ones_like(above, dtype=torch.bool)
    middle = (below + above) / 2
    edge, edge_goes_up = {
        "even": (middle, codes[1:] % 2 == 0),
        "away": (middle, middle >= 0),
        "up": (middle, always),
        "zero": (above.where(above > 0, below), above > 0),
        "floor": (above, always),
    }[rounding]
    nearest = edge.float()
    reaches = (nearest > edge) | ((nearest == edge) & edge_goes_up)
    return nearest.where(reaches, nearest.nextafter(torch.tensor(torch.inf))), codes


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    if index.dim() == 2 and not index.is_contiguous() and index.T.is_contiguous():
        return _look_up(table, index.T).T
    if index.numel() == 0:
        return table.new_empty(index.shape)
    # gather runs on every core, which indexing and index_select do not.
    rows = index.reshape(-1, index.shape[-1] if index.dim() else 1).long()
    return table.expand(len(rows), -1).gather(1, rows).reshape(index.shape)
