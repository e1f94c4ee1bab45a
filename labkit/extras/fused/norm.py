"""Add a residual and take the RMS norm: the first half of the fused quantizers.

The kernels sum the squares in several orders and use the chip's square root, so the model
claims no exact bits. It takes 1 / RMS in float64, and `rms_error` bounds a kernel's distance.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Habits
from labkit.ascend.contract import dtype_in, shape_in
from labkit.ascend.formats.rounding import narrow
from labkit.ascend.operator import Freedom

ROUNDOFF = 2**-24  # of float32

RMS_FREEDOM = Freedom(
    "1 / RMS depends on the order of a float sum and on the chip's square root",
    tuple({"sum_error": rms, "ulp_error": rest} for rms in (-1, 1) for rest in (-1, 1)),
)


def rms_error(width: int) -> float:
    """Return the relative error that a float32 kernel may have in 1 / RMS.

    The sum's bound is the one in cube.py, and the root halves it. Eight more roundings cover the
    squares, the mean, epsilon, and a root and a quotient that are each off by 1 ulp.
    """
    return (min(width, 8 * math.sqrt(width)) / 2 + 8) * ROUNDOFF


@dataclass(frozen=True, eq=False)
class AddRmsNorm:
    """(x1 + x2) / RMS * gamma + beta, over as many last axes as gamma has."""

    x1: Tensor
    x2: Tensor
    gamma: Tensor
    beta: Tensor | None
    epsilon: float

    @property
    def shape(self) -> tuple[int, int]:
        """The inputs as a matrix, with one row for each RMS."""
        return self.x1.numel() // self.gamma.numel(), self.gamma.numel()

    def check(self) -> None:
        """Check what both operators ask, once each has checked the ranks and the dtype of x1."""
        for name in ("x2", "gamma", "beta"):
            dtype_in(name, getattr(self, name), self.x1.dtype, when="like x1")
        shape_in("x2", self.x2, self.x1.shape)
        shape_in("gamma", self.gamma, self.x1.shape[-self.gamma.dim() :])
        shape_in("beta", self.beta, self.gamma.shape)

    def rows(self, rows: slice, habits: Habits) -> tuple[Tensor, Tensor]:
        """Return some rows of the sum, in the inputs' dtype, and of the norm, in float32.

        A kernel may hold "sum" in 16 bits, and "normed" both before and after gamma.
        """
        first, second = (x.reshape(self.shape)[rows].float() for x in (self.x1, self.x2))
        total = first + second
        held = habits.hold("sum", total)
        mean = held.square().mean(-1, keepdim=True, dtype=torch.float64)
        error = habits.sum_error * rms_error(self.gamma.numel())
        inverse = (mean + self.epsilon).rsqrt() * (1 + error)
        unit = habits.hold("normed", held * inverse.float())
        normed = habits.hold("normed", unit * self.gamma.flatten().float())
        if self.beta is not None:
            normed += self.beta.flatten().float()
        return narrow(total, self.x1.dtype, saturate=habits.saturates), normed
