"""npu_grouped_matmul: run each expert's kernel, and put the results in place.

For A2 and 310P, from ops-transformer's gmm/grouped_matmul: op_kernel, and for the choice of kernel
op_host/op_tiling/grouped_matmul_tiling.cpp. For 950, from the formulas of aclnnGroupedMatmulV5.md.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import need
from labkit.ascend.cube import (
    SUM_ORDER,
    CubeOperand,
    in_tile,
    integer_product,
    product,
    tile_shape,
)
from labkit.ascend.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ascend.fixpipe import (
    FIXPIPE_HABITS,
    TILING_ORDER,
    dequantize,
    fixpipe,
    fixpipe_freedom,
    fixpipe_offset,
)
from labkit.ascend.formats.records import INT8, Format
from labkit.ascend.formats.rounding import encode
from labkit.ascend.formats.scales import is_word, scale_value, word_scale
from labkit.ascend.operator import Evidence, Freedom, Roles, Run, Stages, Vendor
from labkit.ascend.ops.quant_matmul import QuantMatmul
from labkit.ascend.ops.weight_quant_batchmatmul import WeightQuantBatchMatmul
from labkit.ascend.tiling import Index, by_tiles
from labkit.ascend.vector import to_float
from labkit.extras.fused.groups import group_rows
from labkit.extras.fused.ops.grouped_matmul.contract import (
    ALONG_K,
    GroupedArguments,
    check_form,
    check_grouping,
)

_BFLOAT16_BITS = ~0xFFFF  # of a float32


@dataclass(frozen=True, eq=False)
class Expert:
    """One dense matmul."""

    number: int
    place: slice | int  # in a joined output
    x: CubeOperand
    weight: CubeOperand
    out: torch.dtype
    bias: Tensor | None = None
    scale: Tensor | None = None  # or antiquant_scale
    offset: Tensor | None = None  # antiquant_offset
    token: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.x.shape[0], self.weight.shape[1]


Kernel = Callable[[Expert, Run], Stages]


def experts(call: GroupedArguments) -> Iterator[Expert]:
    """Yield the experts that have work to do."""
    return _along_k(call) if call.group_type == ALONG_K else _along_m(call)


def check_groups(call: GroupedArguments) -> None:
    """Refuse a group list that does not fit the axis which it divides."""
    if call.group_type == ALONG_K:
        assert call.group_list is not None
        group_rows(call.group_list, call.list_kind, len(call.weight[0]))
    else:
        _inputs(call)


def _along_m(call: GroupedArguments) -> Iterator[Expert]:
    weights = call.each(call.weight)
    optional = call.bias, call.scale or call.antiquant_scale, call.antiquant_offset
    columns = [call.each(given) for given in optional]
    for number, x, rows in _inputs(call):
        bias, scale, offset = (column[number] if column else None for column in columns)
        token = call.per_token_scale[0][rows] if call.per_token_scale else None
        left, right = call.left(x), call.right(weights[number])
        yield Expert(number, rows, left, right, call.out, bias, scale, offset, token)


def _along_k(call: GroupedArguments) -> Iterator[Expert]:
    assert call.group_list is not None
    x, weight = call.x[0], call.weight[0]
    for number, span in group_rows(call.group_list, call.list_kind, len(weight)):
        yield Expert(number, number, CubeOperand(x[:, span]), CubeOperand(weight[span]), call.out)


def _inputs(call: GroupedArguments) -> list[tuple[int, Tensor, slice]]:
    """Each expert with its input, and where that lies among the rows of all of x."""
    if call.shared:
        assert call.group_list is not None
        found = group_rows(call.group_list, call.list_kind, len(call.x[0]))
        return [(number, call.x[0][rows], rows) for number, rows in found]
    inputs, start = [], 0
    for number, x in enumerate(call.x):
        flat = x.flatten(0, -2)
        if len(flat):
            inputs.append((number, flat, slice(start, start + len(flat))))
        start += len(flat)
    if call.group_list is not None:
        listed = group_rows(call.group_list, call.list_kind, start)
        need(
            listed == [(number, rows) for number, _, rows in inputs],
            f"group_list does not match the rows of each x, {[len(x) for x in call.x]}. "
            "Leave it out.",
        )
    return inputs


def choose(call: GroupedArguments, chip: Chip) -> Kernel:
    """Return the kernel that this chip runs for each expert of the call."""
    form = call.form
    if form == "w4a8":
        return widened_w4a8 if _widens(call) else nibbles_w4a8
    if form == "w4a4":
        return w4a4
    if form == "weight-only":
        return split_w8a16 if chip.family == "A2" and _splits_x(call) else weight_only
    return mx if form == "mx" else plain


def _widens(call: GroupedArguments) -> bool:
    """With one scale for each channel, many rows for each expert pay for unpacking the weight."""
    assert call.scale
    expected = call.tuning_config[0] if call.tuning_config else 0
    rows = expected or len(call.x[0]) // len(call.each(call.weight))
    return call.scale[0].shape[-2] == 1 and rows > 0 and call.sizes[1] // rows <= 4


def _splits_x(call: GroupedArguments) -> bool:
    k, n = call.sizes
    fits = k % 128 == 0 and n % 128 == 0 and k <= 12288 and n >= 1024
    few_rows = call.stacked and len(call.x[0]) <= 64 * len(call.weight[0])
    return fits and few_rows and call.right(call.weight[0]).format is INT8


def plain(expert: Expert, run: Run) -> Stages:
    """A float scale goes to the vector unit (grouped_matmul_quant_mixcore.h), a word does not."""
    out, habits, stored = expert.out, run.habits, expert.scale

    def tile(index: Index) -> Stages:
        total = product(expert.x.rows(index), expert.weight.columns(index), habits)
        bias = None if expert.bias is None else in_tile(expert.bias, index)
        if stored is None or out == torch.int32:
            return fixpipe(total, out, habits, bias=bias)
        part = in_tile(stored, index)
        scale = scale_value(part)
        if is_word(stored):
            offset = fixpipe_offset(part, None)
            return fixpipe(total, out, habits, bias=bias, scale=scale, offset=offset)
        token = None if expert.token is None else expert.token[index[0]].reshape(-1, 1)
        return dequantize(total, out, habits, scale=scale, token_scale=token, bias=bias)

    size = tile_shape(expert.x.shape[1], integer=expert.x.format is INT8)
    return by_tiles(tile, expert.shape, run.keep, size)


def nibbles_w4a8(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a8w4_msd.h has the dense kernel's steps. Its bias is that offset."""
    assert expert.scale is not None
    dense = QuantMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        offset=expert.bias,
        pertoken_scale=expert.token,
        output_dtype=expert.out,
    )
    return dense.model(run)


def widened_w4a8(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a8w4_pre.h makes it a W8A8 call, which needs no bias."""
    assert expert.scale is not None
    scale = scale_value(expert.scale[0])
    if expert.out == torch.bfloat16:
        scale = _floor_to_bfloat16(scale)
    return plain(replace(expert, scale=scale, bias=None), run)


def _floor_to_bfloat16(value: Tensor) -> Tensor:
    bits = value.view(torch.int32)
    outward = torch.where(value < 0, bits + ~_BFLOAT16_BITS, bits)
    return (outward & _BFLOAT16_BITS).view(torch.float32)


def int4_product(
    left: Tensor, right: Tensor, words: Tensor, habits: Habits, pipe: Habits
) -> Tensor:
    """Multiply int4 codes. The fixpipe scales each group along K, and adds them up in float16."""
    total = torch.zeros(len(left), right.shape[1], dtype=torch.float16)
    for a, b, word in zip(left.chunk(len(words), 1), right.chunk(len(words)), words, strict=True):
        total += fixpipe(product(a, b, habits), torch.float16, pipe, scale=word_scale(word))["y"]
    return total.float()


def w4a4(expert: Expert, run: Run) -> Stages:
    """GMMA4W4Compute leaves only each token's scale to the vector unit."""

    def tile(index: Index) -> Stages:
        assert expert.scale is not None and expert.token is not None
        words = torch.atleast_2d(expert.scale)[:, index[1]]
        left, right = expert.x.rows(index), expert.weight.columns(index)
        summed = int4_product(left, right, words, run.habits, run.habits)
        scaled = summed * expert.token[index[0]].reshape(-1, 1)
        return {"scaled": scaled, "y": to_float(scaled, expert.out, vector)}

    vector = replace(run.habits, saturates=run.chip.saturates)
    return by_tiles(tile, expert.shape, run.keep, tile_shape(expert.x.shape[1], integer=True))


def weight_only(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant.h rounds the weight to x's dtype, as the dense kernel does."""
    assert expert.scale is not None
    group = expert.x.shape[1] // len(expert.scale) if expert.scale.dim() > 1 else 0
    dense = WeightQuantBatchMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        expert.offset,
        bias=expert.bias,
        antiquant_group_size=group,
    )
    return dense.model(run)


def split_w8a16(expert: Expert, run: Run) -> Stages:
    """grouped_matmul_antiquant_a16w8_msd.h sends each row of x through as two int8 terms."""

    def tile(index: Index) -> Stages:
        assert expert.scale is not None and expert.offset is not None
        x, codes = expert.x.rows(index), expert.weight.columns(index)
        peak = x.abs().amax(1, keepdim=True)
        # torch would turn 127 / peak into a product with the reciprocal.
        stretched = x * (torch.full_like(peak, 127) / peak)
        first = encode(stretched, INT8, "away")
        second = encode((stretched - first.float()) * 254, INT8, "away")
        coarse, fine = (integer_product(term, codes).float() for term in (first, second))
        total = (coarse + fine * (1 / 254)) * (peak / 127)
        row_sums = product(x, x.new_ones(len(codes), 1), run.habits)
        shifted = total + row_sums * in_tile(expert.offset, index).float()
        scaled = shifted * in_tile(expert.scale, index).float()
        if expert.bias is not None:
            scaled += in_tile(expert.bias, index).float()
        y = to_float(scaled, expert.out, run.habits)
        return {"accumulator": total, "scaled": scaled, "y": y}

    return by_tiles(tile, expert.shape, run.keep, tile_shape(expert.x.shape[1], integer=False))


def mx(expert: Expert, run: Run) -> Stages:
    """Multiply MX operands as the dense operator does."""
    assert expert.scale is not None
    assert expert.x.format is not None and expert.weight.format is not None
    dense = QuantMatmul(
        expert.x.data,
        expert.weight.data,
        expert.scale,
        pertoken_scale=expert.token,
        bias=expert.bias,
        output_dtype=expert.out,
        x1_dtype=REQUESTS[expert.x.format],
        x2_dtype=REQUESTS[expert.weight.format],
        scale_dtype=FLOAT8_E8M0,
    )
    return dense.model(run)


@dataclass(frozen=True, eq=False)
class GroupedMatmul(GroupedArguments):
    """Multiply each group of rows of x by its expert's weight [K, N].

    310P takes float16. A2 adds the other floats, W8A8, W4A8, W4A4 and weight-only int8 or int4;
    an int32 holds eight int4 codes. 950 takes floats, W8A8, weight-only, FP8 and MX.
    W4A8 needs counts (group_list_type=1), words as scale [E, G, N], and as bias 8 * the column
    sums of the real weight.

    Returns a list: one tensor with split_item 2 or 3, otherwise one for each expert. The chip
    leaves rows past the last group unwritten. The model gives zeros there.
    """

    name = "npu_grouped_matmul"
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.KERNEL, "950": Evidence.DOCUMENTED}
    roles = Roles(
        rows=("x", "per_token_scale"),
        scales=("scale", "per_token_scale", "antiquant_scale"),
        offsets=("antiquant_offset",),
        bias="bias",
        weight="weight",
        groups="group_list",
    )

    @property
    def outputs(self) -> tuple[str, ...]:
        count = 1 if self.joined else len(self.weight)
        return ("y", *(f"y.{index}" for index in range(1, count)))

    def check(self, chip: Chip) -> None:
        check_grouping(self, chip)
        check_form(self, chip)

    def check_values(self) -> None:
        check_groups(self)

    def _scales_in_fixpipe(self, chip: Chip) -> bool:
        words = bool(self.scale and is_word(self.scale[0])) and self.out != torch.int32
        return words and choose(self, chip) is not widened_w4a8

    def habits(self, chip: Chip) -> Habits:
        return FIXPIPE_HABITS if self._scales_in_fixpipe(chip) else Habits(saturates=chip.saturates)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        if self.form not in ("w8a8", "w4a8", "w4a4"):
            return [SUM_ORDER]
        if self._scales_in_fixpipe(chip):
            return [fixpipe_freedom(self.out)]
        # A2's kernel has one order: (sum * scale) * token scale.
        return [TILING_ORDER] if self.per_token_scale and chip.family == "950" else []

    def code_formats(self) -> dict[str, Format]:
        operands = {"x": self.left(self.x[0]), "weight": self.right(self.weight[0])}
        return {name: matrix.format for name, matrix in operands.items() if matrix.format}

    def launch(self, vendor: Vendor) -> Any:
        results = super().launch(vendor)
        return results[0] if len(results) == 1 else tuple(results)

    def deliver(self, stages: Stages) -> list[Tensor]:
        return [stages[name] for name in self.outputs]

    def model(self, run: Run) -> Stages:
        kernel = choose(self, run.chip)
        return self._together(kernel, run) if self.joined else self._apart(kernel, run)

    def _together(self, kernel: Kernel, run: Run) -> Stages:
        shape = [sum(len(x) for x in self.x), self.sizes[1]]
        if self.group_type == ALONG_K:
            assert self.group_list is not None
            shape.insert(0, len(self.group_list))
        stages = {"y": torch.zeros(shape, dtype=self.out)}
        for expert in experts(self):
            for name, part in kernel(expert, run).items():
                if name not in stages:
                    stages[name] = part.new_zeros(shape)
                stages[name][expert.place] = part
        return stages

    def _apart(self, kernel: Kernel, run: Run) -> Stages:
        only_y = replace(run, keep={"y"})
        found = {expert.number: kernel(expert, only_y)["y"] for expert in experts(self)}
        stages = {}
        for number, (name, weight) in enumerate(zip(self.outputs, self.weight, strict=True)):
            n = self.right(weight).shape[1]
            y = found.get(number, torch.zeros(0, n, dtype=self.out))
            stages[name] = y if self.shared else y.reshape(*self.x[number].shape[:-1], n)
        return stages


OPERATOR = GroupedMatmul
