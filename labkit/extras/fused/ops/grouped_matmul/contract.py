"""The arguments of npu_grouped_matmul, how they may be grouped, and what each form accepts.

From op-plugin's GroupedMatmulKernelNpuOpApi.cpp, and from ops-transformer's gmm/grouped_matmul:
aclnn_grouped_matmul.cpp and grouped_matmul_tiling.cpp, and for 950 aclnnGroupedMatmulV5.md and
grouped_matmul_950_checker.cpp.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor, bfloat16, float16, float32, int8, int32

from labkit.ascend.chips import Chip
from labkit.ascend.contract import (
    dtype_in,
    grouped_w4a8_depth,
    multiple_of,
    need,
    one_of,
    product_shape,
    rank_in,
    shape_in,
    within_width,
)
from labkit.ascend.cube import CubeOperand, is_transposed
from labkit.ascend.dtypes import DType, type_name
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import E1M2, E2M1, E4M3, HIF8, INT4, INT8, dtype_name
from labkit.ascend.formats.scales import WORD_DTYPES, is_word
from labkit.ascend.layouts import NZ, NZ_ROW_BYTES, NZ_ROWS, format_of
from labkit.ascend.operator import Operator
from labkit.ascend.ops.quant_matmul import is_e8m0, operand
from labkit.errors import NotModelledError
from labkit.extras.fused.groups import COUNTS, PAIRS, TOTALS

Form = Literal["float", "w8a8", "w4a8", "w4a4", "weight-only", "float8", "mx"]
NO_GROUPS, ALONG_M, ALONG_K = -1, 0, 2  # the values of group_type
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_OUTPUTS = ("int8", "int32", "float16", "bfloat16", "float32")
_SCALING = ("scale", "offset", "antiquant_scale", "antiquant_offset", "per_token_scale")
_MX_BYTES = (torch.uint8, int8, torch.float8_e8m0fnu)
# (E, M, K, N) at which an NZ weight with groups of 256 gets a kernel of its own
_W4A8_SPECIAL = ((1, 16, 256, 512), (256, 1024, 512, 32768))
_MAX_GROUPS = 1024


@dataclass(frozen=True, eq=False)
class GroupedArguments(Operator):
    """The arguments, and the form of the operator that they select."""

    x: Sequence[Tensor]
    weight: Sequence[Tensor]
    _: KW_ONLY
    bias: Sequence[Tensor] | None = None
    scale: Sequence[Tensor] | None = None
    offset: Sequence[Tensor] | None = None
    antiquant_scale: Sequence[Tensor] | None = None
    antiquant_offset: Sequence[Tensor] | None = None
    per_token_scale: Sequence[Tensor] | None = None
    group_list: Tensor | list[int] | None = None
    activation_input: Sequence[Tensor] | None = None
    activation_quant_scale: Sequence[Tensor] | None = None
    activation_quant_offset: Sequence[Tensor] | None = None
    split_item: int | None = 0
    group_type: int | None = None
    group_list_type: int | None = 0
    act_type: int | None = 0
    tuning_config: list[int] | tuple[int, ...] | None = None
    output_dtype: DType | None = None
    x_dtype: DType | None = None
    weight_dtype: DType | None = None
    scale_dtype: DType | None = None
    per_token_scale_dtype: DType | None = None

    @property
    def out(self) -> torch.dtype:
        name = type_name(self.x[0].dtype if self.output_dtype is None else self.output_dtype)
        one_of("output_dtype", name, _OUTPUTS)
        return getattr(torch, name)

    @property
    def joined(self) -> bool:
        """Whether the experts write to one output."""
        return self.split_item in (2, 3)

    @property
    def stacked(self) -> bool:
        return len(self.weight) == 1 and self.weight[0].dim() == 3

    @property
    def shared(self) -> bool:
        """Whether group_list cuts one x into the experts' inputs."""
        return len(self.x) == 1 and self.group_list is not None

    @property
    def list_kind(self) -> int:
        """The overload for a list of ints does not pass group_list_type on."""
        return (self.group_list_type or TOTALS) if isinstance(self.group_list, Tensor) else TOTALS

    def left(self, x: Tensor) -> CubeOperand:
        return _matrix("x", x, self.x_dtype)

    def right(self, weight: Tensor) -> CubeOperand:
        return _matrix("weight", weight, self.weight_dtype)

    @property
    def sizes(self) -> tuple[int, int]:
        """K and N of the first weight."""
        k, n = self.right(self.weight[0]).shape[-2:]
        return k, n

    @property
    def form(self) -> Form:
        left, right = self.left(self.x[0]).format, self.right(self.weight[0]).format
        if left is None:
            return "float" if right is None else "weight-only"
        if left is INT8:
            return "w4a8" if right is INT4 else "w8a8"
        if left is INT4:
            return "w4a4"
        return "mx" if self.scale and is_e8m0(self.scale[0], self.scale_dtype) else "float8"

    def each(self, tensors: Sequence[Tensor] | None) -> list[Tensor]:
        """Return a weight, bias or scale, expert by expert."""
        if not tensors:
            return []
        return list(tensors[0]) if self.stacked else list(tensors)


def _matrix(name: str, tensor: Tensor, declared: DType | None) -> CubeOperand:
    plain = declared is None or type_name(declared) == type_name(tensor.dtype)
    return (
        CubeOperand(tensor)
        if plain and tensor.dtype in _FLOATS
        else operand(name, tensor, declared)
    )


def check_grouping(call: GroupedArguments, chip: Chip) -> None:
    """Check how the call is grouped and laid out, whatever its form."""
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


def _refuse_unmodelled(call: GroupedArguments, chip: Chip) -> None:
    for name in ("activation_input", "activation_quant_scale", "activation_quant_offset"):
        need(not getattr(call, name), f"{name} is reserved. Leave it out.")
    one_of("act_type", call.act_type or 0, [0] if chip.family == "310P" else [0, 1, 2, 4, 5])
    if call.act_type:
        raise NotModelledError("a grouped matmul with act_type")
    mx_weights = bool(call.antiquant_scale and call.antiquant_scale[0].itemsize == 1)
    narrow_weights = call.x[0].dtype == E4M3.storage and call.weight[0].itemsize == 4
    if chip.family == "950" and (mx_weights or narrow_weights):
        raise NotModelledError("FP4 weights with 16-bit or FP8 activations")


def _check_310p(call: GroupedArguments) -> None:
    dtype_in("x", call.x[0], torch.float16)
    dtype_in("weight", call.weight[0], torch.float16)
    need(
        call.stacked and isinstance(call.group_list, Tensor) and call.group_type == ALONG_M,
        "310P takes one x, one weight [E, K, N], group_type=0 and a tensor as group_list.",
    )
    multiple_of("N", call.sizes[1], 16)


def _check_along_k(call: GroupedArguments, chip: Chip) -> None:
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


def _check_lists(call: GroupedArguments, chip: Chip) -> None:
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


def _check_group_list(call: GroupedArguments, chip: Chip, count: int) -> None:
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


def _check_sizes(call: GroupedArguments, chip: Chip) -> None:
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


def _check_nz(call: GroupedArguments) -> None:
    """TransWeightToNz and ParamsWeightNzDtype."""
    need(
        call.form != "weight-only" and call.out not in (torch.int8, torch.float32),
        "an NZ weight goes with neither weight-only calls nor int8 or float32 output. Keep it ND.",
    )
    for stored in call.weight:
        weight = call.right(stored)
        outer, inner = ("N", "K") if is_transposed(stored) else ("K", "N")
        sizes = dict(zip("KN", weight.shape[-2:], strict=True))
        across = 2 * NZ_ROW_BYTES if weight.format is INT4 else NZ_ROW_BYTES // stored.itemsize
        multiple_of(f"with an NZ weight, {outer}", sizes[outer], NZ_ROWS)
        multiple_of(f"with an NZ weight, {inner}", sizes[inner], across)


def check_form(call: GroupedArguments, chip: Chip) -> None:
    """Check the dtypes, scales and biases that the call's form asks for."""
    checks = {
        "float": _check_float,
        "w8a8": _check_w8a8,
        "w4a8": _check_w4a8,
        "w4a4": _check_w4a4,
        "weight-only": _check_weight_only,
        "float8": _check_float8,
        "mx": _check_mx,
    }
    checks[call.form](call, chip)


def _check_float(call: GroupedArguments, chip: Chip) -> None:
    dtype = call.x[0].dtype
    _takes(call)
    dtype_in("weight", call.weight[0], dtype, when="like x")
    one_of("with float operands, output_dtype", call.out, [dtype])
    biases = [dtype, float32] if chip.family == "950" else [_cube_bias(dtype)]
    _per_expert(call, "bias", biases)


def _check_w8a8(call: GroupedArguments, chip: Chip) -> None:
    out, on_950 = call.out, chip.family == "950"
    need(
        call.right(call.weight[0]).format is INT8,
        "with int8 x, weight must be int8, or int4 packed in int32. Quantize it first.",
    )
    one_of("with int8 operands, output_dtype", out, [int8, int32, float16, bfloat16])
    if out == int32:
        # The host does not look at the scales, and the kernel does not read them.
        _takes(call, may=("scale", "per_token_scale"))
        _per_expert(call, "bias", [int32])
        return
    _takes(call, "scale", may=() if out == int8 else ("per_token_scale",))
    assert call.scale
    scales = {int8: [*WORD_DTYPES], float16: [float32], bfloat16: [bfloat16]}[out]
    biases = [int32]
    if on_950 and out != int8:
        _refuse_per_tensor(call)
        scales += [float32] if call.per_token_scale else [float32, *WORD_DTYPES]
        biases += [] if is_word(call.scale[0]) else [out, float32]
    elif call.bias and call.bias[0].dtype == bfloat16:
        if not (call.per_token_scale and out == bfloat16):
            raise NotModelledError("a bfloat16 bias without per_token_scale and bfloat16 output")
        biases = [bfloat16]
    _per_expert(call, "scale", scales)
    _per_expert(call, "bias", biases)
    _per_token(call, [float32], [])


def _check_w4a8(call: GroupedArguments, chip: Chip) -> None:
    if chip.family == "950":
        raise NotModelledError("a grouped matmul of int8 activations and int4 weights on 950")
    if call.offset or len(call.tuning_config or ()) > 1:
        raise NotModelledError("W4A8 with an offset, or with a second entry in tuning_config")
    _takes(call, "scale", "bias", "per_token_scale")
    assert call.scale
    one_of("with int4 weights, output_dtype", call.out, [float16, bfloat16])
    need(
        call.shared and call.list_kind == COUNTS,
        "W4A8 reads group_list as counts, whatever group_list_type says. "
        "Pass one x, counts and group_list_type=1.",
    )
    upright = not any(map(is_transposed, call.weight))
    need(upright, "a W4A8 weight cannot be a transposed view. Pack it along N.")
    k, n = call.sizes
    grouped_w4a8_depth(k)
    groups = _scale_groups(call, "scale") or 1
    _per_expert(call, "scale", WORD_DTYPES, before=[groups])
    _per_expert(call, "bias", [float32])
    _per_token(call, [float32], [], [1])
    special = (len(call.each(call.weight)), len(call.x[0]), k, n) in _W4A8_SPECIAL
    if special and k == 256 * groups and format_of(call.weight[0]) == NZ:
        raise NotModelledError("the W4A8 kernel that the vendor keeps for this one shape")


def _check_w4a4(call: GroupedArguments, chip: Chip) -> None:
    """CheckA4W4QuantParams."""
    if chip.family == "950" or not call.per_token_scale:
        raise NotModelledError("W4A4 on 950, or without per_token_scale,")
    need(call.right(call.weight[0]).format is INT4, "an int4 x needs an int4 weight. Pack it too.")
    need(call.shared and call.stacked, "W4A4 takes one x, one weight [E, K, N] and a group_list.")
    need(not call.bias, "W4A4 takes no bias. Add it to the output.")
    _takes(call, "scale", "per_token_scale")
    one_of("with int4 operands, output_dtype", call.out, [float16, bfloat16])
    multiple_of("N", call.sizes[1], 8)
    groups = _scale_groups(call, "scale")
    if groups:
        multiple_of("the group size", call.sizes[0] // groups, 2)
    _per_expert(call, "scale", WORD_DTYPES, before=[groups] if groups else [])
    _per_token(call, [float32], [], [1])


def _check_weight_only(call: GroupedArguments, chip: Chip) -> None:
    dtype, fmt, on_950 = call.x[0].dtype, call.right(call.weight[0]).format, chip.family == "950"
    if on_950 and fmt not in (INT8, INT4):
        raise NotModelledError("a weight-only grouped matmul with FP8 or FP4 weights")
    dtype_in("x", call.x[0], float16, bfloat16, when="with quantized weights")
    dtype_in("weight", call.weight[0], int8, int32)
    need(fmt in (INT8, INT4), "FP8 and FP4 weights need 950. Leave weight_dtype out.")
    one_of("with quantized weights, output_dtype", call.out, [dtype])
    if on_950 or (fmt is INT4 and call.stacked):
        _takes(call, "antiquant_scale", may=("antiquant_offset",))
    else:
        _takes(call, "antiquant_scale", "antiquant_offset")
    groups = _scale_groups(call, "antiquant_scale") if fmt is INT4 else 0
    if groups and is_transposed(call.weight[0]):
        multiple_of("with a transposed weight, the group size", call.sizes[0] // groups, 2)
    for name in ("antiquant_scale", "antiquant_offset"):
        _per_expert(call, name, [dtype], before=[groups] if groups else [])
    _per_expert(call, "bias", [_cube_bias(dtype), dtype] if on_950 else [_cube_bias(dtype)])


def _check_float8(call: GroupedArguments, chip: Chip) -> None:
    _check_narrow_floats(call, chip)
    need(call.left(call.x[0]).per_element == 1, "FP4 needs scale_dtype=npu.float8_e8m0fnu.")
    _takes(call, "scale", may=("per_token_scale",))
    need(not call.bias, "FP8 operands take no bias. Add it to the output.")
    _refuse_per_tensor(call)
    assert call.scale
    token = call.per_token_scale[0] if call.per_token_scale else None
    by_block = call.scale[0].dim() > 1 + call.stacked
    by_expert = token is not None and token.numel() == len(call.each(call.weight)) != len(call.x[0])
    if by_block or by_expert:
        raise NotModelledError(
            "an FP8 grouped matmul scaled by block, or with one x scale an expert"
        )
    _per_expert(call, "scale", [float32, *WORD_DTYPES] if token is None else [float32])
    _per_token(call, [float32], [])


def _check_mx(call: GroupedArguments, chip: Chip) -> None:
    _check_narrow_floats(call, chip)
    fmt, k = call.left(call.x[0]).format, call.sizes[0]
    if fmt is E1M2:
        raise NotModelledError("a grouped matmul of E1M2 operands")
    need(fmt is not HIF8, "HiFloat8 operands take float32 scales, not E8M0.")
    _takes(call, "scale", "per_token_scale")
    assert call.scale and call.per_token_scale
    declared = is_e8m0(call.per_token_scale[0], call.per_token_scale_dtype)
    need(declared, "MX needs per_token_scale_dtype=npu.float8_e8m0fnu.")
    need(fmt is E2M1 or not call.bias, "MXFP8 takes no bias. Add it to the output.")
    need(fmt is not E2M1 or k > 2, "FP4 operands need K above 2. Pad them.")
    pairs = ceil_div(k, 64)  # scales come in twos, for blocks of 32
    _per_expert(call, "scale", _MX_BYTES, before=[pairs], after=[2])
    _per_expert(call, "bias", [float32])
    _per_token(call, _MX_BYTES, [pairs, 2])
    for weight, scale in zip(call.weight, call.scale, strict=True):
        flipped = scale.stride(-2) > scale.stride(-3)
        need(
            1 in scale.shape[-3:-1] or flipped == is_transposed(weight),
            "weight and scale must both be transposed views, or both be contiguous.",
        )


def _check_narrow_floats(call: GroupedArguments, chip: Chip) -> None:
    need(chip.family == "950", "FP8, HiFloat8 and FP4 operands need 950.")
    left, right = call.left(call.x[0]).format, call.right(call.weight[0]).format
    assert left is not None
    if left.bits == 8 and right is E2M1:
        raise NotModelledError("FP8 activations with FP4 weights")
    both_fp8 = all(fmt and fmt.storage.is_floating_point for fmt in (left, right))
    found = right.name if right else dtype_name(call.weight[0].dtype)
    need(both_fp8 or left is right, f"x is {left.name} and weight is {found}; they must match.")
    need(call.shared and call.joined, "FP8 and FP4 need one x, a group_list and split_item=2.")
    one_of("with FP8 or FP4 operands, output_dtype", call.out, [float16, bfloat16, float32])


def _cube_bias(dtype: torch.dtype) -> torch.dtype:
    return float16 if dtype == float16 else float32


def _takes(call: GroupedArguments, *needed: str, may: Sequence[str] = ()) -> None:
    """Check which of the optional lists are there."""
    for name in needed:
        need(getattr(call, name), f"this is a {call.form} call, which needs {name}.")
    for name in _SCALING:
        unused = name not in (*needed, *may) and getattr(call, name)
        need(not unused, f"this {call.form} call with {call.out} output takes no {name}.")


def _refuse_per_tensor(call: GroupedArguments) -> None:
    assert call.scale
    if call.stacked and call.sizes[1] > 1 and call.scale[0].numel() == len(call.weight[0]):
        raise NotModelledError("one scale for all of an expert's columns")


def _scale_groups(call: GroupedArguments, name: str) -> int:
    """How many scales each column has along K, or 0 if they have no such axis."""
    scale = getattr(call, name)[0]
    if scale.dim() < 2 + call.stacked:
        return 0
    groups, k = scale.shape[-2], call.sizes[0]
    need(groups and k % groups == 0, f"{name} has {groups} groups, which must divide K = {k}.")
    return groups


def _per_expert(
    call: GroupedArguments,
    name: str,
    dtypes: Sequence[torch.dtype],
    before: Sequence[int] = (),
    after: Sequence[int] = (),
) -> None:
    """Check a list that has [*before, N, *after] for each expert, stacked if the weight is."""
    given = getattr(call, name)
    if not given:
        return
    count = len(call.weight)
    need(len(given) == count, f"{name} holds {len(given)} tensors, but weight holds {count}.")
    for tensor, weight in zip(given, call.weight, strict=True):
        dtype_in(name, tensor, *dtypes, when=f"for {call.form} with {dtype_name(call.out)} output")
        dtype_in(f"every {name}", tensor, given[0].dtype)
        shape_in(name, tensor, [*weight.shape[:-2], *before, call.right(weight).shape[-1], *after])


def _per_token(
    call: GroupedArguments, dtypes: Sequence[torch.dtype], *tails: Sequence[int]
) -> None:
    """Check that per_token_scale is [M, *tail] for one of the tails."""
    if not call.per_token_scale:
        return
    single = len(call.x) == len(call.per_token_scale) == 1
    need(single, "per_token_scale needs a single x, and must be a single tensor.")
    rows = call.x[0].shape[:-1].numel()
    dtype_in("per_token_scale", call.per_token_scale[0], *dtypes)
    shape_in("per_token_scale", call.per_token_scale[0], *([rows, *tail] for tail in tails))
