"""What each form of npu_quant_matmul accepts.

From quant_matmul_checker.cpp and aclnn_quant_matmul_v5.cpp in ops-nn, their pages, and op-plugin's
QuantMatmulKernelNpuOpApi.cpp.
"""

import torch
from torch import Tensor, bfloat16, float16, float32, int32

from labkit.errors import NotModelledError
from labkit.formats.records import E1M2, E2M1, E4M3, HIF8, INT4, dtype_name
from labkit.formats.scales import WORD_DTYPES, is_word
from labkit.formats.sizes import ceil_div
from labkit.ops.core.chips import Chip
from labkit.ops.core.contract import (
    absent,
    dtype_in,
    is_nz,
    multiple_of,
    need,
    one_of,
    product_shape,
    rank_in,
    shape_in,
    within_width,
)
from labkit.ops.core.cube import is_transposed
from labkit.ops.core.dtypes import FLOAT4_E2M1
from labkit.ops.quant_matmul import nz
from labkit.ops.quant_matmul.arguments import Arguments, is_e8m0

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


def check(call: Arguments, chip: Chip) -> None:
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
    nz.check(call, chip)


def _limits_width(call: Arguments, chip: Chip) -> bool:
    """CheckShapeInBoundary, in quant_batch_matmul_v3_tiling.cpp and its twin for 950."""
    int8 = call.x1.dtype == call.x2.dtype == torch.int8
    if chip.family == "A2" and int8 and call.pertoken_scale is not None:
        return False
    return chip.family != "950"


def _check_integer(call: Arguments, chip: Chip, shape: tuple[int, ...]) -> None:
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


def _check_per_token_on_310p(call: Arguments, n: int) -> None:
    """From ops-nn's quant_matmul_checker.cpp and quant_batch_matmul_v3_tiling_arch20.cpp."""
    dtype_in("bias", call.bias, int32, when="with pertoken_scale, or be added to the output")
    need(
        call.x1.shape[:-2] == call.x2.shape[:-2],
        "x1 and x2 must have the same batch sizes with pertoken_scale. Flatten x1 to [M, K].",
    )
    if call.scale.shape == (1,):
        # The host's checks let it through, but the kernel reads N scales whatever was passed.
        raise NotModelledError(f"one scale for all {n} columns beside pertoken_scale")


def _check_w4a8(call: Arguments, chip: Chip, shape: tuple[int, ...]) -> None:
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


def _check_float(call: Arguments, chip: Chip) -> None:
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


def _check_float8(call: Arguments, shape: tuple[int, ...]) -> None:
    m, n = shape[-2:]
    scales = [float32, *WORD_DTYPES] if call.pertoken_scale is None else [float32]
    dtype_in("scale", call.scale, *scales)
    shape_in("scale", call.scale, [1], [n])
    dtype_in("pertoken_scale", call.pertoken_scale, float32)
    shape_in("pertoken_scale", call.pertoken_scale, [1], [m])
    _check_bias_shape(call.bias, shape)


def _check_block(call: Arguments, shape: tuple[int, ...]) -> None:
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


def _check_mx(call: Arguments, shape: tuple[int, ...]) -> None:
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


def _check_same_layout(call: Arguments, scale_rank: int) -> None:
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
