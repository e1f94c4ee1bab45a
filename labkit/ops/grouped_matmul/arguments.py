"""The arguments of npu_grouped_matmul, and each expert's share of them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from labkit.ops.core.contract import one_of
from labkit.ops.core.dtypes import DType, type_name
from labkit.ops.core.groups import TOTALS, group_rows
from labkit.ops.core.operator import Operator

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

    def each(self, tensors: Sequence[Tensor] | None) -> list[Tensor]:
        """A weight, bias or scale, expert by expert."""
        if not tensors:
            return []
        return list(tensors[0]) if self.stacked else list(tensors)

    def groups(self) -> list[tuple[int, Tensor, slice]]:
        """Each expert with its input, and where that lies among the rows of all of x."""
        if len(self.x) == 1 and self.group_list is not None:
            # The overload for a list of ints does not pass group_list_type on.
            kind = self.group_list_type if isinstance(self.group_list, Tensor) else TOTALS
            found = group_rows(self.group_list, kind or TOTALS, len(self.x[0]))
            return [(expert, self.x[0][rows], rows) for expert, rows in found]
        groups, start = [], 0
        for expert, x in enumerate(self.x):
            flat = x.flatten(0, -2)
            if len(flat):
                groups.append((expert, flat, slice(start, start + len(flat))))
            start += len(flat)
        return groups
