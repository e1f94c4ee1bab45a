"""npu_quant_matmul: its arguments, its contract, and then its arithmetic.

The contract is from quant_matmul_checker.cpp and aclnn_quant_matmul_v5.cpp in ops-nn, their pages,
and op-plugin's QuantMatmulKernelNpuOpApi.cpp. The arithmetic is from ops-nn: the kernels of
matmul/quant_batch_matmul_v3, quant_batch_matmul_v4_msd.h for int4 weights, and
tests/assets/qbmmv3_kernel_golden.py for the fixpipe and the float forms.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch
from torch import Tensor, bfloat16, float16, float32, int32

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import (
    TO_ND,
    absent,
    dtype_in,
    is_nz,
    multiple_of,
    nd_only,
    need,
    one_of,
    product_shape,
    rank_in,
    shape_in,
    within_width,
)
from labkit.ascend.cube import (
    SUM_ORDER,
    CubeOperand,
    in_batch,
    in_tile,
    is_transposed,
    product,
    tile_shape,
)
from labkit.ascend.dtypes import FLOAT4, FLOAT4_E2M1, FLOAT8, TORCH_INT8, DType, type_name
from labkit.ascend.fixpipe import (
    FIXPIPE_HABITS,
    TILING_ORDER,
    dequantize,
    fixpipe,
    fixpipe_freedom,
    fixpipe_offset,
)
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import (
    E1M2,
    E2M1,
    E4M3,
    E5M2,
    HIF8,
    INT4,
    INT8,
    Format,
    dtype_name,
)
from labkit.ascend.formats.scales import MX_GROUP, WORD_DTYPES, e8m0_value, is_word, scale_value
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import Index, by_tiles, once_per_band, spans
from labkit.ascend.vector import to_float
from labkit.errors import ContractError, NotModelledError

Form = Literal["integer", "w4a8", "float8", "block", "mx"]
_OPERANDS = {"int8": INT8, "int32": INT4, **FLOAT8, **FLOAT4}
_OUTPUTS = ("int8", "int32", "float16", "bfloat16", "float32")
W4A8_GROUP = 256

# (output, has a per-token scale): the dtypes of scale, and of bias
_INTEGER_ROWS = {
    (torch.int8, False): ((float32, *WORD_DTYPES), (int32,)),
    (float16, False): ((float32, *WORD_DTYPES), (int32,)),
    (int32, False): ((float32, bfloat16), (int32,)),
    (bfloat16, False): ((float32, bfloat16), (int32, bfloat16, float32)),
    (bfloat16, True): ((float32, bfloat16), (int32, bfloat16, float32)),
    (float16, True): ((float32,), (int32, float16, float32)),
}


@dataclass(frozen=True, eq=False)
class MatmulArguments(Operator):
    """The arguments of npu_quant_matmul, and the form of the operator that they select."""

    x1: Tensor
    x2: Tensor
    scale: Tensor
    _: KW_ONLY
    offset: Tensor | None = None
    pertoken_scale: Tensor | None = None
    bias: Tensor | None = None
    output_dtype: DType | None = None
    x1_dtype: DType | None = None
    x2_dtype: DType | None = None
    pertoken_scale_dtype: DType | None = None
    scale_dtype: DType | None = None
    group_sizes: list[int] | tuple[int, ...] | None = None
    y_scale: Tensor | None = None

    @property
    def left(self) -> CubeOperand:
        return operand("x1", self.x1, self.x1_dtype)

    @property
    def right(self) -> CubeOperand:
        return operand("x2", self.x2, self.x2_dtype)

    @property
    def out(self) -> torch.dtype:
        name = "int8" if self.output_dtype is None else type_name(self.output_dtype)
        if name not in _OUTPUTS:
            raise ContractError(f"output_dtype is {name}, but must be {' or '.join(_OUTPUTS)}.")
        return getattr(torch, name)

    @property
    def form(self) -> Form:
        plain = self.x1_dtype in (None, torch.int8, TORCH_INT8)
        if plain and self.x1.dtype in (torch.int8, torch.int32):
            return "w4a8" if (self.left.format, self.right.format) == (INT8, INT4) else "integer"
        if is_e8m0(self.scale, self.scale_dtype):
            return "mx"
        grouped = self.pertoken_scale is not None and self.pertoken_scale.dim() > 1
        return "block" if grouped else "float8"

    @property
    def merges_scales(self) -> bool:
        """Two per-tensor scales of an FP8 call are multiplied, then used as one 19-bit scale."""
        single = self.pertoken_scale is not None and self.pertoken_scale.numel() == 1
        return self.form == "float8" and single and self.scale.numel() == 1 and self.bias is None

    @property
    def uses_fixpipe(self) -> bool:
        if self.form == "w4a8" or self.merges_scales:
            return True
        if self.pertoken_scale is not None:
            return False
        return self.out != torch.bfloat16 or is_word(self.scale) or self.form == "float8"


def is_e8m0(scale: Tensor, declared: DType | None) -> bool:
    """Return whether a scale holds E8M0 bytes, by its dtype or by the one declared for it."""
    return type_name(scale.dtype if declared is None else declared) == "float8_e8m0fnu"


def operand(name: str, tensor: Tensor, declared: DType | None) -> CubeOperand:
    """Read an argument as a matrix of codes, in its own dtype or the one declared for it."""
    kind = type_name(tensor.dtype if declared is None else declared)
    if kind == "int4":
        raise NotModelledError(f"{name}_dtype=int4 (two to a byte, not eight to an int32)")
    if kind not in _OPERANDS:
        raise ContractError(
            f"{name} is {kind}, but must be int8, int4 packed in int32, or on 950 an FP8 type. "
            f"Quantize it first; for HiFloat8 or FP4 bytes, also pass {name}_dtype."
        )
    if declared is not None and tensor.itemsize != (4 if kind == "int32" else 1):
        raise ContractError(f"{name} is {dtype_name(tensor.dtype)}, which cannot hold {kind}.")
    fmt = _OPERANDS[kind]
    return CubeOperand(tensor.view(torch.int8) if fmt is INT8 else tensor, fmt)


def _check_contract(call: MatmulArguments, chip: Chip) -> None:
    newest = chip.family == "950"
    if newest and call.x2.shape[-1:] == (0,) and not is_nz(call.x2):
        raise NotModelledError("a weight with no columns")
    rank_in("x1", call.x1, 2, 6, no_rows=newest and 0 not in call.x1.shape[:-2])
    rank_in("x2", call.x2, 2, 6)
    fp4_weight = call.x2.dtype == float32 or call.x2_dtype == FLOAT4_E2M1
    if newest and call.x1.dtype == E4M3.storage and fp4_weight:
        raise NotModelledError("FP8 activations with FP4 weights")
    absent("unless x1 is FP8 and x2 is FP4", y_scale=call.y_scale)
    shape = product_shape(call.left.shape, call.right.shape)
    if call.group_sizes:
        valid = len(call.group_sizes) == 3 and all(0 <= s <= 65535 for s in call.group_sizes)
        need(valid, f"group_sizes is {call.group_sizes}, but must be three sizes in 0..65535.")
    if _limits_width(call, chip):
        for name, matrix in (("x1", call.left), ("x2", call.right)):
            inner = matrix.shape[-2 if is_transposed(matrix.data) else -1]
            within_width(f"the last stored size of {name}", inner)
    if call.form == "integer":
        _check_integer(call, chip, shape)
    elif call.form == "w4a8":
        _check_w4a8(call, chip, shape)
    else:
        _check_float(call, chip)
        if call.form == "float8":
            _check_float8(call, shape)
        elif call.form == "block":
            _check_block(call, shape)
        else:
            _check_mx(call, shape)
    if newest and call.form in ("integer", "float8"):
        need(not any(call.group_sizes or ()), "group_sizes needs scales by block. Leave it out.")
    _check_nz(call, chip)


def _limits_width(call: MatmulArguments, chip: Chip) -> bool:
    """CheckShapeInBoundary, in quant_batch_matmul_v3_tiling.cpp and its twin for 950."""
    int8 = call.x1.dtype == call.x2.dtype == torch.int8
    if chip.family == "A2" and int8 and call.pertoken_scale is not None:
        return False
    return chip.family != "950"


def _check_integer(call: MatmulArguments, chip: Chip, shape: tuple[int, ...]) -> None:
    (m, n), out, token = shape[-2:], call.out, call.pertoken_scale
    need(call.left.format is call.right.format, "x1 and x2 must both be int8, or both int4.")
    if chip.family == "310P":
        dtype_in("x1", call.x1, torch.int8)
        one_of("output_dtype", out, [torch.int8, float16])
        # CANN converts an ND weight to NZ itself, then applies the rules for NZ.
        narrow = 1 in call.x2.shape[-2:] and not is_nz(call.x2)
        need(not narrow, f"x2 is {list(call.x2.shape)}, but K and N must be above 1. Pad it.")
        if token is not None:
            _check_per_token_on_310p(call, n)
    if any(call.group_sizes or ()) and call.scale.dim() > 1:
        raise NotModelledError("an int8 or int4 matmul with scales by group or block")
    per_token = token is not None
    row = out, per_token
    setting = f"for {dtype_name(out)} output {'with' if per_token else 'without'} pertoken_scale"
    need(row in _INTEGER_ROWS, f"there is no kernel {setting}. Ask for float16 or bfloat16.")
    scales, biases = _INTEGER_ROWS[row]
    if chip.family == "950" and row == (bfloat16, False) and is_word(call.scale):
        scales, biases = WORD_DTYPES, (int32,)
    if call.left.format is INT4:
        need(out == float16 or per_token, f"int4 has no kernel {setting}. Ask for float16.")
        need(not is_transposed(call.x1) or 1 in call.x1.shape, "an int4 x1 cannot be transposed.")
        rank_in("an int4 x2", call.x2, 2, 2)
        shape_in("with int4 operands, bias", call.bias, [n])
    dtype_in("scale", call.scale, *scales, when=setting)
    scale_shapes = [[1], [n]]
    if is_word(call.scale) and is_nz(call.x2) and call.x2.dim() == 2 and chip.family != "950":
        scale_shapes.append([1, n])  # the entry point for NZ has checks of its own
    shape_in("scale", call.scale, *scale_shapes)
    dtype_in("pertoken_scale", token, float32)
    shape_in("pertoken_scale", token, [m])
    dtype_in("bias", call.bias, *biases, when=setting)
    _check_bias_shape(call.bias, shape)
    if out != torch.int8:
        absent("unless the output is int8", offset=call.offset)
    dtype_in("offset", call.offset, float32)
    shape_in("offset", call.offset, [1], [n])


def _check_per_token_on_310p(call: MatmulArguments, n: int) -> None:
    """From ops-nn's quant_matmul_checker.cpp and quant_batch_matmul_v3_tiling_arch20.cpp."""
    dtype_in("bias", call.bias, int32, when="with pertoken_scale, or be added to the output")
    need(
        call.x1.shape[:-2] == call.x2.shape[:-2],
        "x1 and x2 must have the same batch sizes with pertoken_scale. Flatten x1 to [M, K].",
    )
    if call.scale.shape == (1,):
        # The host's checks let it through, but the kernel reads N scales whatever was passed.
        raise NotModelledError(f"one scale for all {n} columns beside pertoken_scale")


def _check_w4a8(call: MatmulArguments, chip: Chip, shape: tuple[int, ...]) -> None:
    need(chip.family == "A2", "int8 activations with int4 weights need A2 or A3.")
    rank_in("x1", call.x1, 2, 2)
    rank_in("x2", call.x2, 2, 2)
    (m, n), k = shape, call.x1.shape[1]
    need(call.x1.is_contiguous() and call.x2.is_contiguous(), "x1 and x2 must be contiguous.")
    one_of("with int4 weights, output_dtype", call.out, [float16, bfloat16])
    absent("with int4 weights", bias=call.bias)
    need(
        call.pertoken_scale is not None and call.offset is not None,
        "int4 weights need pertoken_scale, and offset = 8 * the column sums of the real weight.",
    )
    dtype_in(
        "scale", call.scale, *WORD_DTYPES, when="with int4 weights (use npu_trans_quant_param)"
    )
    dtype_in("pertoken_scale", call.pertoken_scale, float32)
    dtype_in("offset", call.offset, float32)
    shape_in("offset", call.offset, [n])
    if call.scale.dim() == 2:
        multiple_of("with scales by group, K", k, W4A8_GROUP)
        need(k < 29576, f"K is {k}, but scales by group need K below 29576.")
        one_of("group_sizes", list(call.group_sizes or ()), [[0, 0, W4A8_GROUP]])
        shape_in("scale", call.scale, [k // W4A8_GROUP, n])
        shape_in("pertoken_scale", call.pertoken_scale, [m, 1])
    else:
        multiple_of("K", k, 2)
        shape_in("scale", call.scale, [n])
        shape_in("pertoken_scale", call.pertoken_scale, [m])


def _check_float(call: MatmulArguments, chip: Chip) -> None:
    left, right = call.left.format, call.right.format
    need(chip.family == "950", "FP8, HiFloat8 and FP4 operands need 950.")
    assert left is not None and right is not None
    both_fp8 = left.storage.is_floating_point and right.storage.is_floating_point
    need(both_fp8 or left is right, f"x1 is {left.name} and x2 is {right.name}; they must match.")
    refused = (HIF8, E1M2) if call.form == "mx" else (E2M1, E1M2)
    kind = "E8M0" if call.form == "mx" else "float"
    need(left not in refused, f"{left.name} operands do not go with {kind} scales.")
    one_of("with float operands, output_dtype", call.out, [float16, bfloat16, float32])
    absent("with float operands", offset=call.offset)
    dtype_in("bias", call.bias, float32)


def _check_float8(call: MatmulArguments, shape: tuple[int, ...]) -> None:
    m, n = shape[-2:]
    scales = [float32, *WORD_DTYPES] if call.pertoken_scale is None else [float32]
    dtype_in("scale", call.scale, *scales)
    shape_in("scale", call.scale, [1], [n])
    dtype_in("pertoken_scale", call.pertoken_scale, float32)
    shape_in("pertoken_scale", call.pertoken_scale, [1], [m])
    _check_bias_shape(call.bias, shape)


def _check_block(call: MatmulArguments, shape: tuple[int, ...]) -> None:
    if not call.group_sizes or 0 in call.group_sizes:
        raise NotModelledError("inferring block sizes that group_sizes leaves out")
    sizes = list(call.group_sizes or ())
    one_of("group_sizes", sizes, [[1, 128, 128], [128, 128, 128]])
    (m, n), depth = shape[-2:], ceil_div(call.left.shape[-1], 128)
    absent("with scales by block", bias=call.bias)
    dtype_in("scale", call.scale, float32)
    dtype_in("pertoken_scale", call.pertoken_scale, float32)
    shape_in("scale", call.scale, [*call.x2.shape[:-2], depth, ceil_div(n, 128)])
    shape_in(
        "pertoken_scale", call.pertoken_scale, [*call.x1.shape[:-2], ceil_div(m, sizes[0]), depth]
    )
    _check_same_layout(call, scale_rank=2)


def _check_mx(call: MatmulArguments, shape: tuple[int, ...]) -> None:
    token, (m, n), k = call.pertoken_scale, shape[-2:], call.left.shape[-1]
    need(
        token is not None and is_e8m0(token, call.pertoken_scale_dtype),
        "MX needs pertoken_scale too, with pertoken_scale_dtype=npu.float8_e8m0fnu.",
    )
    for name, scale in (("scale", call.scale), ("pertoken_scale", token)):
        dtype_in(name, scale, torch.uint8, torch.int8, torch.float8_e8m0fnu)
    sizes = zip(call.group_sizes or (0, 0, 0), (1, 1, 32), strict=True)
    need(all(given in (0, right) for given, right in sizes), "MX needs group_sizes=[1, 1, 32].")
    need(call.left.format is not E2M1 or k > 2, "FP4 operands need K above 2.")
    pairs = ceil_div(k, 64)  # scales come in twos, for blocks of 32
    shape_in("scale", call.scale, [*call.x2.shape[:-2], pairs, n, 2])
    shape_in("pertoken_scale", token, [*call.x1.shape[:-2], m, pairs, 2])
    _check_bias_shape(call.bias, shape)
    _check_same_layout(call, scale_rank=3)


def _check_bias_shape(bias: Tensor | None, shape: tuple[int, ...]) -> None:
    """CANN's page also lists [1, N] for 950, but its checker refuses that."""
    n = shape[-1]
    shapes = [[n]]
    if len(shape) == 3:
        shapes.append([shape[0], 1, n])
    shape_in("bias", bias, *shapes)


def _check_same_layout(call: MatmulArguments, scale_rank: int) -> None:
    def flipped(tensor: Tensor, axis: int) -> bool:
        return tensor.stride(axis + 1) == tensor.stride(axis) * tensor.shape[axis]

    pairs = {"x1": (call.x1, call.pertoken_scale), "x2": (call.x2, call.scale)}
    for name, (codes, scale) in pairs.items():
        assert scale is not None
        trivial = (1, 1) in (codes.shape[-2:], scale.shape[-scale_rank:][:2])
        need(
            trivial or flipped(codes, -2) == flipped(scale, -scale_rank),
            f"{name} and its scale must both be transposed views, or both be contiguous.",
        )


def _check_nz(call: MatmulArguments, chip: Chip) -> None:
    """The adapter sends an NZ x2 to aclnnQuantMatmulWeightNz, in aclnn_quant_matmul_v4.cpp."""
    tiled_x1 = chip.family == "310P" and call.pertoken_scale is not None
    nd_only(call.tensors(), but=["x1", "x2"] if tiled_x1 else ["x2"])
    if not is_nz(call.x2):
        return
    if chip.family == "950":
        _check_nz_on_950(call)
        return
    if chip.family == "310P":
        # The tiling's own refusal, as printed in vllm-ascend's issue 1736.
        need(
            is_transposed(call.x2),
            "an NZ x2 must be a transposed view. Cast the [N, K] weight to NZ, then transpose it.",
        )
    need(not any(call.group_sizes or ()), f"with group_sizes, x2 cannot be NZ. {TO_ND}")
    if call.form == "w4a8":
        dtype_in("scale", call.scale, torch.uint64, when="with an NZ int4 x2")
    elif call.left.format is INT4:
        # Any other int4 call goes to aclnnQuantMatmulV5, which wants ND.
        need(
            call.pertoken_scale is None and call.scale.dtype == torch.float32,
            f"an int4 x2 can be NZ only with a float32 scale and no pertoken_scale. {TO_ND}",
        )


def _check_nz_on_950(call: MatmulArguments) -> None:
    """There, that entry point uses quant_matmul_checker.cpp."""
    for fmt in (INT4, E5M2):
        used = fmt in (call.left.format, call.right.format)
        need(not used, f"with {fmt.name} operands, x2 cannot be NZ. {TO_ND}")
    shape = call.x2.shape
    need(1 not in shape[-2:], f"x2 is {list(shape)}, but NZ needs K and N above 1. {TO_ND}")
    two_float_scales = call.form in ("float8", "block") and call.pertoken_scale is not None
    if two_float_scales or call.left.format is E2M1:
        need(
            not is_transposed(call.x1),
            "x1 is a transposed view, which this form refuses beside an NZ x2. Call .contiguous().",
        )


@dataclass(frozen=True, eq=False)
class QuantMatmul(MatmulArguments):
    """Multiply codes x1 [..., M, K] by x2 [..., K, N] and scale the sums. The default is int8 out.

    With bfloat16 output or a pertoken_scale, the vector unit applies full float32 scales.
    Otherwise the fixpipe truncates the scale to 19 bits, and saturates. An int32 bias comes
    before the scales and a float bias after. int32 operands hold eight int4 codes each. 950
    adds FP8 and HiFloat8 (x1_dtype=npu.hifloat8), with float, block or MX (E8M0) scales.
    310P takes a pertoken_scale with float16 output, which saturates, and no float bias.
    """

    name = "npu_quant_matmul"
    evidence = {"310P": Evidence.KERNEL, "A2": Evidence.PRINTED, "950": Evidence.VENDOR_TEST}
    roles = Roles(
        rows=("x1", "pertoken_scale"),
        scales=("scale", "pertoken_scale"),
        offsets=("offset",),
        bias="bias",
        weight="x2",
    )

    def check(self, chip: Chip) -> None:
        _check_contract(self, chip)

    def habits(self, chip: Chip) -> Habits:
        if self.uses_fixpipe:
            return FIXPIPE_HABITS
        if chip.family == "310P":
            # quant_batch_matmul_v3_pertoken_arch20.h has one order: (sum * scale) * token scale.
            return Habits(saturates=chip.saturates)
        float_bias = self.bias is not None and self.bias.is_floating_point()
        lone = self.scale.numel() == 1 and self.pertoken_scale is None and not float_bias
        return Habits(
            scale_type="19-bit" if chip.family == "950" and lone else "fp32",
            token_scale_first=chip.token_scale_first,
        )

    def freedoms(self, chip: Chip) -> list[Freedom]:
        if self.form not in ("integer", "w4a8"):
            return [SUM_ORDER]
        if self.uses_fixpipe:
            return [fixpipe_freedom(self.out)]
        if self.pertoken_scale is None or chip.family == "310P":
            return []
        return [TILING_ORDER]

    def code_formats(self) -> dict[str, Format]:
        operands = {"x1": self.left.format, "x2": self.right.format}
        return {name: fmt for name, fmt in operands.items() if fmt is not None}

    def model(self, run: Run) -> Stages:
        form, left, right = self.form, self.left, self.right
        if form == "w4a8":
            read, multiply = self._nibble_rows, self._w4a8
        elif form in ("block", "mx"):
            read, multiply = self._scaled_rows, self._grouped
        else:
            read, multiply = left.rows, self._plain
        rows = once_per_band(read)

        def kernel(index: Index) -> Stages:
            return multiply(rows(index), right.columns(index), index, run.habits)

        tile = tile_shape(left.shape[-1], integer=form in ("integer", "w4a8"))
        return by_tiles(kernel, product_shape(left.shape, right.shape), run.keep, tile)

    def _plain(self, x: Tensor, weight: Tensor, index: Index, habits: Habits) -> Stages:
        total = product(x, weight, habits)
        stored = in_tile(self.scale, index)
        scale, token = scale_value(stored), self._token_scale(index)
        bias = None if self.bias is None else in_tile(self.bias, index)
        if not self.uses_fixpipe:
            return dequantize(total, self.out, habits, scale=scale, token_scale=token, bias=bias)
        given = None if self.offset is None else in_tile(self.offset, index)
        offset = fixpipe_offset(stored, given)
        merged = scale if token is None else scale * token
        return fixpipe(total, self.out, habits, bias=bias, scale=merged, offset=offset)

    def _token_scale(self, index: Index) -> Tensor | None:
        token = self.pertoken_scale
        return None if token is None else in_tile(token.reshape(-1, 1), index)

    def _nibble_rows(self, index: Index) -> Tensor:
        """Return a tile's rows of x1 as int4 [2M, K]: the high nibbles, then the low less 8."""
        x = self.left.rows(index)
        return torch.cat([x >> 4, (x & 0x0F) - 8])

    def _w4a8(self, x: Tensor, weight: Tensor, index: Index, habits: Habits) -> Stages:
        """The cube unit multiplies int4 by int4, so x1 goes through it as two nibbles.

        Each half leaves through the fixpipe as float16. `offset` puts back the 8 taken from
        the low nibble to make it signed. The accumulator shown is the low nibbles'.
        """
        token = self._token_scale(index)
        assert self.offset is not None and token is not None
        scales = torch.atleast_2d(scale_value(self.scale))[:, index[-1]]
        groups = spans(len(weight), len(weight) // len(scales))
        parts = [product(x[:, group], weight[group], habits) for group in groups]
        scaled = [
            fixpipe(part, torch.float16, habits, scale=scale)["y"]
            for part, scale in zip(parts, scales, strict=True)
        ]
        high, low = sum(scaled[1:], scaled[0]).float().chunk(2)
        sums = sum(parts[1:], parts[0])[len(high) :]
        value = high.mul_(16).add_(low).add_(self.offset[index[-1]]).mul_(token)
        y = to_float(value, self.out, replace(habits, saturates=False))
        return {"accumulator": sums, "scaled": value, "y": y}

    def _scaled_rows(self, index: Index) -> Tensor:
        """Return a tile's rows of x1 [M, K], times their block or MX scales."""
        assert self.pertoken_scale is not None
        x, batch, rows = self.left.rows(index), index[:-2], index[-2]
        if self.form == "mx":
            pairs = in_batch(self.pertoken_scale.view(torch.uint8), batch, rank=3)[rows]
            return _scale_blocks(x, e8m0_value(pairs.flatten(1)), MX_GROUP)
        tall, _, depth = self.group_sizes or ()
        return _scale_blocks(x, in_batch(self.pertoken_scale, batch)[_numbers(rows) // tall], depth)

    def _grouped(self, x: Tensor, weight: Tensor, index: Index, habits: Habits) -> Stages:
        """Scales that change along K go into the operands, as in the vendor's MX reference."""
        batch, columns = index[:-2], index[-1]
        if self.form == "mx":
            pairs = in_batch(self.scale.view(torch.uint8), batch, rank=3)[:, columns]
            depth, scale = MX_GROUP, e8m0_value(pairs.transpose(0, 1).flatten(1))
        else:
            _, wide, depth = self.group_sizes or ()
            scale = in_batch(self.scale, batch).T[_numbers(columns) // wide]
        total = product(x, _scale_blocks(weight.T, scale, depth).T, habits)
        value = total if self.bias is None else total + in_tile(self.bias, index)
        return {"accumulator": total, "scaled": value, "y": to_float(value, self.out, habits)}


def _scale_blocks(values: Tensor, scale: Tensor, depth: int) -> Tensor:
    """Multiply freshly decoded values [R, K], in place, by a scale for each `depth` along K."""
    whole = values.shape[1] // depth
    values[:, : whole * depth].unflatten(1, (whole, depth)).mul_(scale[:, :whole, None])
    values[:, whole * depth :].mul_(scale[:, (values.shape[1] - 1) // depth, None])
    return values


def _numbers(span: slice) -> Tensor:
    return torch.arange(span.start, span.stop)


OPERATOR = QuantMatmul
