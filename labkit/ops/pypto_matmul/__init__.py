"""pypto.matmul with bias, ReLU and scales: its tile rules, model and kernel."""

from labkit.ops.pypto_matmul.operator import PyptoMatmul

OPERATOR = PyptoMatmul
