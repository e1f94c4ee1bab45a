"""npu_grouped_matmul_swiglu_quant_v2: each expert's first matmul, SwiGLU and a quantizer."""

from labkit.ops.grouped_matmul_swiglu_quant_v2.operator import GroupedMatmulSwigluQuantV2

OPERATOR = GroupedMatmulSwigluQuantV2
