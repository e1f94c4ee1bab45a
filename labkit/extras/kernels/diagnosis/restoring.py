"""Restore the strides that a call's tensors lose when they go through files."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.operator import Operator, map_argument
from labkit.errors import LabError, NotModelledError
from labkit.files.digits import digits_of, with_digits


def layouts(call: Operator) -> Iterator[Operator]:
    """The call as saved, then with its weight as a transposed view, then its scale too.

    Shapes and values stay. Strides decide along which axis four-bit codes are packed, and only
    one of the two axes gives the K of the activations.
    """
    yield call
    if call.roles.weight is None:
        return
    call = _with_view(call, call.roles.weight, -2)
    yield call
    for scale in call.roles.scales[:1]:
        yield _with_view(call, scale, -2)
        yield _with_view(call, scale, -3)  # MX scales are [K / 64, N, 2]


def first_accepted(calls: Iterable[Operator], chip: Chip) -> Operator:
    """The first of these readings of one call that the chip takes."""
    errors = []
    for call in calls:
        try:
            call.verify(chip)
        except LabError as error:
            errors.append(error)
        else:
            return call
    raise next((error for error in errors if isinstance(error, NotModelledError)), errors[0])


def _with_view(call: Operator, name: str, axis: int) -> Operator:
    return replace(call, **{name: map_argument(partial(_view, axis=axis), getattr(call, name))})


def _view(tensor: Tensor, axis: int) -> Tensor:
    if tensor.dim() < -axis:
        return tensor
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor  # torch cannot copy FP4
    stored = bits.transpose(axis, axis + 1).clone(memory_format=torch.contiguous_format)
    return with_digits(stored.view(tensor.dtype).transpose(axis, axis + 1), digits_of(tensor))
