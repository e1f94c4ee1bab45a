"""Probes of the weight packer."""

from collections.abc import Iterator

import torch

from labkit.extras.kernels.probes.core import Probe, probe


def probes() -> Iterator[Probe]:
    weight = torch.randint(-8, 8, (16, 64), dtype=torch.int32)
    yield probe("order of the nibbles", "npu_convert_weight_to_int4pack", weight)
