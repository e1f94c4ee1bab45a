"""npu_dequant_swiglu_quant: its contract and its model."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from torch import Tensor

from labkit.ascend.chips import Chip, Habits
from labkit.ascend.contract import absent, dtype_in, multiple_of, need, one_of, rank_in, shape_in
from labkit.ascend.dtypes import FLOAT4, FLOAT8, FORMATS, DType, type_name
from labkit.ascend.fixpipe import dequantize
from labkit.ascend.formats.records import HIF8, Format
from labkit.ascend.operator import Evidence, Freedom, Operator, Roles, Run, Stages
from labkit.ascend.vector import shift, to_codes, to_steps
from labkit.errors import NotModelledError
from labkit.extras.fused.groups import COUNTS, group_rows
from labkit.extras.fused.swiglu import EXP_ERROR, Gating, by_groups, quantize_tokens, swiglu

_STATIC, _DYNAMIC = 0, 1
_PLAIN, _INTERLEAVED, _CLAMPED = 0, 1, 2
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BUFFER_BYTES = 195_228  # what A2's tiling has for one row; it gives the documented 10496


@dataclass(frozen=True, eq=False)
class DequantSwigluQuant(Operator):
    """Dequantize x [..., 2H], apply SwiGLU and quantize; return (codes [..., H], scale [...]).

    quant_mode 1 multiplies by quant_scale and finds a scale for each row. Mode 0 divides by
    quant_scale and adds quant_offset. group_index holds each expert's count of rows. The chip
    leaves rows past the last group, and mode 0's scale, unwritten. The model gives zeros there.

    A2 ignores dst_type, round_mode and activate_dim. Without any of those three, torch_npu
    does not pass swiglu_mode on to 950.
    """

    x: Tensor
    _: KW_ONLY
    weight_scale: Tensor | None = None
    activation_scale: Tensor | None = None
    bias: Tensor | None = None
    quant_scale: Tensor | None = None
    quant_offset: Tensor | None = None
    group_index: Tensor | None = None
    activate_left: bool = False
    quant_mode: int = 0
    dst_type: DType | None = None
    round_mode: int | None = None
    activate_dim: int | None = None
    swiglu_mode: int = 0
    clamp_limit: float = 7.0
    glu_alpha: float = 1.702
    glu_bias: float = 1.0

    name = "npu_dequant_swiglu_quant"
    outputs = ("y", "scale")
    evidence = {"A2": Evidence.KERNEL, "950": Evidence.KERNEL}  # ops-nn: quant/dequant_swiglu_quant
    roles = Roles(
        rows=("x", "activation_scale"),
        scales=("weight_scale", "activation_scale", "quant_scale", "scale"),
        offsets=("quant_offset",),
        bias="bias",
        groups="group_index",
    )

    @property
    def format(self) -> Format:
        return FORMATS["int8" if self.dst_type is None else type_name(self.dst_type)]

    @property
    def experts(self) -> int:
        return 1 if self.group_index is None else len(self.group_index)

    @property
    def height(self) -> int:
        return self.x.shape[:-1].numel()

    def groups(self) -> list[tuple[int, slice]]:
        counts = [self.height] if self.group_index is None else self.group_index
        return group_rows(counts, COUNTS, self.height, "group_index")

    def gating(self, chip: Chip) -> Gating:
        # DequantSwigluQuantOpApi.cpp then calls the first aclnn version, which has no modes.
        dropped = chip.family == "950" and (
            self.dst_type is None and self.round_mode is None and self.activate_dim is None
        )
        if dropped or self.swiglu_mode == _PLAIN:
            return Gating(self.activate_left)
        interleaved = self.swiglu_mode == _INTERLEAVED
        constants = self.clamp_limit, self.glu_alpha, self.glu_bias
        return Gating(self.activate_left, interleaved, *constants)

    def check(self, chip: Chip) -> None:
        rank_in("x", self.x, 2, 8, no_rows=True)
        dtype_in("x", self.x, torch.int32, *chip.floats)
        one_of("quant_mode", self.quant_mode, [_STATIC, _DYNAMIC])
        one_of("swiglu_mode", self.swiglu_mode, [_PLAIN, _INTERLEAVED, _CLAMPED])
        limit = self.clamp_limit
        need(0 < limit < torch.inf, f"clamp_limit is {limit}, but must be positive and finite.")
        for name, value in (("glu_alpha", self.glu_alpha), ("glu_bias", self.glu_bias)):
            need(abs(value) < torch.inf, f"{name} is {value}, but must be finite.")
        if self.group_index is not None:
            dtype_in("group_index", self.group_index, torch.int64)
            if self.group_index.dim() == 2:
                raise NotModelledError("a group_index of pairs")
            rank_in("group_index", self.group_index, 1, 1)
        if chip.family == "950":
            self._check_950(chip)
        else:
            self._check_a2()
        multiple_of("the last size of x", self.x.shape[-1], 2)
        self._check_dequantization()
        self._check_quantization(chip)

    def check_values(self) -> None:
        self.groups()

    def _check_a2(self) -> None:
        if self.dst_type is not None and type_name(self.dst_type) != "int8":
            raise NotModelledError("a dst_type other than int8, which this chip ignores,")
        if self.group_index is None:
            dtype_in("quant_scale", self.quant_scale, torch.float32, when="without group_index")
            if self.swiglu_mode != _PLAIN:
                raise NotModelledError(
                    "swiglu_mode without group_index, which the published kernels never read,"
                )
            return
        dtype_in("x", self.x, torch.int32, torch.bfloat16, when="with group_index")
        width, static = self.x.shape[-1], self.quant_mode == _STATIC
        multiple_of("with group_index, the last size of x", width, 64)
        # CountMaxDim in dequant_swiglu_quant_tiling.cpp: bytes for each output column.
        cost = 37
        if self.bias is not None:
            cost += 8
        if self.swiglu_mode == _INTERLEAVED:
            cost += 5
        widest = _BUFFER_BYTES // (cost + 4 * static) // 32 * 64
        need(width <= widest, f"x has {width} columns, over this form's limit of {widest}.")
        if static:
            need(self.quant_scale is not None, "quant_mode 0 with group_index needs quant_scale.")
        else:
            absent("for quant_mode 1 with group_index", quant_offset=self.quant_offset)

    def _check_950(self, chip: Chip) -> None:
        kind = "int8" if self.dst_type is None else type_name(self.dst_type)
        one_of("dst_type", kind, ["int8", *FLOAT8, *FLOAT4])
        axis = -1 if self.activate_dim is None else self.activate_dim
        one_of("activate_dim", axis, range(-self.x.dim(), self.x.dim()))
        if kind in FLOAT4 or axis not in (-1, self.x.dim() - 1):
            raise NotModelledError("an FP4 dst_type, or an activate_dim before the last,")
        one_of(f"for {kind}, round_mode", self.round_mode or 0, [1 if self.format is HIF8 else 0])
        if self.gating(chip).limit is not None:
            one_of("swiglu_mode", self.swiglu_mode, [_PLAIN, _INTERLEAVED])

    def _check_dequantization(self) -> None:
        if self.x.is_floating_point():
            absent("for a float x", activation_scale=self.activation_scale, bias=self.bias)
            return
        need(self.weight_scale is not None, "an int32 x needs weight_scale. Pass it as float32.")
        dtype_in("weight_scale", self.weight_scale, torch.float32)
        dtype_in("activation_scale", self.activation_scale, torch.float32)
        dtype_in("bias", self.bias, torch.int32, *_FLOATS)
        shapes = self._shapes_by_expert(self.x.shape[-1])
        shape_in("weight_scale", self.weight_scale, *shapes)
        shape_in("bias", self.bias, *shapes)
        rows = self.x.shape[:-1]
        flat = [self.height], [self.height, 1]
        shape_in("activation_scale", self.activation_scale, rows, [*rows, 1], *flat)

    def _check_quantization(self, chip: Chip) -> None:
        scale, offset = self.quant_scale, self.quant_offset
        if scale is None:
            return
        dtype_in("quant_scale", scale, *_FLOATS)
        shapes = self._shapes_by_expert(self.x.shape[-1] // 2)
        if self.quant_mode == _STATIC or self.group_index is None:
            shapes.append([self.experts])
        shape_in("quant_scale", scale, *shapes)
        if self.quant_mode == _STATIC:
            given = offset is not None or chip.family == "950"
            need(given, "in quant_mode 0, quant_scale needs quant_offset. Pass zeros.")
            dtype_in("quant_offset", offset, scale.dtype, when="like quant_scale")
            shape_in("quant_offset", offset, scale.shape)

    def _shapes_by_expert(self, width: int) -> list[list[int]]:
        return [[self.experts, width], [width]] if self.experts == 1 else [[self.experts, width]]

    def habits(self, chip: Chip) -> Habits:
        if chip.family == "950":  # arch35/dequant_swiglu_quant.h
            return Habits(rounding=self.format.rounding)
        if self.quant_mode == _STATIC:
            single = self.quant_scale is None or self.quant_scale.numel() == self.experts
            return Habits(scaling="reciprocal" if single else "divide")
        if self.group_index is None:  # dequant_swiglu_quant_dynamic_base.hpp
            return Habits(scaling="reciprocal")
        return Habits(step_rule="reciprocal")  # dequant_swiglu_quant.h

    def freedoms(self, chip: Chip) -> list[Freedom]:
        return [EXP_ERROR]

    def code_formats(self) -> dict[str, Format]:
        return {"y": self.format}

    def model(self, run: Run) -> Stages:
        *leading, width = self.x.shape
        blank = {
            "y": torch.zeros(self.height, width // 2, dtype=self.format.storage),
            "scale": torch.zeros(self.height),
        }
        kernel = partial(self._rows, self.x.reshape(-1, width), run)
        stages = by_groups(kernel, self.groups(), width, blank, run.keep)
        return {name: stage.reshape(*leading, *stage.shape[1:]) for name, stage in stages.items()}

    def _rows(self, x: Tensor, run: Run, expert: int, rows: slice) -> Stages:
        def own(table: Tensor | None) -> Tensor | None:
            return None if table is None else table.reshape(self.experts, -1)[expert]

        habits, weight_scale = run.habits, own(self.weight_scale)
        if x.is_floating_point() or weight_scale is None:
            wide = x[rows].float()
        else:
            tokens = self.activation_scale
            wide = dequantize(
                x[rows],
                torch.float32,
                habits,
                scale=weight_scale,
                token_scale=None if tokens is None else tokens.reshape(-1, 1)[rows],
                bias=own(self.bias),
            )["scaled"]
        activation = swiglu(wide, self.gating(run.chip), habits)
        scale, offset = own(self.quant_scale), own(self.quant_offset)
        if self.quant_mode == _DYNAMIC:
            if scale is not None:
                activation = activation.map(scale.float().mul)
            return {"scaled": wide} | quantize_tokens(activation, self.format, habits)
        ratio = activation.values
        if scale is not None:
            if run.chip.family == "A2" and self.group_index is not None and len(scale) == 1:
                scale = scale.masked_fill(scale == 0, 1)  # CopyInQuantScale does so
            ratio = to_steps(ratio, scale.float(), habits)
            ratio = ratio if offset is None else shift(ratio, offset.float(), habits)
        codes = to_codes(ratio, self.format, habits)
        return {"scaled": wide, "activated": activation.values, "ratio": ratio, "y": codes}


OPERATOR = DequantSwigluQuant
