"""Probes of the grouped matmul."""

from collections.abc import Iterator

import torch

from labkit.device.probes.core import Probe, probe, random_codes


def probes() -> Iterator[Probe]:
    yield probe(
        "order of the scales, with an empty group",
        "npu_grouped_matmul",
        [random_codes(32, 256)],
        [random_codes(3, 256, 64)],
        scale=[(torch.rand(3, 64) + 0.5) / 1000],
        per_token_scale=[torch.rand(32)],
        group_list=torch.tensor([12, 12, 32]),
        group_type=0,
        split_item=2,
        output_dtype=torch.float16,
    )
