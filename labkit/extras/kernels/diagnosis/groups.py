"""A call's group list: how it can be misread, cut down, and leave rows unwritten.

Operators name the kind of their list in different ways, or not at all. So both kinds are tried
here, and the model's own output says which one holds.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.operator import Operator, Stages
from labkit.extras.kernels.diagnosis.causes import Variant, activations, each, held


def misread_groups(call: Operator) -> Iterator[Variant]:
    """Yield a kernel that takes running totals for counts, and the reverse."""
    name, entries, height = call.roles.groups, _entries(call), _height(call)
    if name is None or entries is None or entries.dim() != 1:
        return
    if entries.diff().ge(0).all():
        totals = _like(call, entries.cumsum(0).clamp(max=height))
        story = f"takes the running totals in {name} for counts"
        yield Variant(("group-list",), story, inputs=((name, lambda _: totals),), mixes_rows=True)
    if entries.sum() > height:
        return
    # Counts read as totals can go backward, so that a later expert overwrites an earlier one.
    expert_of = torch.full((height,), len(entries))
    for expert, (start, end) in enumerate(pairwise([0, *entries.tolist()])):
        expert_of[start:end] = expert
    order = expert_of.argsort(stable=True)
    counts = _like(call, expert_of.bincount(minlength=len(entries) + 1)[:-1])
    gather = each(lambda tensor: tensor[order] if tensor.shape[:1] == (height,) else tensor)
    scatter = each(lambda y: y[order.argsort()] if y.shape[:1] == (height,) else y)
    yield Variant(
        ("group-list",),
        f"takes the counts in {name} for running totals",
        inputs=((name, lambda _: counts), *((rows, gather) for rows in call.roles.rows)),
        outputs=tuple((output, scatter) for output in call.outputs),
        mixes_rows=True,
    )


def cut_groups(call: Operator, rows: Tensor) -> Iterator[dict[str, Any]]:
    """Yield what the group list may become once only these rows, ascending, are left."""
    name, entries = call.roles.groups, _entries(call)
    if name is None or entries is None:
        yield {}
        return
    sizes = entries[:, 1] if entries.dim() == 2 else entries
    counts = torch.searchsorted(rows, sizes.cumsum(0)).diff(prepend=sizes.new_zeros(1))
    if entries.dim() == 2:
        yield {name: _like(call, torch.stack([entries[:, 0], counts], 1))}
        return
    yield {name: _like(call, torch.searchsorted(rows, entries.contiguous()))}
    yield {name: _like(call, counts)}


def first_unwritten(call: Operator, expected: Stages) -> int | None:
    """Find the first row of no group. The model gives zeros from there, and the chip anything."""
    entries, height = _entries(call), _height(call)
    if entries is None or any(output.shape[:1] != (height,) for output in expected.values()):
        return None
    ends = [entries[:, 1].sum() if entries.dim() == 2 else entries.sum()]
    if entries.dim() == 1 and entries.diff().ge(0).all():
        ends.insert(0, entries[-1])
    for end in map(int, ends):
        if end < height and not any(output[end:].float().any() for output in expected.values()):
            return end
    return None


def _entries(call: Operator) -> Tensor | None:
    entries = call.arguments().get(call.roles.groups or "")
    if entries is None or not len(entries) or len(held(call, activations(call))) != 1:
        return None
    return torch.as_tensor(entries).long()


def _height(call: Operator) -> int:
    return sum(x.shape[:-1].numel() for x in held(call, activations(call)))


def _like(call: Operator, entries: Tensor) -> Tensor | list[int]:
    given = getattr(call, call.roles.groups or "")
    return entries.to(given.dtype) if isinstance(given, Tensor) else entries.tolist()
