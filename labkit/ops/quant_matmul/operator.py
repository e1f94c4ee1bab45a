"""The arithmetic of npu_quant_matmul.

From ops-nn: the kernels of matmul/quant_batch_matmul_v3, quant_batch_matmul_v4_msd.h for int4
weights, and tests/assets/qbmmv3_kernel_golden.py for the fixpipe and the float forms.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from labkit.formats.records import Format
from labkit.formats.scales import e8m0_value, scale_value
from labkit.ops.core.chips import Chip, Habits
from labkit.ops.core.contract import product_shape
from labkit.ops.core.cube import SUM_ORDER, in_batch, in_tile, product, tile_shape
from labkit.ops.core.epilogue import (
    FIXPIPE_HABITS,
    TILING_ORDER,
    dequantize,
    fixpipe,
    fixpipe_freedom,
    fixpipe_offset,
)
from labkit.ops.core.operator import Evidence, Freedom, Roles, Run, Stages
from labkit.ops.core.tiling import Index, by_tiles, spans
from labkit.ops.core.vector import to_float
from labkit.ops.quant_matmul import contract
from labkit.ops.quant_matmul.arguments import Arguments


@dataclass(frozen=True, eq=False)
class QuantMatmul(Arguments):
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
        contract.check(self, chip)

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
        form, left = self.form, self.left.shape
        if form == "w4a8":
            kernel = self._w4a8
        elif form in ("block", "mx"):
            kernel = self._grouped
        else:
            kernel = self._plain
        tile = tile_shape(left[-1], integer=form in ("integer", "w4a8"))
        shape = product_shape(left, self.right.shape)
        return by_tiles(partial(kernel, habits=run.habits), shape, run.keep, tile)

    def _plain(self, index: Index, habits: Habits) -> Stages:
        total = product(self.left.rows(index), self.right.columns(index), habits)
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

    def _w4a8(self, index: Index, habits: Habits) -> Stages:
        """The cube unit multiplies int4 by int4, so x1 goes through it as two nibbles.

        Each half leaves through the fixpipe as float16. `offset` puts back the 8 taken from
        the low nibble to make it signed. The accumulator shown is the low nibbles'.
        """
        x, weight = self.left.rows(index), self.right.columns(index)
        token = self._token_scale(index)
        assert self.offset is not None and token is not None
        scales = torch.atleast_2d(scale_value(self.scale))[:, index[-1]]
        groups = spans(len(weight), len(weight) // len(scales))
        high_nibbles, low_nibbles = x >> 4, x & 0x0F
        nibbles = torch.cat([high_nibbles, low_nibbles - 8])
        parts = [product(nibbles[:, group], weight[group], habits) for group in groups]
        scaled = [
            fixpipe(part, torch.float16, habits, scale=scale)["y"]
            for part, scale in zip(parts, scales, strict=True)
        ]
        high, low = sum(scaled[1:], scaled[0]).float().chunk(2)
        sums = sum(parts[1:], parts[0])[len(x) :]
        value = high.mul_(16).add_(low).add_(self.offset[index[-1]]).mul_(token)
        y = to_float(value, self.out, replace(habits, saturates=False))
        return {"accumulator": sums, "scaled": value, "y": y}

    def _grouped(self, index: Index, habits: Habits) -> Stages:
        """Scales that change along K go into the operands, as in the vendor's MX reference."""
        assert self.pertoken_scale is not None
        x, weight = self.left.rows(index), self.right.columns(index).T
        batch, rows, columns = index[:-2], index[-2], index[-1]
        if self.form == "mx":
            x_bytes = in_batch(self.pertoken_scale.view(torch.uint8), batch, 3)[rows]
            weight_bytes = in_batch(self.scale.view(torch.uint8), batch, 3)[:, columns]
            depth, x_scale = 32, e8m0_value(x_bytes.flatten(1))
            weight_scale = e8m0_value(weight_bytes.transpose(0, 1).flatten(1))
        else:
            tall, wide, depth = self.group_sizes or ()
            x_scale = in_batch(self.pertoken_scale, batch)[_numbers(rows) // tall]
            weight_scale = in_batch(self.scale, batch).T[_numbers(columns) // wide]
        for values, scale in ((x, x_scale), (weight, weight_scale)):
            whole = x.shape[1] // depth
            values[:, : whole * depth].unflatten(1, (whole, depth)).mul_(scale[:, :whole, None])
            values[:, whole * depth :].mul_(scale[:, (x.shape[1] - 1) // depth, None])
        total = product(x, weight.T, habits)
        value = total if self.bias is None else total + in_tile(self.bias, index)
        return {"accumulator": total, "scaled": value, "y": to_float(value, self.out, habits)}


def _numbers(span: slice) -> Tensor:
    return torch.arange(span.start, span.stop)
