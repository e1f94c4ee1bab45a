"""npu_weight_quant_batchmatmul: its contract and its model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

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
    in_tile,
    integer_product,
    is_transposed,
    product,
    tile_shape,
)
from labkit.ascend.dtypes import DType
from labkit.ascend.fixpipe import fixpipe, fixpipe_freedom, fixpipe_offset
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import INT4, INT8, Format
from labkit.ascend.formats.rounding import encode, narrow
from labkit.ascend.formats.scales import WORD_DTYPES, is_word, scale_value
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.tiling import Index, by_tiles
from labkit.ascend.vector import to_float
from labkit.errors import NotModelledError

# The small-M kernel ("MSD") splits each row of x into two int8 terms with these weights.
_FIRST, _SECOND = 127.499, 2 * 127.499**2
# Its int4 variant has three terms, and leaves at most this share of a row's peak.
_SPLIT_RESIDUE = 0.5 / (7.49 * 14.98**2)


@dataclass(frozen=True, eq=False)
class WeightQuantBatchMatmul(Operator):
    """x [M, K] @ ((weight + antiquant_offset) * antiquant_scale) + bias, in x's 16-bit dtype.

    weight is int8 [K, N], or int4 packed in int32. The offset is added, so pass minus the zero
    point. Scales are per tensor, per channel, or [ceil(K / group), N]. quant_scale makes the
    output int8. On A2, an int64 antiquant_scale from npu_trans_quant_param takes an int32 offset.
    The order of the sum on the chip is unknown: compare by tolerance, not by bits.
    """

    x: Tensor
    weight: Tensor
    antiquant_scale: Tensor
    antiquant_offset: Tensor | None = None
    quant_scale: Tensor | None = None
    quant_offset: Tensor | None = None
    bias: Tensor | None = None
    antiquant_group_size: int = 0
    inner_precise: int = 0
    weight_dtype: DType | None = None

    name = "npu_weight_quant_batchmatmul"
    # ops-nn: matmul/weight_quant_batch_matmul_v2
    evidence = {"310P": Evidence.DOCUMENTED, "A2": Evidence.KERNEL, "950": Evidence.DOCUMENTED}
    roles = Roles(
        rows=("x",),
        scales=("antiquant_scale", "quant_scale"),
        offsets=("antiquant_offset",),
        bias="bias",
        weight="weight",
    )

    @property
    def matrix(self) -> CubeOperand:
        return CubeOperand(self.weight, INT4 if self.weight.dtype == torch.int32 else INT8)

    def check(self, chip: Chip) -> None:
        x, scale, group = self.x, self.antiquant_scale, self.antiquant_group_size
        self._refuse_unmodelled(chip)
        rank_in("x", x, 2, 2)
        rank_in("weight", self.weight, 2, 2)
        dtype_in("x", x, *chip.floats)
        weights = [torch.int8] if chip.family == "310P" else [torch.int8, torch.int32]
        dtype_in("weight", self.weight, *weights)
        k, n = x.shape[1], product_shape(x.shape, self.matrix.shape)[1]
        # 950's kernel for an NZ int8 weight keeps the limits of the older chips.
        older = chip.family != "950" or (is_nz(self.weight) and self.matrix.format is INT8)
        if older:
            within_width("K", k)
            within_width("N", n)
        need(
            group == 0 or group in range(32, k, 32),
            f"antiquant_group_size is {group}, but must be 0 or a multiple of 32 below K = {k}.",
        )
        if is_word(scale) and chip.family == "A2":
            self._check_scale_words(k, n)
        else:
            dtype_in("antiquant_scale", scale, x.dtype, when="like x")
            dtype_in("antiquant_offset", self.antiquant_offset, x.dtype, when="like x")
        shapes = [[ceil_div(k, group), n]] if group else [[1], [1, 1], [n], [1, n]]
        shape_in("antiquant_scale", scale, *shapes)
        shape_in("antiquant_offset", self.antiquant_offset, scale.shape)
        wide = [torch.float32] if older else [torch.float32, torch.bfloat16]
        dtype_in("bias", self.bias, *([x.dtype] if x.dtype == torch.float16 else wide))
        shape_in("bias", self.bias, [n], [1, n])
        self._check_transposes(chip)
        nd_only(self.tensors(), but=["weight"])
        if is_nz(self.weight):
            self._check_nz(chip)
        if self.quant_scale is None:
            need(self.quant_offset is None, "quant_offset needs quant_scale.")
            return
        need(chip.family == "A2", "quant_scale (int8 output) needs A2 or A3.")
        dtype_in("quant_scale", self.quant_scale, torch.float32, *WORD_DTYPES)
        shape_in("quant_scale", self.quant_scale, [1], [n], [1, n])
        dtype_in("quant_offset", self.quant_offset, torch.float32)
        shape_in("quant_offset", self.quant_offset, self.quant_scale.shape)

    def _check_scale_words(self, k: int, n: int) -> None:
        """The limits that op-plugin's page gives for the kernel that dequantizes in the fixpipe."""
        when = "with an int64 antiquant_scale"
        dtype_in("x", self.x, torch.float16, when=when)
        dtype_in("weight", self.weight, torch.int8, when=when)
        dtype_in("antiquant_offset", self.antiquant_offset, torch.int32, when=when)
        absent(when, quant_scale=self.quant_scale)
        need(not self.antiquant_group_size, f"{when}, antiquant_group_size must be 0.")
        shape_in("antiquant_scale", self.antiquant_scale, [n], [1, n])
        need(self.x.is_contiguous() or not is_transposed(self.x), f"{when}, x cannot be a .T.")
        need(is_transposed(self.weight), f"{when}, weight must be the .T of an [N, K].")
        need(not is_nz(self.weight), f"{when}, weight cannot be NZ. {TO_ND}")
        need(len(self.x) <= 96, f"{when}, M is {len(self.x)}, but must be at most 96.")
        multiple_of(f"{when}, K", k, 64)
        multiple_of(f"{when}, N", n, 64)

    def _check_transposes(self, chip: Chip) -> None:
        """ContiguousCheck and CheckContiguous, in aclnn_weight_quant_batch_matmul_v2.cpp."""
        if is_transposed(self.x) and not self.x.is_contiguous():
            need(chip.family != "950", "x is a transposed view. Call .contiguous().")
            within_width("with x transposed, M", len(self.x))
        for name in ("antiquant_scale", "antiquant_offset"):
            tensor = getattr(self, name)
            if tensor is None or tensor.dim() < 2 or tensor.numel() == 1:
                continue
            if not is_transposed(self.weight):
                need(
                    tensor.is_contiguous() or not is_transposed(tensor),
                    f"{name} is a transposed view, but weight is not. Call .contiguous().",
                )
            elif chip.family == "950":
                need(
                    is_transposed(tensor),
                    f"weight is a transposed view, so a 2-D {name} must be one too. "
                    "Store it with N first, and pass its .T.",
                )

    def _check_nz(self, chip: Chip) -> None:
        """CheckValForWeightInt4Nz and its int8 twin, and the tiling's CheckNzSupportedScenarios."""
        group, flipped = self.antiquant_group_size, is_transposed(self.weight)
        need(self.quant_scale is None, f"with quant_scale, weight cannot be NZ. {TO_ND}")
        need(self.antiquant_scale.numel() > 1, f"with one scale, weight cannot be NZ. {TO_ND}")
        if self.matrix.format is INT8:
            if group and chip.family == "A2":  # the checks pass it, but CANN's page rules it out
                raise NotModelledError("an NZ int8 weight with scales by group")
            need(not group, f"with scales by group, an int8 weight cannot be NZ. {TO_ND}")
        elif chip.family == "950":
            need(not flipped, "an NZ int4 weight cannot be transposed. Pack it as [K, N].")
        elif not group:
            need(flipped, "per channel, an NZ int4 weight must be the .T of a packed [N, K].")
        else:
            need(
                not flipped and not is_transposed(self.x),
                "with an NZ int4 weight in groups, neither x nor weight can be a transposed view.",
            )
            one_of("with an NZ weight, antiquant_group_size", group, [64, 128])
            multiple_of("with an NZ weight, K", self.x.shape[1], group)
            multiple_of("with an NZ weight, N", self.matrix.shape[1], 64)

    def _refuse_unmodelled(self, chip: Chip) -> None:
        one_of("inner_precise", self.inner_precise, [0, 1])
        floats = self.weight_dtype is not None or self.weight.is_floating_point()
        forms = {
            "inner_precise=1": self.inner_precise == 1,
            "weight_dtype, or an FP8 or FP4 weight,": floats and chip.family == "950",
            # CANN reads it as [N, K], while the adapter takes it for [K, N].
            "an NZ weight": is_nz(self.weight) and chip.family == "310P",
            "a batched call": max(self.x.dim(), self.weight.dim()) > 2 and chip.family == "310P",
        }
        for form, asked in forms.items():
            if asked:
                raise NotModelledError(form)
        need(self.weight_dtype is None, "weight_dtype needs 950. Leave it out.")

    def _splits_x(self, chip: Chip) -> bool:
        """Whether this is the per-channel int8 case of the small-M kernel."""
        (m, k), n = self.x.shape, self.matrix.shape[1]
        plain = self.matrix.format is INT8 and self.quant_scale is None and self.x.is_contiguous()
        plain = plain and not is_word(self.antiquant_scale)
        fits = m <= 64 and k % 32 == 0 and n % 32 == 0 and k <= 13696 and n <= 32000
        return chip.family == "A2" and plain and fits and self.antiquant_scale.numel() == n

    def habits(self, chip: Chip) -> Habits:
        if self._splits_x(chip):
            return Habits(rounding="away", rounds_weights=False)
        return Habits(saturates=chip.saturates, scale_type="19-bit")

    def freedoms(self, chip: Chip) -> list[Freedom]:
        found = [SUM_ORDER]
        if self.quant_scale is not None:
            found.append(fixpipe_freedom(torch.int8))
        elif is_word(self.antiquant_scale):
            found.append(fixpipe_freedom(torch.float16))
        elif chip.family == "A2" and len(self.x) <= 64:
            kernels = [
                {"rounds_weights": b, "sum_error": e} for b in (True, False) for e in (-1, 1)
            ]
            found.append(Freedom("a small M may take either of two kernels", tuple(kernels)))
        return found

    def code_formats(self) -> dict[str, Format]:
        return {"weight": self.matrix.format or INT8}

    def model(self, run: Run) -> Stages:
        split = self._splits_x(run.chip) and not run.habits.rounds_weights
        split = split and not any(run.habits.unsigned)

        def kernel(index: Index) -> Stages:
            x, codes = self.x[index[0]].float(), self.matrix.columns(index)
            if split:
                total = self._split_sum(x, codes, index, run.habits)
            else:
                total = self._sum(x, codes, index, run.habits)
            return self._finish(total, index, run.habits)

        shape = len(self.x), self.matrix.shape[1]
        return by_tiles(kernel, shape, run.keep, tile_shape(self.x.shape[1], integer=False))

    def _per_weight(self, parameter: Tensor, index: Index) -> Tensor:
        rows = torch.atleast_2d(parameter)
        rows = scale_value(rows[:, index[1]] if rows.shape[1] > 1 else rows)
        if not self.antiquant_group_size:
            return rows
        return rows.repeat_interleave(self.antiquant_group_size, 0)[: self.x.shape[1]]

    def _sum(self, x: Tensor, codes: Tensor, index: Index, habits: Habits) -> Tensor:
        weight, dtype = habits.read(1, codes).float(), self.x.dtype
        # With scale words the cube adds the offset in int32, and the fixpipe rounds once
        # (weight_quant_batch_matmul_v2_fixpipe_stage1.h).
        on_fixpipe = is_word(self.antiquant_scale)
        if self.antiquant_offset is not None:
            weight += self._per_weight(self.antiquant_offset, index)
            if dtype == torch.float16 and habits.rounds_weights and not on_fixpipe:
                weight = weight.half().float()
        if on_fixpipe:
            scale = self._per_weight(self.antiquant_scale, index)
            return product(
                x, fixpipe(weight.int(), dtype, habits, scale=scale)["y"].float(), habits
            )
        weight *= self._per_weight(self.antiquant_scale, index)
        if habits.rounds_weights:
            return product(x, narrow(weight, dtype, saturate=habits.saturates).float(), habits)
        residue = x.abs().amax(1, keepdim=True) * _SPLIT_RESIDUE * weight.square().sum(0).sqrt()
        return product(x, weight, habits) + habits.sum_error * 4 * residue

    def _split_sum(self, x: Tensor, codes: Tensor, index: Index, habits: Habits) -> Tensor:
        peak = x.abs().amax(1, keepdim=True)
        unit = x * peak.reciprocal() if x.shape[1] // 64 > len(x) else x / peak
        first = encode(unit * _FIRST, INT8, "away")
        second = encode((unit - first.float() * (1 / _FIRST)) * _SECOND, INT8, "away")
        total = integer_product(first, codes).float() * (1 / _FIRST)
        total = (total + integer_product(second, codes).float() * (1 / _SECOND)) * peak
        if self.antiquant_offset is not None:
            total += x.sum(1, keepdim=True) * self._per_weight(self.antiquant_offset, index)
        scale = self._per_weight(self.antiquant_scale, index)
        # The rows in a tile decide between x / a and x * (1 / a), which can move `second` by 1.
        slack = peak / _SECOND * codes.float().square().sum(0).sqrt() * scale.abs()
        return total * scale + habits.sum_error * 2 * slack

    def _finish(self, total: Tensor, index: Index, habits: Habits) -> Stages:
        bias = None if self.bias is None else in_tile(self.bias, index).float()
        if self.quant_scale is None:
            scaled = total if bias is None else habits.hold("sum", total) + bias
            return {
                "accumulator": total,
                "scaled": scaled,
                "y": to_float(scaled, self.x.dtype, habits),
            }
        scale = in_tile(self.quant_scale, index)
        given = None if self.quant_offset is None else in_tile(self.quant_offset, index)
        offset = fixpipe_offset(scale, given)
        habits = replace(habits, saturates=True)
        return fixpipe(
            total, torch.int8, habits, bias=bias, scale=scale_value(scale), offset=offset
        )


OPERATOR = WeightQuantBatchMatmul
