"""Each expert's share of a call."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ops.core.contract import need
from labkit.ops.core.cube import Matrix
from labkit.ops.core.groups import group_rows
from labkit.ops.grouped_matmul.arguments import ALONG_K, Arguments


@dataclass(frozen=True, eq=False)
class Expert:
    """One dense matmul."""

    number: int
    place: slice | int  # in a joined output
    x: Matrix
    weight: Matrix
    out: torch.dtype
    bias: Tensor | None = None
    scale: Tensor | None = None  # or antiquant_scale
    offset: Tensor | None = None  # antiquant_offset
    token: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.weight.shape[1]


def experts(call: Arguments) -> Iterator[Expert]:
    """Those that have work to do."""
    return _along_k(call) if call.group_type == ALONG_K else _along_m(call)


def check_groups(call: Arguments) -> None:
    """Refuse a group list that does not fit the axis which it divides."""
    if call.group_type == ALONG_K:
        assert call.group_list is not None
        group_rows(call.group_list, call.list_kind, len(call.weight[0]))
    else:
        _inputs(call)


def _along_m(call: Arguments) -> Iterator[Expert]:
    weights = call.each(call.weight)
    optional = call.bias, call.scale or call.antiquant_scale, call.antiquant_offset
    columns = [call.each(given) for given in optional]
    for number, x, rows in _inputs(call):
        bias, scale, offset = (column[number] if column else None for column in columns)
        token = call.per_token_scale[0][rows] if call.per_token_scale else None
        left, right = call.left(x), call.right(weights[number])
        yield Expert(number, rows, left, right, call.out, bias, scale, offset, token)


def _along_k(call: Arguments) -> Iterator[Expert]:
    assert call.group_list is not None
    x, weight = call.x[0], call.weight[0]
    for number, span in group_rows(call.group_list, call.list_kind, len(weight)):
        yield Expert(number, number, Matrix(x[:, span]), Matrix(weight[span]), call.out)


def _inputs(call: Arguments) -> list[tuple[int, Tensor, slice]]:
    """Each expert with its input, and where that lies among the rows of all of x."""
    if call.shared:
        assert call.group_list is not None
        found = group_rows(call.group_list, call.list_kind, len(call.x[0]))
        return [(number, call.x[0][rows], rows) for number, rows in found]
    inputs, start = [], 0
    for number, x in enumerate(call.x):
        flat = x.flatten(0, -2)
        if len(flat):
            inputs.append((number, flat, slice(start, start + len(flat))))
        start += len(flat)
    if call.group_list is not None:
        listed = group_rows(call.group_list, call.list_kind, start)
        need(
            listed == [(number, rows) for number, _, rows in inputs],
            f"group_list does not match the rows of each x, {[len(x) for x in call.x]}. "
            "Leave it out.",
        )
    return inputs
