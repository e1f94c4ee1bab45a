"""The grouped matmul, in NumPy."""

import numpy as np
import torch

from tests.support.kernels.core import Case, f32, half, kernel, size


@kernel("truncation")
def grouped_w8a8(random):
    counts = np.array([size(random), 0, size(random)])
    m, k, n = counts.sum(), size(random), size(random)
    x, weight = (random.integers(-128, 128, s).astype(np.int8) for s in ((m, k), (3, k, n)))
    scale, token = (random.uniform(0.01, 0.1, s).astype(f32) for s in ((3, n), m))
    expert = np.repeat(np.arange(3), counts)

    def run(fault):
        total = np.einsum("mk,mkn->mn", x.astype(int), weight[expert].astype(int))
        return half(total.astype(f32) * scale[expert] * token[:, None], fault)

    options = {
        "scale": [torch.from_numpy(scale)],
        "per_token_scale": [torch.from_numpy(token)],
        "group_list": counts,
        "group_list_type": 1,
        "group_type": 0,
        "split_item": 2,
        "output_dtype": torch.float16,
    }
    operands = [torch.from_numpy(x)], [torch.from_numpy(weight)]
    return Case("npu_grouped_matmul", operands, run, options)
