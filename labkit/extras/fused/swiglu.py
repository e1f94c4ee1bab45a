"""SwiGLU, and the quantizer that follows it in the fused operators.

The chip's exp is not correctly rounded, so no exact bits are claimed. A habit's `ulp_error`
pushes every result to one edge of the bound below.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.chips import Habits
from labkit.ascend.formats.records import Format
from labkit.ascend.operator import Freedom, Stages
from labkit.ascend.tiling import by_rows
from labkit.ascend.vector import quantize_by_peak, row_peak

# 8 ulp: 1 each for exp and the divisions, and the rest for the roundings that they can flip.
# Ascend C names 950's exp instruction PRECISION_1ULP. A2's is assumed to be as good.
RELATIVE_BOUND = 2.0**-20
_STEEPEST_SLOPE = 1.1  # of x * sigmoid(x)

EXP_ERROR = Freedom(
    "exp and division may move a SwiGLU value by 2^-20 of itself",
    ({"ulp_error": -1}, {"ulp_error": 1}),
)


@dataclass(frozen=True)
class Gating:
    """Which columns pass through the sigmoid, and the constants of the clamped variant."""

    left: bool = True
    interleaved: bool = False  # the even columns, whatever `left` says
    limit: float | None = None
    alpha: float = 1.0
    bias: float = 0.0

    def split(self, wide: Tensor, habits: Habits) -> tuple[Tensor, Tensor]:
        """Return the activated half of the columns, and the linear half."""
        alternates = self.interleaved != (habits.gate == "other-layout")
        first, second = (wide[:, ::2], wide[:, 1::2]) if alternates else wide.chunk(2, -1)
        is_first = (self.left or self.interleaved) != (habits.gate == "swapped")
        return (first, second) if is_first else (second, first)


@dataclass(frozen=True, eq=False)
class Activation:
    """Float32 values [M, H]. At an edge of the bound, `opposite` holds the other edge."""

    values: Tensor
    opposite: Tensor | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Activation":
        """Apply `change` to the values at both edges."""
        opposite = None if self.opposite is None else change(self.opposite)
        return Activation(change(self.values), opposite)


def swiglu(wide: Tensor, gating: Gating, habits: Habits, doubt: Tensor | None = None) -> Activation:
    """Compute a / (1 + exp(-a)) * b from [M, 2H], as in ops-nn's dequant_swiglu_quant.h.

    `doubt` is how far each value of `wide` may itself be off.
    """
    gate, linear = gating.split(wide, habits)
    if gating.limit is not None:
        if "gate" in habits.clamps:
            gate = gate.clamp(max=gating.limit)
        if "linear" in habits.clamps:
            linear = linear.clamp(-gating.limit, gating.limit)
        linear = linear + gating.bias
    # Through float64, so that the bits do not depend on the host's float32 exp.
    power = (gate * -gating.alpha).double().exp_().float()
    swish = gate / power.add_(1)
    values = swish * linear
    if not habits.ulp_error:
        return Activation(values)
    slack = values.abs() * RELATIVE_BOUND
    if doubt is not None:
        gate_doubt, linear_doubt = gating.split(doubt, habits)
        slack += _STEEPEST_SLOPE * gate_doubt * (linear.abs() + linear_doubt)
        slack += swish.abs() * linear_doubt
    push = habits.ulp_error * slack.copysign(values)
    return Activation(values + push, values - push)


def quantize_tokens(activation: Activation, fmt: Format, habits: Habits) -> Stages:
    """Quantize each row of the activation [M, H] by its peak, to codes and a scale [M]."""
    values = activation.values
    # A code is furthest off when its value and its row's peak err in opposite directions.
    peak = None if activation.opposite is None else row_peak(activation.opposite)
    codes, scale, ratio = quantize_by_peak(values, fmt, habits, peak=peak)
    return {"activated": values, "ratio": ratio, "y": codes, "scale": scale[:, 0]}


def by_groups(
    kernel: Callable[[int, slice], Stages],
    groups: Iterable[tuple[int, slice]],
    width: int,
    blank: Stages,
    keep: Iterable[str],
) -> Stages:
    """Fill `blank` with what `kernel` gives for an expert and a run of its rows."""
    stages, height = dict(blank), len(blank["y"])
    for expert, rows in groups:

        def piece(part: slice, expert: int = expert, start: int = rows.start) -> Stages:
            return kernel(expert, slice(start + part.start, start + part.stop))

        for name, part in by_rows(piece, (rows.stop - rows.start, width), set(keep)).items():
            if name not in stages:
                stages[name] = torch.zeros(height, *part.shape[1:], dtype=part.dtype)
            stages[name][rows] = part
    return stages
