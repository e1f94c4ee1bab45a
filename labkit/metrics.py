"""How far one tensor is from another. Sums are taken in float64."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

PIECE = 2**16  # values widened at a time


def pieces(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Yield matching views of tensors of one shape. Flattening would copy a strided one."""
    first = tensors[0]
    if first.numel() <= PIECE:
        yield tensors
    elif rows := PIECE // first[0].numel():
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from pieces(*row)


def by_piece(measure: Callable[..., Sequence[Tensor | float]], *tensors: Tensor) -> Tensor:
    """Tabulate what `measure` gives for each piece, as float64 [figures, pieces]."""
    figures = [[float(figure) for figure in measure(*piece)] for piece in pieces(*tensors)]
    return torch.tensor(figures, dtype=torch.float64).T


def count(where: Callable[..., Tensor], *tensors: Tensor) -> int:
    """Count the places at which a condition holds."""
    return sum(int(where(*piece).sum()) for piece in pieces(*tensors))


def decibels(signal_energy: float, noise_energy: float) -> float:
    """Return their ratio in dB: inf without noise, -inf for noise on no signal."""
    if noise_energy == 0:
        return math.inf
    ratio = signal_energy / noise_energy
    return -math.inf if ratio == 0 else 10 * math.log10(ratio)


def energy(x: Tensor) -> float:
    """Sum the squares of the values."""
    flat = x.double().reshape(-1)
    return float(flat @ flat)


def sqnr_db(reference: Tensor, copy: Tensor) -> float:
    """Return the signal to quantization noise ratio of a copy, in dB."""
    return decibels(energy(reference), energy(copy.double() - reference.double()))


def cosine(a: Tensor, b: Tensor) -> float:
    """Return their cosine: 1 if both are all zero and NaN if only one is, as in msprobe."""
    return cosine_from(*products(a, b))


def products(a: Tensor, b: Tensor) -> tuple[float, float, float]:
    """Return a·b, a·a and b·b, each of which adds up over pieces."""
    return float(a.double().reshape(-1) @ b.double().reshape(-1)), energy(a), energy(b)


def cosine_from(product: float, energy_a: float, energy_b: float) -> float:
    """Return the cosine from the three sums that `products` gives."""
    norms = math.sqrt(energy_a), math.sqrt(energy_b)
    if 0 in norms:
        return 1.0 if norms == (0, 0) else math.nan
    return product / norms[0] / norms[1]


def differs(a: Tensor, b: Tensor) -> Tensor:
    """Mark where the values differ. NaN equals NaN, and -0 equals 0."""
    if a.is_floating_point() or b.is_floating_point():
        a, b = a.double(), b.double()
        return (a != b) & ~(a.isnan() & b.isnan())
    return a.long() != b.long()


def steps_apart(a: Tensor, b: Tensor) -> Tensor:
    """Return the distance in codes for integers or in ULPs for floats, of one dtype, as float64.

    A NaN is infinitely far from any number.
    """
    if not a.is_floating_point():
        return (a.long() - b.long()).double().abs()
    first, second = _ordinal(a), _ordinal(b)
    # Across zero the difference of two float64 ordinals would overflow int64.
    across = (first < 0) != (second < 0)
    steps = torch.where(across, first.double() - second.double(), (first - second).double()).abs()
    nan_a, nan_b = a.double().isnan(), b.double().isnan()
    return steps.masked_fill(nan_a | nan_b, math.inf).masked_fill(nan_a & nan_b, 0)


def _ordinal(x: Tensor) -> Tensor:
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    bits = x.view(integer).long()
    return torch.where(bits < 0, -(bits & torch.iinfo(integer).max), bits)
