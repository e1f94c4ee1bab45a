"""npu_quant_matmul, which is several kernels behind one name."""

from labkit.ops.quant_matmul.operator import QuantMatmul

OPERATOR = QuantMatmul
