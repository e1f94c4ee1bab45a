"""npu_grouped_matmul: one matmul for each expert."""

from labkit.ops.grouped_matmul.operator import GroupedMatmul

OPERATOR = GroupedMatmul
