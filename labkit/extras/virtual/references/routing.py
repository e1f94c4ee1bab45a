"""Routing tokens to experts, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor

from labkit.ascend.contract import absent, dtype_in, need, one_of, rank_in, shape_in
from labkit.ascend.formats.records import INT8
from labkit.ascend.formats.rounding import encode
from labkit.errors import ContractError, NotModelledError
from labkit.extras.fused.groups import COUNTS, PAIRS, TOTALS
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.references.launching import Ints, check_floats, check_indices, reference

_UNQUANTIZED, _STATIC, _DYNAMIC = -1, 0, 1  # the values of quant_mode


@reference(gradients=("tokens",), unmodelled=("padded_mode",), on_310p=False)
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Sort copies of tokens [T, H] by their experts [T, K]. Return them, and each copy's row.

    num_out_tokens, unless it is 0, cuts the rows as the end of a slice does.
    """
    rank_in("tokens", tokens, 2, 2, no_rows=True)
    dtype_in("indices", indices, torch.int32, torch.int64)
    shape_in("indices", indices, [len(tokens)], [len(tokens), indices.shape[-1]])
    order = indices.flatten().argsort(stable=True)
    sources = order[: num_out_tokens or None] // (indices.shape[1] if indices.dim() == 2 else 1)
    # Through float32, so that a token's gradients are summed there.
    wide = tokens.float() if tokens.requires_grad else tokens
    return wide[sources].to(tokens.dtype), order.argsort().int()


@reference(gradients=("permuted_tokens", "probs"), unmodelled=("padded_mode", "restore_shape"))
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Ints = None,
) -> Tensor:
    """Fetch each copy from its row, and with probs [T, K] sum each token's weighted copies.

    A copy whose row was cut off counts as zero.
    """
    check_floats(permuted_tokens=permuted_tokens)
    rank_in("permuted_tokens", permuted_tokens, 2, 2, no_rows=True)
    dtype_in("sorted_indices", sorted_indices, torch.int32)
    count = sorted_indices.numel()
    shape_in("sorted_indices", sorted_indices, [count])
    check_indices("sorted_indices", sorted_indices, max(count, len(permuted_tokens)))
    padded = torch.nn.functional.pad(permuted_tokens, (0, 0, 0, 1))
    copies = padded[sorted_indices.clamp(max=len(permuted_tokens))]
    if probs is None:
        return copies
    check_floats(probs=probs)
    rank_in("probs", probs, 2, 2, no_rows=True)
    need(probs.numel() == count, f"probs has {probs.numel()} values, but needs {count}.")
    weighted = copies.unflatten(0, probs.shape) * probs.float()[..., None]
    return weighted.sum(1).to(permuted_tokens.dtype)


@reference(unmodelled=("x_dtype",))
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Sequence[int] = (),
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sort copies of x [T, H] by their experts [T, K], and quantize them to int8 if asked.

    Return the rows, the map between copies and rows, the experts' group list, and the rows'
    scales. What the chip leaves unwritten is zero here.
    """
    if machine.chip.family == "310P":
        raise NotModelledError("npu_moe_init_routing_v2 on 310P, where its outputs differ,")
    if quant_mode not in (_UNQUANTIZED, _STATIC, _DYNAMIC):
        raise NotModelledError(f"quant_mode={quant_mode}")
    if x.dtype.is_floating_point and x.element_size() == 1:
        raise NotModelledError(f"An x of {x.dtype}")
    rank_in("x", x, 2, 2, no_rows=True)
    dtype_in("x", x, *machine.chip.floats, torch.float32, torch.int8)
    dtype_in("expert_idx", expert_idx, torch.int32)
    shape_in("expert_idx", expert_idx, [len(x), expert_idx.shape[-1]])
    one_of("drop_pad_mode", drop_pad_mode, [0, 1])
    one_of("row_idx_type", row_idx_type, [0] if drop_pad_mode else [0, 1])
    one_of("expert_tokens_num_type", expert_tokens_num_type, [TOTALS, COUNTS, PAIRS])
    first, end = _active_experts(active_expert_range, expert_num)

    # Copies for later experts sort after the active ones, then those for earlier experts.
    experts, active = expert_idx.flatten().long() - first, end - first
    experts, order = experts.where(experts >= 0, torch.iinfo(torch.int32).max).sort(stable=True)
    experts = experts.clamp(max=active)
    counts = experts.bincount(minlength=active + 1)
    rows, kept = torch.arange(len(order)), experts < active
    length = min(active_num, len(order)) if active_num > 0 else len(order)
    if drop_pad_mode:
        need(active == expert_num, "drop_pad_mode=1 needs every expert to be active.")
        need(0 < expert_capacity <= len(x), f"expert_capacity must be from 1 to {len(x)}.")
        places = rows - (counts.cumsum(0) - counts)[experts]
        rows, kept = experts * expert_capacity + places, kept & (places < expert_capacity)
        length = expert_num * expert_capacity
    row_map = order if row_idx_type else rows.where(kept, -1)[order.argsort()]
    kept = kept & (rows < length)
    tokens = order[kept] // expert_idx.shape[1]
    codes, scales = _quantize(x, tokens, experts[kept], active, quant_mode, scale, offset)
    expanded = codes.new_zeros(length, x.shape[1]).index_put((rows[kept],), codes)
    row_scales = scales.new_zeros(length).index_put((rows[kept],), scales)
    if drop_pad_mode:
        expanded = expanded.unflatten(0, (expert_num, expert_capacity))
    groups = _group_list(counts[:-1], first, expert_num, expert_tokens_num_type)
    if not expert_tokens_num_flag:
        groups = torch.zeros_like(groups)
    return expanded, row_map.int(), groups, row_scales


def _active_experts(given: Sequence[int], expert_num: int) -> Sequence[int]:
    bounds = list(given) or [0, expert_num]
    need(
        len(bounds) == 2 and 0 <= bounds[0] < bounds[1] <= expert_num,
        f"active_expert_range is {bounds} and expert_num {expert_num}, but the range must be "
        "[first, end] with 0 <= first < end <= expert_num.",
    )
    return bounds


def _group_list(counts: Tensor, first: int, expert_num: int, kind: int) -> Tensor:
    if kind != PAIRS:
        return counts if kind == COUNTS else counts.cumsum(0)
    (busy,) = counts.nonzero(as_tuple=True)
    pairs = torch.stack([first + busy, counts[busy]], 1)
    return torch.nn.functional.pad(pairs, (0, 0, 0, expert_num - len(pairs)))


def _quantize(
    x: Tensor,
    tokens: Tensor,
    experts: Tensor,
    active: int,
    mode: int,
    scale: Tensor | None,
    offset: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the tokens' rows as quant_mode stores them, and a scale for each."""
    dtype_in("scale", scale, torch.float32)
    dtype_in("offset", offset, torch.float32)
    no_scales = torch.zeros(len(tokens))
    if not len(x):  # torch_npu returns before CANN sees the scales
        return x if mode == _UNQUANTIZED else x.to(torch.int8), no_scales
    if mode != _STATIC:
        absent("unless quant_mode is 0", offset=offset)
    if mode == _UNQUANTIZED:
        shape_in("scale", scale, [len(x)])
        return x[tokens], no_scales if scale is None else scale[tokens]
    wide = x[tokens].float()
    if mode == _STATIC:
        if scale is None or offset is None:
            raise ContractError("quant_mode=0 needs scale and offset.")
        shape_in("scale", scale, [1])
        shape_in("offset", offset, [1])
        return encode(wide * scale + offset, INT8), no_scales
    if scale is not None:
        shape_in("scale", scale, [1, x.shape[1]], [active, x.shape[1]])
        wide = wide * scale.expand(active, -1)[experts]
    steps = wide.abs().amax(-1) / INT8.max
    return encode(wide / steps[:, None], INT8), steps
