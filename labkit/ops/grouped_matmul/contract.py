"""What npu_grouped_matmul accepts. From op-plugin's GroupedMatmulKernelNpuOpApi.cpp."""

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32

from labkit.errors import NotModelledError
from labkit.formats.scales import WORD_DTYPES
from labkit.ops.core.contract import dtype_in, need, one_of, rank_in, shape_in
from labkit.ops.core.groups import COUNTS, PAIRS, TOTALS
from labkit.ops.grouped_matmul.arguments import Arguments

_NOT_MODELLED = (
    "offset",
    "antiquant_scale",
    "antiquant_offset",
    "activation_input",
    "activation_quant_scale",
    "activation_quant_offset",
    "act_type",
    "x_dtype",
    "weight_dtype",
    "scale_dtype",
    "per_token_scale_dtype",
)
_SCALES = {int8: WORD_DTYPES, float16: (float32,), bfloat16: (bfloat16, float32)}


def check(call: Arguments) -> None:
    need(bool(call.x and call.weight), "x and weight must each hold at least one tensor.")
    one_of("split_item", call.split_item or 0, [0, 1, 2, 3])
    if not isinstance(call.group_list, list):
        need(call.group_type is not None, "Requires manual passing group_type: 0 groups rows.")
        need(call.group_type in (-1, 0, 2), "The group type must be -1, 0 or 2.")
    if call.group_type == 2:
        raise NotModelledError("groups along K (group_type=2)")
    for name in _NOT_MODELLED:
        if getattr(call, name):
            raise NotModelledError(f"a grouped matmul with {name}")
    _check_shapes(call)
    _check_dtypes(call)


def _check_shapes(call: Arguments) -> None:
    weights = call.each(call.weight)
    need(bool(weights), "weight must hold at least one expert.")
    shared = len(call.x) == 1 and call.group_list is not None
    for x in call.x:
        rank_in("x", x, 2, 2 if shared or call.joined else 6)
    if shared:
        _check_group_list(call, len(weights))
    else:
        need(len(call.x) == len(weights), "pass one x for each weight, or one x and group_list.")
    for expert, weight in enumerate(weights):
        rank_in("each expert's weight", weight, 2, 2)
        n = weights[0].shape[1] if call.joined else weight.shape[1]
        shape_in("each expert's weight", weight, [call.x[0 if shared else expert].shape[-1], n])
        if not weight.numel():
            raise NotModelledError("a weight with no values")
    for name, given in (("bias", call.bias), ("scale", call.scale)):
        if given:
            rank_in(name, given[0], 1 + call.stacked, 1 + call.stacked)
            need(len(call.each(given)) == len(weights), f"pass one {name} for each expert.")
            for part, weight in zip(call.each(given), weights, strict=True):
                shape_in(f"each expert's {name}", part, [weight.shape[1]])
    if call.per_token_scale:
        single = len(call.x) == len(call.per_token_scale) == 1
        need(single, "per_token_scale needs a single x, and must be a single tensor.")
        shape_in("per_token_scale", call.per_token_scale[0], [call.x[0].shape[:-1].numel()])


def _check_group_list(call: Arguments, experts: int) -> None:
    entries, kind = call.group_list, call.group_list_type or TOTALS
    one_of("group_list_type", kind, [TOTALS, COUNTS, PAIRS])
    if isinstance(entries, Tensor):
        dtype_in("group_list", entries, torch.int64)
        shape_in("group_list", entries, [experts, 2] if kind == PAIRS else [experts])
        need(call.joined or kind == TOTALS, "split_item 0 and 1 need group_list_type=0.")
    else:
        valid = len(entries or ()) == experts and all(isinstance(n, int) for n in entries or ())
        need(valid, f"group_list must hold {experts} ints, one for each expert.")


def _check_dtypes(call: Arguments) -> None:
    dtype = call.x[0].dtype
    if dtype not in (int8, float16, bfloat16, float32) or call.weight[0].dtype != dtype:
        raise NotModelledError(f"{dtype} activations with {call.weight[0].dtype} weights")
    for tensor in (*call.x, *call.weight):
        dtype_in("every x and weight", tensor, dtype)
    for bias in call.bias or ():
        if dtype == int8 and bias.is_floating_point():
            raise NotModelledError("a float bias with int8 operands")
        dtype_in("bias", bias, {int8: int32, float16: float16}.get(dtype, float32))
    if dtype != int8:
        need(not (call.scale or call.per_token_scale), "float operands take no scales.")
        one_of("with float operands, output_dtype", call.out, [dtype])
        return
    one_of("with int8 operands, output_dtype", call.out, [int32, *_SCALES])
    for token in call.per_token_scale or ():
        need(call.out.is_floating_point, "per_token_scale needs float16 or bfloat16 output.")
        dtype_in("per_token_scale", token, float32)
    if call.out != int32:
        need(bool(call.scale), "int8 operands need a scale, or output_dtype=torch.int32.")
        for scale in call.scale or ():
            dtype_in("scale", scale, *_SCALES[call.out], when=f"for {call.out} output")
