"""What the operator accepts, from its adapter, its manual page and gmm_dsq_base.h."""

import math

import torch

from labkit.errors import NotModelledError
from labkit.formats.records import INT4
from labkit.formats.scales import WORD_DTYPES
from labkit.ops.core.chips import Chip
from labkit.ops.core.contract import absent, dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.ops.core.cube import Matrix, is_transposed
from labkit.ops.core.dtypes import FLOAT4, FLOAT8, type_name
from labkit.ops.core.groups import COUNTS, TOTALS
from labkit.ops.core.layouts import NZ, format_of
from labkit.ops.grouped_matmul_swiglu_quant_v2.arguments import MX, TILE_BYTES, TILE_ROWS, Arguments

_MAX_EXPERTS = 1024
_MAX_COLUMNS = 10240
_MAX_DEPTH, _MAX_INT4_DEPTH = 65535, 19999
_FP8 = ["float8_e4m3fn", "float8_e5m2"]


def check(call: Arguments, chip: Chip) -> None:
    rank_in("x", call.x, 2, 2, no_rows=True)
    need(call.weight and call.weight_scale, "weight and weight_scale each need a tensor.")
    rank_in("weight_scale", call.weight_scale[0], 2, 4)
    rank_in("group_list", call.group_list, 1, 1)
    dtype_in("group_list", call.group_list, torch.int64)
    experts = len(call.group_list)
    need(experts <= _MAX_EXPERTS, f"group_list has {experts} groups, over {_MAX_EXPERTS}.")
    one_of("group_list_type", call.group_list_type or 0, [TOTALS, COUNTS])
    absent("on every chip so far", bias=call.bias)
    if chip.family == "950":
        _check_950(call)
    else:
        _check_a2(call)
    if not call.is_mx:
        dtype_in("x_scale", call.x_scale, torch.float32)
        shape_in("x_scale", call.x_scale, [len(call.x)])
    multiple_of("N, the width of weight_scale,", call.columns, 2)
    _check_weights(call)


def require_nz(call: Arguments) -> None:
    weight = call.weight[0]
    need(
        weight.dim() == 5 or format_of(weight) == NZ,
        "weight is in the ND format, but must be in NZ. "
        "Convert it with torch_npu.npu_format_cast(weight, 29).",
    )


def _check_a2(call: Arguments) -> None:
    names = ("x_dtype", "weight_dtype", "weight_scale_dtype", "x_scale_dtype")
    absent("on this chip", **{name: getattr(call, name) for name in names})
    one_of("quant_mode", call.quant_mode or 0, [0])
    one_of("quant_dtype", call.out_kind, ["int8"])
    one_of("dequant_dtype", call.held_kind, ["float32"])
    weight, scale = call.weight[0], call.weight_scale[0]
    dtype_in("weight", weight, torch.int8, torch.int32)
    dtype_in("x", call.x, torch.int8, weight.dtype)
    if is_transposed(weight):
        raise NotModelledError("a transposed weight")
    four_bits = call.weight_format is INT4
    sizes = [("N", call.columns, _MAX_COLUMNS)]
    sizes += [("K", call.left.shape[1], _MAX_INT4_DEPTH if four_bits else _MAX_DEPTH)]
    for axis, size, limit in sizes:
        need(size <= limit, f"{axis} is {size}, over the limit of {limit}.")
    if four_bits:
        _check_int4(call)
        return
    require_nz(call)
    one_of("for an int8 weight, dequant_mode", call.dequant_mode or 0, [0])
    dtype_in("weight_scale", scale, torch.float32, torch.float16, torch.bfloat16)
    shape_in("weight_scale", scale, [len(call.group_list), call.columns])
    _no_extras(call, "for an int8 weight")


def _check_int4(call: Arguments) -> None:
    scale, experts, columns = call.weight_scale[0], len(call.group_list), call.columns
    dtype_in("weight_scale", scale, *WORD_DTYPES, when="for an int4 weight")
    one_of("dequant_mode", call.dequant_mode or 0, [0, 1])
    if call.dequant_mode:
        shape_in("for dequant_mode 1, weight_scale", scale, [experts, scale.shape[1], columns])
        multiple_of("with these groups of scales, K", call.left.shape[1], scale.shape[1])
    else:
        shape_in("for dequant_mode 0, weight_scale", scale, [experts, columns])
    assists = call.weight_assist_matrix or []
    if call.left.format is INT4:
        need(not assists, "weight_assist_matrix must be None for an int4 x.")
        dtype_in("smooth_scale", call.smooth_scale, torch.float32)
        shape_in("smooth_scale", call.smooth_scale, [experts, columns // 2], [experts])
        return
    absent("for an int8 x", smooth_scale=call.smooth_scale)
    need(len(assists) == 1, "an int8 x and an int4 weight need weight_assist_matrix=[tensor].")
    dtype_in("weight_assist_matrix", assists[0], torch.float32)
    shape_in("weight_assist_matrix", assists[0], [experts, columns])


def _check_950(call: Arguments) -> None:
    _no_extras(call, "on this chip")
    # Some releases have 0 for its default, which only A2's adapter reads as float32.
    need(call.dequant_dtype != 0, "dequant_dtype is 0, which means uint8. Pass torch.float32.")
    one_of("quant_mode", call.quant_mode or 0, [0, MX])
    one_of("like quant_mode, dequant_mode", call.dequant_mode or 0, [call.quant_mode or 0])
    if call.x_kind in _FP8 and call.weight_kind in FLOAT4:
        raise NotModelledError("an FP8 x with an FP4 weight")
    for name, tensor in (("x", call.x), ("weight", call.weight[0])):
        need(tensor.itemsize == 1, f"{name} is {type_name(tensor.dtype)}, but must be 8 bits wide.")
        named = getattr(call, f"{name}_dtype")
        if named is not None:
            one_of(f"{name}_dtype", type_name(named), [*FLOAT4, "hifloat8"])
    one_of("the type of x", call.x_kind, [*_FP8, *FLOAT4] if call.is_mx else ["int8", *FLOAT8])
    kin = next((kinds for kinds in (_FP8, [*FLOAT4]) if call.x_kind in kinds), [call.x_kind])
    one_of("for this x, the type of weight", call.weight_kind, kin)
    one_of("for this x, quant_dtype", call.out_kind, {*kin, *_FP8} if call.is_mx else kin)
    if call.is_mx:
        _check_mx(call)
        return
    one_of("dequant_dtype", call.held_kind, ["float32", "float16", "bfloat16"])
    scale_types = {
        "weight_scale_dtype": call.weight_scale_dtype,
        "x_scale_dtype": call.x_scale_dtype,
    }
    absent("unless quant_mode is 2", **scale_types)
    halves = [torch.float16] if call.x_kind == "int8" else []
    dtype_in("weight_scale", call.weight_scale[0], torch.float32, torch.bfloat16, *halves)
    shape_in("weight_scale", call.weight_scale[0], [len(call.group_list), call.columns])


def _check_mx(call: Arguments) -> None:
    one_of("for MX, dequant_dtype", call.held_kind, ["float32"])
    named = call.weight_scale_dtype and type_name(call.weight_scale_dtype)
    one_of("for MX, weight_scale_dtype", named, ["float8_e8m0fnu"])
    named = type_name(call.x_scale_dtype or call.x_scale.dtype)
    one_of("for MX, x_scale_dtype", named, ["float8_e8m0fnu"])
    if call.weight_kind in FLOAT4 and call.weight[0].dim() != 3:
        raise NotModelledError("an FP4 weight that is not one tensor [E, K, N]")
    multiple_of("for MX, N", call.columns, 128)
    pairs = math.ceil(call.left.shape[1] / 64)
    experts = [] if call.weight[0].dim() == 2 else [len(call.group_list)]
    dtype_in("x_scale", call.x_scale, torch.uint8, torch.int8, torch.float8_e8m0fnu)
    shape_in("x_scale", call.x_scale, [len(call.x), pairs, 2])
    for scale in call.weight_scale:
        dtype_in("weight_scale", scale, torch.uint8, torch.int8, torch.float8_e8m0fnu)
        shape_in("weight_scale", scale, [*experts, pairs, call.columns, 2])


def _no_extras(call: Arguments, when: str) -> None:
    assists = call.weight_assist_matrix or None
    absent(when, smooth_scale=call.smooth_scale, weight_assist_matrix=assists)


def _check_weights(call: Arguments) -> None:
    first, experts = call.weight[0], len(call.group_list)
    depth, columns = call.left.shape[1], call.columns
    listed = call.is_mx and first.dim() == 2
    count = experts if listed else 1
    for name, tensors in (("weight", call.weight), ("weight_scale", call.weight_scale)):
        need(len(tensors) == count, f"{name} holds {len(tensors)} tensors, but must hold {count}.")
    if listed:
        require_nz(call)
    if first.dim() == 5:
        per_tile = TILE_BYTES * 8 // call.weight_format.bits
        multiple_of("for a 5-D weight, K", depth, TILE_ROWS)
        multiple_of("for a 5-D weight, N", columns, per_tile)
        tiles = [experts, columns // per_tile, depth // TILE_ROWS]
        shape_in("weight", first, [*tiles, TILE_ROWS, TILE_BYTES // first.itemsize])
        if not first.is_contiguous():
            raise NotModelledError("a 5-D weight that is not contiguous")
        return
    wanted = [depth, columns] if listed else [experts, depth, columns]
    for weight in call.weight:
        rank_in("weight", weight, len(wanted), len(wanted))
        dtype_in("weight", weight, first.dtype)
        found = list(Matrix(weight, call.weight_format).shape)
        need(
            found == wanted,
            f"weight holds {found} values, but x, weight_scale and group_list call for {wanted}.",
        )
