"""A Hadamard rotation with random signs, which spreads each outlier over many channels."""

import math
from functools import cache

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.quant.transforms.base import FittedTransform, LayerTransform

MAX_BLOCK = 256


class Rotation(LayerTransform):
    """A switch. x and the weight are multiplied by the same orthogonal matrix."""

    keyword, noun, participle = "rotate", "rotation", "rotated"
    help = "A Hadamard rotation of x and the weight"

    def fit(self, x_peak: Tensor | None, weight_peak: Tensor | None) -> FittedTransform:
        return FittedTransform(activations=hadamard, weight=hadamard)


def hadamard(rows: Tensor) -> Tensor:
    """Rotate [..., K] in blocks: the largest power of two that divides K, up to 256."""
    size = math.gcd(rows.shape[-1], MAX_BLOCK)
    if size == 1:
        raise LabError(f"Rotation needs an even K, but K is {rows.shape[-1]}. Turn rotate off.")
    return (rows.reshape(-1, size) @ _rotation(size).to(rows)).reshape(rows.shape)


@cache
def _rotation(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    # Without random signs, a mean common to all channels would pile up in the first one.
    signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(0)) * 2 - 1
    return signs * matrix / math.sqrt(size)
