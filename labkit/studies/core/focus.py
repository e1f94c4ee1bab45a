"""Pick one output out of a layer's run, which then skips the pieces that cannot hold it.

The pieces that do run are those of the whole matmul, so the output has the bits that it has there.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.operator import Stages
from labkit.quant.weights import Weight


@dataclass(frozen=True, eq=False)
class Factor:
    """One row of x or of the weight, after any transform. Each field is float64 [K]."""

    values: np.ndarray
    quantized: np.ndarray
    codes: np.ndarray  # their values; NaN for an operand that has none, and so are its scales
    scales: np.ndarray
    zero_points: np.ndarray


@dataclass(frozen=True, eq=False)
class Cell:
    """One output, with the two rows that it is the product of."""

    token: int
    column: int
    x: Factor
    weight: Factor
    bias: float | None
    exact: float
    accumulator: float
    folded_bias: float  # what the cube unit adds to the sum, before it is scaled
    scaled: float
    output: float

    @property
    def error(self) -> float:
        return self.output - self.exact


@dataclass(eq=False)
class Focus:
    """The output that is wanted. None stands for the token or column of largest error."""

    token: int | None
    column: int | None
    cell: Cell | None = None  # once the layer has run

    def skips(self, rows: slice, columns: slice) -> bool:
        """Say whether the piece of these tokens and columns cannot hold the output."""
        pairs = (self.token, rows), (self.column, columns)
        return any(at is not None and not span.start <= at < span.stop for at, span in pairs)

    def take(
        self,
        rows: slice,
        columns: slice,
        operands: tuple[Tensor, Tensor, Tensor | None],
        trace: Stages,
        weight_seen: Tensor,
        stored: Weight | None,
    ) -> None:
        """Keep the wanted output of a piece, whose `operands` are its x, weight and bias."""
        x, weight, bias = operands
        down, across = _within(self.token, rows), _within(self.column, columns)
        exact = x[down] @ weight[across].T
        if bias is not None:
            exact += bias[across]
        errors = (trace["y"][down, across].double() - exact).abs()
        first, second = divmod(int(errors.argmax()), errors.shape[1])
        if self.cell and abs(self.cell.error) >= float(errors[first, second]):
            return
        row, column = down.start + first, across.start + second
        of_weight = stored.rows(slice(column, column + 1)).tensors("weight") if stored else {}
        of_weight["weight_seen"] = weight_seen[column : column + 1]
        total = float(trace["accumulator"][row, column])
        self.cell = Cell(
            token=rows.start + row,
            column=columns.start + column,
            x=_factor("x", x[row], trace, row),
            weight=_factor("weight", weight[column], of_weight, 0),
            bias=None if bias is None else float(bias[column]),
            # It is summed again, so that its last bits do not depend on how it was found.
            exact=float(x[row] @ weight[column]) + (0 if bias is None else float(bias[column])),
            accumulator=total,
            folded_bias=float(trace["biased"][row, column]) - total if "biased" in trace else 0.0,
            scaled=float(trace["scaled"][row, column]),
            output=float(trace["y"][row, column]),
        )


def _within(index: int | None, span: slice) -> slice:
    if index is None:
        return slice(0, span.stop - span.start)
    return slice(index - span.start, index - span.start + 1)


def _factor(name: str, values: Tensor, stages: Stages, row: int) -> Factor:
    def part(suffix: str, missing: float) -> np.ndarray:
        rows = stages.get(f"{name}_{suffix}", torch.full((1, 1), missing))
        return rows[row if len(rows) > 1 else 0].double().expand(len(values)).numpy().copy()

    seen, codes, scales = (part(suffix, np.nan) for suffix in ("seen", "codes", "scale"))
    return Factor(values.numpy().copy(), seen, codes, scales, part("zero_point", 0))
