"""npu_grouped_matmul_swiglu_quant_v2: its arguments, its contract, and then its arithmetic.

The arithmetic is from ops-transformer's gmm kernels.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import absent, dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.ascend.cube import CubeOperand, is_transposed, product, tile_shape
from labkit.ascend.dtypes import FLOAT4, FLOAT8, FORMATS, TORCH_INT8, DType, type_name
from labkit.ascend.fixpipe import FIXPIPE_HABITS, dequantize
from labkit.ascend.formats.records import INT4, INT8, Format
from labkit.ascend.formats.rounding import narrow
from labkit.ascend.formats.scales import MX_GROUP, WORD_DTYPES, e8m0_value
from labkit.ascend.layouts import NZ, NZ_ROW_BYTES, NZ_ROWS, format_of
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.tiling import Index, by_tiles
from labkit.errors import NotModelledError
from labkit.extras.fused.groups import COUNTS, TOTALS, group_rows
from labkit.extras.fused.ops.grouped_matmul import int4_product
from labkit.extras.fused.swiglu import (
    EXP_ERROR,
    Activation,
    Gating,
    by_groups,
    quantize_tokens,
    swiglu,
)

MX = 2  # as dequant_mode or quant_mode
_MAX_EXPERTS = 1024
_MAX_COLUMNS = 10240
_MAX_DEPTH, _MAX_INT4_DEPTH = 65535, 19999
_FP8 = ["float8_e4m3fn", "float8_e5m2"]

# Multiply by 1 / scale, and round to float16 on the way to int8 (CastFp32ToInt8Template).
THROUGH_HALF = Habits(scaling="reciprocal", early=("shifted",))

_EDGES = ({"ulp_error": -1, "sum_error": -1}, {"ulp_error": 1, "sum_error": 1})
_INEXACT_MATMUL = Freedom(f"the matmul's last bits are open, and {EXP_ERROR.reason}", _EDGES)
_FP4_PAIRS = getattr(torch, "float4_e2m1fn_x2", torch.uint8)  # torch 2.7 lacks it


@dataclass(frozen=True, eq=False)
class SwigluArguments(Operator):
    """The arguments, and the types and layouts that they stand for."""

    x: Tensor
    weight: Sequence[Tensor]
    weight_scale: Sequence[Tensor]
    x_scale: Tensor
    group_list: Tensor
    _: KW_ONLY
    smooth_scale: Tensor | None = None
    weight_assist_matrix: Sequence[Tensor] | None = None
    bias: Tensor | None = None
    dequant_mode: int | None = 0
    dequant_dtype: DType | None = 6
    quant_mode: int | None = 0
    quant_dtype: DType | None = TORCH_INT8
    group_list_type: int | None = 0
    tuning_config: list[int] | tuple[int, ...] | None = None
    x_dtype: DType | None = None
    weight_dtype: DType | None = None
    weight_scale_dtype: DType | None = None
    x_scale_dtype: DType | None = None

    @property
    def is_mx(self) -> bool:
        return self.quant_mode == MX

    @property
    def x_kind(self) -> str:
        return type_name(self.x_dtype or self.x.dtype)

    @property
    def weight_kind(self) -> str:
        return type_name(self.weight_dtype or self.weight[0].dtype)

    @property
    def out_kind(self) -> str:
        return type_name(self.quant_dtype or torch.int8)

    @property
    def held_kind(self) -> str:
        """What the SwiGLU values are held in until they are quantized."""
        return type_name(self.dequant_dtype or torch.float32)

    @property
    def left(self) -> CubeOperand:
        return CubeOperand(self.x.contiguous(), _format(self.x_kind))

    @property
    def weight_format(self) -> Format:
        return _format(self.weight_kind)

    @property
    def columns(self) -> int:
        """N, which the chip takes from the scales."""
        return self.weight_scale[0].shape[-2 if self.is_mx else -1]

    def groups(self) -> list[tuple[int, slice]]:
        return group_rows(self.group_list, self.group_list_type or 0, len(self.x))

    def right(self, expert: int) -> CubeOperand:
        """Return an expert's weight as [K, N]."""
        if self.weight[0].dim() == 2:
            return CubeOperand(self.weight[expert], self.weight_format)
        weight = self.weight[0][expert]
        if weight.dim() == 4:
            depth = weight.shape[1] * NZ_ROWS
            # A view of a cast weight is only tagged here, so its values still lie row by row.
            # Without the tag, the caller has laid out the tiles.
            if format_of(weight) != NZ:
                weight = weight.permute(1, 2, 0, 3)
            weight = weight.reshape(depth, -1)
        return CubeOperand(weight, self.weight_format)

    def scale_of(self, expert: int) -> Tensor:
        listed = self.weight[0].dim() == 2
        return self.weight_scale[expert] if listed else self.weight_scale[0][expert]


def _format(kind: str) -> Format:
    return INT4 if kind == "int32" else FORMATS[kind]


def _check_contract(call: SwigluArguments, chip: Chip) -> None:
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


def require_nz(call: SwigluArguments) -> None:
    """Refuse a weight that is neither tagged as NZ nor laid out in its tiles."""
    weight = call.weight[0]
    need(
        weight.dim() == 5 or format_of(weight) == NZ,
        "weight is in the ND format, but must be in NZ. "
        "Convert it with torch_npu.npu_format_cast(weight, 29).",
    )


def _check_a2(call: SwigluArguments) -> None:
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


def _check_int4(call: SwigluArguments) -> None:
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


def _check_950(call: SwigluArguments) -> None:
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


def _check_mx(call: SwigluArguments) -> None:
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


def _no_extras(call: SwigluArguments, when: str) -> None:
    assists = call.weight_assist_matrix or None
    absent(when, smooth_scale=call.smooth_scale, weight_assist_matrix=assists)


def _check_weights(call: SwigluArguments) -> None:
    first, experts = call.weight[0], len(call.group_list)
    depth, columns = call.left.shape[1], call.columns
    listed = call.is_mx and first.dim() == 2
    count = experts if listed else 1
    for name, tensors in (("weight", call.weight), ("weight_scale", call.weight_scale)):
        need(len(tensors) == count, f"{name} holds {len(tensors)} tensors, but must hold {count}.")
    if listed:
        require_nz(call)
    if first.dim() == 5:
        per_tile = NZ_ROW_BYTES * 8 // call.weight_format.bits
        multiple_of("for a 5-D weight, K", depth, NZ_ROWS)
        multiple_of("for a 5-D weight, N", columns, per_tile)
        tiles = [experts, columns // per_tile, depth // NZ_ROWS]
        shape_in("weight", first, [*tiles, NZ_ROWS, NZ_ROW_BYTES // first.itemsize])
        if not first.is_contiguous():
            raise NotModelledError("a 5-D weight that is not contiguous")
        return
    wanted = [depth, columns] if listed else [experts, depth, columns]
    for weight in call.weight:
        rank_in("weight", weight, len(wanted), len(wanted))
        dtype_in("weight", weight, first.dtype)
        found = list(CubeOperand(weight, call.weight_format).shape)
        need(
            found == wanted,
            f"weight holds {found} values, but x, weight_scale and group_list call for {wanted}.",
        )


def _project(
    call: SwigluArguments, expert: int, weight: CubeOperand, rows: slice, habits: Habits
) -> Tensor:
    x, scale = call.left.rows((rows, slice(None))), call.scale_of(expert)
    depth, tokens = x.shape[1], call.x_scale[rows]
    if call.is_mx:
        x = x * _mx_factors(tokens, depth)

    def tile(index: Index) -> Stages:
        part, columns = index
        left, right = x[part], weight.columns(index)
        if call.is_mx:
            factors = _mx_factors(scale[:, columns].transpose(0, 1), depth)
            return {"scaled": product(left, right * factors.T, habits)}
        token = tokens[part, None]
        if weight.format is not INT4:
            total, channel = product(left, right, habits), scale[columns].float()
            return dequantize(total, torch.float32, habits, scale=channel, token_scale=token)
        words = torch.atleast_2d(scale)[:, columns]
        if not call.weight_assist_matrix:
            return {"scaled": _int4_product(left, right, words, habits) * token}
        # x = 16 high + low + 8, and the assist matrix is the share of that 8 (a8w4_msd_post.h).
        high = _int4_product(left >> 4, right, words, habits)
        low = _int4_product((left & 15) - 8, right, words, habits)
        assist = call.weight_assist_matrix[0][expert, columns]
        return {"scaled": (high * 16 + low + assist) * token}

    size = tile_shape(depth, integer=not x.is_floating_point())
    return by_tiles(tile, (len(x), call.columns), {"scaled"}, size)["scaled"]


def _mx_factors(scales: Tensor, depth: int) -> Tensor:
    """E8M0 scales [lines, K / 64, 2] as float32 [lines, K]."""
    factors = e8m0_value(scales.view(torch.uint8).flatten(1))
    return factors.repeat_interleave(MX_GROUP, 1)[:, :depth]


def _int4_product(left: Tensor, right: Tensor, words: Tensor, habits: Habits) -> Tensor:
    """The operator's habits are its quantizer's, so the fixpipe keeps its own (a8w4_msd_mid.h)."""
    pipe = replace(FIXPIPE_HABITS, ulp_error=habits.ulp_error)
    return int4_product(left, right, words, habits, pipe)


@dataclass(frozen=True, eq=False)
class GroupedMatmulSwigluQuantV2(SwigluArguments):
    """Multiply each group of rows by its expert's weight, apply SwiGLU and quantize.

    Returns (codes [M, N/2], scale). A2 takes int8, and int4 packed in int32. 950 takes int8,
    FP8 and HiFloat8 with a scale for each row, or MXFP8 and MXFP4 with both modes set to 2.
    A 5-D weight [E, N/32, K/16, 16, 32] is read as NZ tiles. The chip leaves rows past the last
    group unwritten. The model gives zeros there.
    """

    name = "npu_grouped_matmul_swiglu_quant_v2"
    outputs = ("y", "scale")
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}
    roles = Roles(
        rows=("x", "x_scale"),
        scales=("weight_scale", "x_scale", "scale"),
        weight="weight",
        groups="group_list",
    )

    @property
    def format(self) -> Format:
        return FORMATS[self.out_kind]

    def check(self, chip: Chip) -> None:
        _check_contract(self, chip)

    def check_values(self) -> None:
        self.groups()

    def habits(self, chip: Chip) -> Habits:
        if self.left.format is INT4:  # a4w4_post.h
            return replace(THROUGH_HALF, scaling="multiplier")
        if self.weight_format is INT4:  # a8w4_msd_post.h
            return THROUGH_HALF
        # spilit_fusion.h on A2, and block_epilogue_pertoken_quant.h on 950
        return Habits(rounding=self.format.rounding, step_rule="reciprocal")

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [EXP_ERROR if self.weight_format is INT8 else _INEXACT_MATMUL]

    def code_formats(self) -> dict[str, Format]:
        operands = {"x": self.left.format, "weight": self.weight_format}
        return {name: INT4 for name, fmt in operands.items() if fmt is INT4} | {"y": self.format}

    def model(self, run: Run) -> Stages:
        height, width, four_bits = len(self.x), self.columns // 2, self.format.bits == 4
        codes = torch.zeros(height, width // 2 if four_bits else width, dtype=self.format.storage)
        scale = torch.zeros(height)
        if self.is_mx:
            scale = torch.zeros(height, math.ceil(width / 64), 2, dtype=torch.uint8)
        weight_of = lru_cache(maxsize=1)(self.right)  # untiling copies it

        def kernel(expert: int, rows: slice) -> Stages:
            return self._rows(expert, weight_of(expert), rows, run)

        blank = {"y": codes, "scale": scale}
        stages = by_groups(kernel, self.groups(), self.columns, blank, run.keep)
        if self.is_mx:
            stages["scale"] = scale.view(torch.float8_e8m0fnu)
        if four_bits:
            stages["y"] = codes.view(_FP4_PAIRS)
        return stages

    def _rows(self, expert: int, weight: CubeOperand, rows: slice, run: Run) -> Stages:
        habits, matmul = run.habits, partial(_project, self, expert, weight, rows)
        wide = matmul(replace(habits, ulp_error=0, sum_error=0))
        doubt = None
        if habits.sum_error:
            low, high = (matmul(replace(habits, ulp_error=e, sum_error=e)) for e in (-1, 1))
            doubt = torch.maximum((low - wide).abs(), (high - wide).abs())
        activation = swiglu(wide, Gating(), habits, doubt)
        if self.is_mx:
            return {"scaled": wide} | self._quantize_blocks(activation, run)
        if self.smooth_scale is not None:
            activation = activation.map(self.smooth_scale[expert].mul)
        if self.held_kind != "float32":  # block_epilogue_dequant_swiglu.h
            held = getattr(torch, self.held_kind)
            activation = activation.map(lambda values: narrow(values, held).float())
        return {"scaled": wide} | quantize_tokens(activation, self.format, habits)

    def _quantize_blocks(self, activation: Activation, run: Run) -> Stages:
        """Through bfloat16, with the floor rule (cgmct_block_epilogue_swiglu_mx_quant.h)."""
        values = activation.values
        quantizer = DynamicMxQuant(values.bfloat16(), dst_type=self.quant_dtype or torch.int8)
        stages = quantizer.compute(run.chip, rounding=run.habits.rounding)
        return {"activated": values, "y": stages["y"], "scale": stages["mxscale"]}


OPERATOR = GroupedMatmulSwigluQuantV2
