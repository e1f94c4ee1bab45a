"""Probes of the grouped matmul."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.dtypes import FLOAT8_E8M0
from labkit.ascend.formats.scales import pack_word
from labkit.extras.kernels.probes.core import Probe, probe, random_codes

_COUNTS = [12, 0, 20]
_E, _M = len(_COUNTS), sum(_COUNTS)


def probes() -> Iterator[Probe]:
    yield _grouped(
        "float16, with an empty group", torch.randn(_M, 64).half(), torch.randn(_E, 64, 32).half()
    )
    yield _grouped(
        "order of the scales, with an empty group",
        random_codes(_M, 256),
        random_codes(_E, 256, 64),
        scale=[(torch.rand(_E, 64) + 0.5) / 1000],
        per_token_scale=[torch.rand(_M)],
        output_dtype=torch.float16,
    )
    yield _w4a8("W4A8 by group sums in float16", groups=2, n=64)
    yield _w4a8("W4A8 with few rows goes through as nibbles", groups=1, n=64)
    yield _w4a8("W4A8 with many rows floors the scale to bfloat16", groups=1, n=32)
    for question, n in (("int8 weights are rounded to float16", 64), ("x as two int8 terms", 1024)):
        yield _grouped(
            question,
            torch.randn(_M, 128).half(),
            random_codes(_E, 128, n),
            antiquant_scale=[(torch.rand(_E, n) / 100).half()],
            antiquant_offset=[torch.randn(_E, n).half()],
        )
    yield _grouped(
        "MXFP8",
        torch.randn(_M, 128).to(torch.float8_e4m3fn),
        torch.randn(_E, 128, 32).to(torch.float8_e4m3fn),
        scale=[torch.randint(124, 130, (_E, 2, 32, 2), dtype=torch.uint8)],
        per_token_scale=[torch.randint(124, 130, (_M, 2, 2), dtype=torch.uint8)],
        scale_dtype=FLOAT8_E8M0,
        per_token_scale_dtype=FLOAT8_E8M0,
        output_dtype=torch.bfloat16,
    )


def _w4a8(question: str, groups: int, n: int) -> Probe:
    return _grouped(
        question,
        random_codes(_M, 512),
        random_codes(_E, 512, n // 2).view(torch.int32),
        scale=[pack_word((torch.rand(_E, groups, n) + 0.5) / 100)],
        bias=[torch.randn(_E, n)],
        per_token_scale=[torch.rand(_M)],
        output_dtype=torch.bfloat16,
    )


def _grouped(question: str, x: Tensor, weight: Tensor, **options: Any) -> Probe:
    return probe(
        question,
        "npu_grouped_matmul",
        [x],
        [weight],
        group_list=torch.tensor(_COUNTS),
        group_list_type=1,
        group_type=0,
        split_item=2,
        **options,
    )
