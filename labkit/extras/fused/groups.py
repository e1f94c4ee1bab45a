"""Which rows go to which expert, from each kind of group list."""

from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from labkit.ascend.contract import need
from labkit.errors import ContractError

TOTALS, COUNTS, PAIRS = 0, 1, 2  # the values of group_list_type


def group_rows(
    group_list: Tensor | list[int], kind: int, rows: int, name: str = "group_list"
) -> list[tuple[int, slice]]:
    """Return each expert that has rows, with its rows. Rows past the last group belong to none."""
    entries: list[Any] = group_list.tolist() if isinstance(group_list, Tensor) else list(group_list)
    experts = [pair[0] for pair in entries] if kind == PAIRS else range(len(entries))
    sizes = [pair[1] for pair in entries] if kind == PAIRS else entries
    ends = entries if kind == TOTALS else list(accumulate(sizes))
    spans = list(pairwise([0, *ends]))
    if any(end < start or end > rows for start, end in spans):
        wanted = "running totals that never fall" if kind == TOTALS else "counts, none negative"
        raise ContractError(
            f"{name} must hold {wanted}, for at most the {rows} rows of x, but it reaches "
            f"{max(ends)} and starts {entries[:8]}. The chip would not check this. "
            "Check which kind of group list the call names."
        )
    if kind == PAIRS:
        _check_pairs(entries, name)
    return [
        (expert, slice(start, end))
        for expert, (start, end) in zip(experts, spans, strict=True)
        if end > start
    ]


def _check_pairs(pairs: list[list[int]], name: str) -> None:
    for expert, size in pairs:
        need(
            size == 0 or 0 <= expert < len(pairs),
            f"{name} names expert {expert}, but there are {len(pairs)}. Pairs are [expert, rows].",
        )
    # GMMGroupMSparseProcess, in ops-transformer's grouped_matmul.h
    for (_, before), (expert, size) in pairwise(pairs):
        need(
            before or not size,
            f"{name} has expert {expert} after an empty group, where the kernel stops reading. "
            "Move the empty groups to the end.",
        )
