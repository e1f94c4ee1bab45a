"""How npu_grouped_matmul may be grouped and laid out, whatever its form.

From op-plugin's GroupedMatmulKernelNpuOpApi.cpp and ops-transformer's aclnn_grouped_matmul.cpp.
"""

import torch
from torch import Tensor

from labkit.errors import NotModelledError
from labkit.formats.records import E4M3, INT4
from labkit.ops.core.chips import Chip
from labkit.ops.core.contract import (
    dtype_in,
    multiple_of,
    need,
    one_of,
    product_shape,
    rank_in,
    shape_in,
    within_width,
)
from labkit.ops.core.cube import is_transposed
from labkit.ops.core.groups import COUNTS, PAIRS, TOTALS
from labkit.ops.core.layouts import NZ, format_of
from labkit.ops.grouped_matmul.arguments import ALONG_K, ALONG_M, NO_GROUPS, Arguments

_MAX_GROUPS = 1024
_NZ_ROWS, _NZ_BYTES = 16, 32  # one tile


def check(call: Arguments, chip: Chip) -> None:
    need(bool(call.x and call.weight), "x and weight must each hold at least one tensor.")
    one_of("split_item", call.split_item or 0, [0, 1, 2, 3])
    if isinstance(call.group_list, list):
        one_of("with a list of ints as group_list, group_type", call.group_type, [None, ALONG_M])
    else:
        need(call.group_type is not None, "Requires manual passing group_type: 0 groups rows.")
        known = call.group_type in (NO_GROUPS, ALONG_M, ALONG_K)
        need(known, f"The group type must be -1, 0 or 2, but is {call.group_type}.")
    for x in call.x:
        rank_in("x", x, 2, 2 if call.shared or call.joined else 6, no_rows=True)
        dtype_in("every x", x, call.x[0].dtype)
    for weight in call.weight:
        rank_in("weight", weight, 2, 3 if len(call.weight) == 1 else 2)
        dtype_in("every weight", weight, call.weight[0].dtype)
    if call.tuning_config:
        expected, rows = call.tuning_config[0], max(len(x) for x in call.x)
        valid = isinstance(expected, int) and 0 <= expected <= rows
        need(valid, f"tuning_config starts with {expected!r}, but must be an int in 0..{rows}.")
    _refuse_unmodelled(call, chip)
    if chip.family == "310P":
        _check_310p(call)
    if call.group_type == ALONG_K:
        _check_along_k(call, chip)
    else:
        _check_lists(call, chip)
        _check_sizes(call, chip)
    if format_of(call.weight[0]) == NZ and chip.family == "A2":
        _check_nz(call)


def _refuse_unmodelled(call: Arguments, chip: Chip) -> None:
    for name in ("activation_input", "activation_quant_scale", "activation_quant_offset"):
        need(not getattr(call, name), f"{name} is reserved. Leave it out.")
    one_of("act_type", call.act_type or 0, [0] if chip.family == "310P" else [0, 1, 2, 4, 5])
    if call.act_type:
        raise NotModelledError("a grouped matmul with act_type")
    mx_weights = bool(call.antiquant_scale and call.antiquant_scale[0].itemsize == 1)
    narrow_weights = call.x[0].dtype == E4M3.storage and call.weight[0].itemsize == 4
    if chip.family == "950" and (mx_weights or narrow_weights):
        raise NotModelledError("FP4 weights with 16-bit or FP8 activations")


def _check_310p(call: Arguments) -> None:
    dtype_in("x", call.x[0], torch.float16)
    dtype_in("weight", call.weight[0], torch.float16)
    need(
        call.stacked and isinstance(call.group_list, Tensor) and call.group_type == ALONG_M,
        "310P takes one x, one weight [E, K, N], group_type=0 and a tensor as group_list.",
    )
    multiple_of("N", call.sizes[1], 16)


def _check_along_k(call: Arguments, chip: Chip) -> None:
    if not call.joined or (chip.family == "950" and call.form != "float"):
        raise NotModelledError("groups along K with several outputs or quantized operands")
    single = call.shared and len(call.weight) == 1 and not call.stacked
    need(
        single and call.form == "float" and not call.bias,
        "group_type=2 takes one float x [M, K], one weight [K, N], a group_list and no bias.",
    )
    x, weight = call.x[0], call.weight[0]
    product_shape(x.shape, weight.shape)
    need(
        (is_transposed(x) or 1 in x.shape) and (not is_transposed(weight) or 1 in weight.shape),
        "with group_type=2, x must be a transposed view, and weight must not be one.",
    )
    assert isinstance(call.group_list, Tensor)
    rank_in("group_list", call.group_list, 1, 1)
    _check_group_list(call, chip, len(call.group_list))


def _check_lists(call: Arguments, chip: Chip) -> None:
    count = len(call.each(call.weight))
    if isinstance(call.group_list, list):
        simple = not (call.stacked or call.per_token_scale) and call.x[0].dtype != torch.float32
        need(
            simple and call.out == call.x[0].dtype and call.weight[0].dtype != torch.int32,
            "a list of ints as group_list needs a list of 2-D weights, no float32 or int4, no "
            "per_token_scale, and an output like x. Pass an int64 tensor and group_type=0.",
        )
    elif call.group_type == NO_GROUPS:
        apart = not (call.joined or call.stacked) and call.group_list is None
        need(apart, "group_type=-1 needs 2-D weights, split_item 0 or 1, and no group_list.")
    else:
        need(call.joined, "group_type=0 gives one output. Pass split_item=2.")
        need(call.stacked or count > 1, "a single weight must be [E, K, N]. Pass weight[None].")
    need(
        call.shared or (len(call.x) == count and not call.stacked),
        f"x holds {len(call.x)} tensors for {count} experts. Pass one x and a group_list, or one "
        "x for each 2-D weight.",
    )
    if call.group_list is not None:
        _check_group_list(call, chip, count)


def _check_group_list(call: Arguments, chip: Chip, count: int) -> None:
    entries, kind = call.group_list, call.list_kind
    need(count <= _MAX_GROUPS, f"there are {count} groups, over {_MAX_GROUPS}. Split the call.")
    if isinstance(entries, list):
        valid = len(entries) == count and all(isinstance(entry, int) for entry in entries)
        need(valid, f"group_list must hold {count} ints, one for each expert.")
        return
    one_of("group_list_type", kind, [TOTALS, COUNTS, PAIRS])
    need(
        kind != PAIRS or (chip.family == "A2" and call.form == "w8a8"),
        "group_list_type=2 needs W8A8 on A2 or A3. Pass counts, with group_list_type=1.",
    )
    dtype_in("group_list", entries, torch.int64)
    shape_in("group_list", entries, [count, 2] if kind == PAIRS else [count])


def _check_sizes(call: Arguments, chip: Chip) -> None:
    first = call.right(call.weight[0])
    # The adapter sizes separate outputs by the stored width.
    need(call.joined or first.per_element == 1, "4-bit weights need split_item=2.")
    for number, stored in enumerate(call.weight):
        x, weight = call.left(call.x[0 if call.shared else number]), call.right(stored)
        need(
            not is_transposed(x.data) or 1 in x.data.shape[-2:],
            "x is a transposed view, which needs group_type=2. Pass x.contiguous().",
        )
        product_shape(x.shape[-2:], weight.shape[-2:])
        n, same = weight.shape[-1], first.shape[-1]
        need(n == same or not call.joined, f"weight {number} has N = {n}, but one output {same}.")
        if chip.family != "950":
            within_width("K", x.shape[-1])
            within_width("N", 0 if is_transposed(stored) else n)


def _check_nz(call: Arguments) -> None:
    """TransWeightToNz and ParamsWeightNzDtype."""
    need(
        call.form != "weight-only" and call.out not in (torch.int8, torch.float32),
        "an NZ weight goes with neither weight-only calls nor int8 or float32 output. Keep it ND.",
    )
    for stored in call.weight:
        weight = call.right(stored)
        outer, inner = ("N", "K") if is_transposed(stored) else ("K", "N")
        sizes = dict(zip("KN", weight.shape[-2:], strict=True))
        across = 2 * _NZ_BYTES if weight.format is INT4 else _NZ_BYTES // stored.itemsize
        multiple_of(f"with an NZ weight, {outer}", sizes[outer], _NZ_ROWS)
        multiple_of(f"with an NZ weight, {inner}", sizes[inner], across)
