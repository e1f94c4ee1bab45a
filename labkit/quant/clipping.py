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
    below, above = real[:, :-1], real[:, 1:]
    if rounding == "floor":
        return values.noise(real, above)
    if rounding == "zero":
        # A negative value that sits on a level stays there, so its edge is just past the level.
        just_past = below.float().nextafter(torch.tensor(torch.inf)).double()
        return values.noise(real, torch.where(grid(fmt)[1:] > 0, above, just_past))
    return values.noise(real, (below + above) / 2)


def predicted_noise(values: Distribution, real: Tensor, rounding: Rounding) -> Tensor:
    """The usual theory: each error is uniform over its step, and clipped values lose their excess.

    That gives step^2 / 12 for rounding to nearest, and step^2 / 3 for truncation.
    """
    divisor = 3 if rounding in ("zero", "floor") else 12
    inside = (values.below(real).diff() * real.diff() ** 2).sum(-1) / divisor
    return inside + values.excess(real[:, 0], real[:, -1])
