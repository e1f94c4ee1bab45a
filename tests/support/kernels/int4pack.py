"""The weight packer, in NumPy."""

import numpy as np

from tests.support.kernels.core import Case, kernel, nibbles, size


@kernel("nibble-order", "int4-offset")
def int4pack(random):
    weight = random.integers(-8, 8, (size(random), size(random, 32))).astype(np.int32)
    return Case("npu_convert_weight_to_int4pack", (weight,), lambda fault: nibbles(weight, fault))
