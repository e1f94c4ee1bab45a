"""The arguments of npu_grouped_matmul, and the form of the operator that they select."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from labkit.ascend.contract import one_of
from labkit.ascend.cube import Matrix
from labkit.ascend.dtypes import DType, type_name
from labkit.ascend.formats.records import INT4, INT8
from labkit.ascend.operator import Operator
from labkit.ascend.ops.quant_matmul import is_e8m0, operand
from labkit.extras.fused.groups import TOTALS

Form = Literal["float", "w8a8", "w4a8", "w4a4", "weight-only", "float8", "mx"]
NO_GROUPS, ALONG_M, ALONG_K = -1, 0, 2  # the values of group_type
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_OUTPUTS = ("int8", "int32", "float16", "bfloat16", "float32")


@dataclass(frozen=True, eq=False)
class Arguments(Operator):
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

    def left(self, x: Tensor) -> Matrix:
        return _matrix("x", x, self.x_dtype)

    def right(self, weight: Tensor) -> Matrix:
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
        """A weight, bias or scale, expert by expert."""
        if not tensors:
            return []
        return list(tensors[0]) if self.stacked else list(tensors)


def _matrix(name: str, tensor: Tensor, declared: DType | None) -> Matrix:
    plain = declared is None or type_name(declared) == type_name(tensor.dtype)
    return Matrix(tensor) if plain and tensor.dtype in _FLOATS else operand(name, tensor, declared)
