"""One scale for a whole tensor: the grid that a clipping threshold gives, and its error."""

import torch
from torch import Tensor

from labkit.formats.records import Format, Rounding
from labkit.formats.rounding import grid
from labkit.quant.distribution import Distribution


def levels(fmt: Format, scale: Tensor, zero_point: Tensor) -> Tensor:
    """The real value of each code, [P, L], ascending."""
    return (grid(fmt) - zero_point.double()[:, None]) * scale.double()[:, None]


def rounding_noise(values: Distribution, fmt: Format, real: Tensor, rounding: Rounding) -> Tensor:
    """The squared error [P] of each grid in `real`. Tie rules do not change it."""
    return values.noise(real, _edges(fmt, real, rounding))


def flushed_share(values: Distribution, fmt: Format, real: Tensor, rounding: Rounding) -> float:
    """Return the share of the values that are not zero, but go to zero on the grid `real` [L]."""
    ends = real.new_tensor([torch.inf])
    on_level = values.below(torch.cat([-ends, _edges(fmt, real[None], rounding)[0], ends])).diff()
    zero = torch.zeros(1)
    zeros = values.below(zero.nextafter(zero + 1)) - values.below(zero)
    return float(on_level[real == 0].sum() - zeros) / len(values.ordered)


def predicted_noise(values: Distribution, real: Tensor, rounding: Rounding) -> Tensor:
    """The usual theory: each error is uniform over its step, and clipped values lose their excess.

    That gives step^2 / 12 for rounding to nearest, and step^2 / 3 for truncation.
    """
    divisor = 3 if rounding in ("zero", "floor") else 12
    inside = (values.below(real).diff() * real.diff() ** 2).sum(-1) / divisor
    return inside + values.excess(real[:, 0], real[:, -1])


def _edges(fmt: Format, real: Tensor, rounding: Rounding) -> Tensor:
    """Return the values [P, L - 1] at which each grid passes from one level to the next."""
    below, above = real[:, :-1], real[:, 1:]
    if rounding == "floor":
        return above
    if rounding == "zero":
        # A negative value that sits on a level stays there, so its edge is just past the level.
        just_past = below.float().nextafter(torch.tensor(torch.inf)).double()
        return torch.where(grid(fmt)[1:] > 0, above, just_past)
    return (below + above) / 2
