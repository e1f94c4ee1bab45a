"""The arguments of npu_grouped_matmul_swiglu_quant_v2, and how its operands are stored."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.formats.records import INT4, Format
from labkit.ops.core.cube import Matrix
from labkit.ops.core.dtypes import FORMATS, TORCH_INT8, DType, type_name
from labkit.ops.core.groups import group_rows
from labkit.ops.core.layouts import NZ, format_of
from labkit.ops.core.operator import Operator

MX = 2  # as dequant_mode or quant_mode
TILE_ROWS, TILE_BYTES = 16, 32  # of NZ


@dataclass(frozen=True, eq=False)
class Arguments(Operator):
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
    def left(self) -> Matrix:
        return Matrix(self.x.contiguous(), _format(self.x_kind))

    @property
    def weight_format(self) -> Format:
        return _format(self.weight_kind)

    @property
    def columns(self) -> int:
        """N, which the chip takes from the scales."""
        return self.weight_scale[0].shape[-2 if self.is_mx else -1]

    def groups(self) -> list[tuple[int, slice]]:
        return group_rows(self.group_list, self.group_list_type or 0, len(self.x))

    def right(self, expert: int) -> Matrix:
        """An expert's weight as [K, N]."""
        if self.weight[0].dim() == 2:
            return Matrix(self.weight[expert], self.weight_format)
        weight = self.weight[0][expert]
        if weight.dim() == 4:
            depth = weight.shape[1] * TILE_ROWS
            # A view of a cast weight is only tagged here, so its values still lie row by row.
            # Without the tag, the caller has laid out the tiles.
            if format_of(weight) != NZ:
                weight = weight.permute(1, 2, 0, 3)
            weight = weight.reshape(depth, -1)
        return Matrix(weight, self.weight_format)

    def scale_of(self, expert: int) -> Tensor:
        listed = self.weight[0].dim() == 2
        return self.weight_scale[expert] if listed else self.weight_scale[0][expert]


def _format(kind: str) -> Format:
    return INT4 if kind == "int32" else FORMATS[kind]
