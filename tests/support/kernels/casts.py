"""The two casts, in NumPy."""

import torch

from tests.support.kernels.core import ROUNDING, Case, activations, f32, half, kernel, size


@kernel(*ROUNDING)
def dtype_cast(random):
    # Twelve bits of mantissa, so that float16 meets ties.
    x = (random.integers(4096, 8192, (size(random), size(random))) / 64).astype(f32)
    return Case("npu_dtype_cast", (x, torch.float16), lambda fault: half(x, fault))


@kernel()
def format_cast(random):
    x = activations(random)
    return Case("npu_format_cast", (x, 29), lambda fault: x)
