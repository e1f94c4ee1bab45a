"""Probes of the operators that end in SwiGLU and a quantizer."""

from collections.abc import Iterator

import torch

from labkit.extras.kernels.probes.core import Probe, probe, random_codes


def probes() -> Iterator[Probe]:
    sums = torch.randint(-20000, 20000, (32, 256), dtype=torch.int32)
    scales, tokens = (torch.rand(3, 256) + 0.5) / 10000, torch.rand(32) + 0.5
    dynamic = {"activation_scale": tokens, "activate_left": True, "quant_mode": 1}
    name = "npu_dequant_swiglu_quant"
    yield probe("the error of exp", name, sums, weight_scale=scales[0], **dynamic)
    counts = torch.tensor([12, 0, 20])
    yield probe("an empty group", name, sums, weight_scale=scales, group_index=counts, **dynamic)

    # Tiles laid out by hand need no format cast on the device.
    x, tiles, ends = random_codes(32, 64), random_codes(3, 8, 4, 16, 32), counts.cumsum(0)
    name = "npu_grouped_matmul_swiglu_quant"
    yield probe("NZ tiles, and rounding through float16", name, x, tiles, ends, scales, tokens)
    yield probe("NZ tiles, and rounding once", f"{name}_v2", x, [tiles], [scales], tokens, ends)
