"""Choosing each token's experts."""

from math import inf

import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.errors import NotModelledError
from labkit.extras.virtual.references.launching import check_floats, reference


@reference()
def npu_moe_gating_top_k_softmax(
    x: Tensor, finished: Tensor | None = None, k: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each token's k largest softmax weights, their experts, and row numbers by column.

    A finished token gets the number of experts as its expert.
    """
    check_floats(x=x)
    rank_in("x", x, 2, 3, no_rows=True)
    dtype_in("finished", finished, torch.bool)
    shape_in("finished", finished, x.shape[:-1])
    need(0 < k <= min(x.shape[-1], 1024), f"k is {k}, but must be 1 to {min(x.shape[-1], 1024)}.")
    weights, experts = _largest(x.float().softmax(-1), k)
    if finished is not None:
        experts = experts.masked_fill(finished[..., None], x.shape[-1])
    rows = torch.arange(experts.numel()).view(k, -1).T.reshape(experts.shape)
    return weights.to(x.dtype), experts.int(), rows.int()


@reference(gradients=("x",), unmodelled=("input_ids", "tid2eid", "renorm"), on_310p=False)
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose k experts from the best k_group groups. Return weights, experts and all the scores.

    Scores are a softmax, or with norm_type=1 sigmoids whose chosen ones are scaled to add up to 1.
    The bias only steers the choice. A group counts as its best score, or with group_select_mode=1
    its best two. The scores are zeros without out_flag.
    """
    check_floats(x=x, bias=bias)
    rank_in("x", x, 2, 2, no_rows=True)
    shape_in("bias", bias, x.shape[1:])
    if norm_type == 2:
        raise NotModelledError("norm_type=2, the root of softplus,")
    one_of("norm_type", norm_type, [0, 1])
    one_of("group_select_mode", group_select_mode, [0, 1])
    need(0 < k_group <= group_count, f"k_group is {k_group}, but must be 1 to {group_count}.")
    multiple_of("The number of experts", x.shape[1], group_count)
    most = x.shape[1] // group_count * k_group
    need(0 < k <= most, f"k is {k}, but must be 1 to {most}.")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    groups = (scores if bias is None else scores + bias).unflatten(1, (group_count, -1))
    merits = _largest(groups, 1 + group_select_mode)[0].sum(-1)
    left_out = torch.ones_like(merits, dtype=torch.bool).scatter(
        1, _largest(merits, k_group)[1], False
    )
    _, experts = _largest(groups.masked_fill(left_out[..., None], -inf).flatten(1), k)
    weights = scores.gather(1, experts)
    if norm_type:
        weights = weights / (weights.sum(-1, keepdim=True) + eps)
    reported = scores if out_flag else torch.zeros_like(scores)
    return (weights * routed_scaling_factor).to(x.dtype), experts.int(), reported


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the largest scores and their places. Unlike topk, the first wins a tie."""
    values, places = scores.sort(descending=True, stable=True)
    return values[..., :count], places[..., :count]
