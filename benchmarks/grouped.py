"""A grouped matmul against the same work as one dense call for each expert."""

from collections.abc import Iterator

import torch

import labkit
from benchmarks.measure import Row, interleaved

EXPERTS, TOKENS, SIZE = 16, 32, 1024


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    npu = labkit.backend("A2")
    x = torch.randint(-128, 128, (EXPERTS * TOKENS, SIZE), dtype=torch.int8)
    weight = torch.randint(-128, 128, (EXPERTS, SIZE, SIZE), dtype=torch.int8)
    scale, token = torch.rand(EXPERTS, SIZE) / 1e4, torch.rand(len(x))

    def grouped() -> object:
        return npu.npu_grouped_matmul(
            [x],
            [weight],
            scale=[scale],
            per_token_scale=[token],
            group_list=torch.full((EXPERTS,), TOKENS),
            group_list_type=1,
            group_type=0,
            split_item=2,
            output_dtype=torch.float16,
        )

    def separate() -> object:
        experts = zip(x.split(TOKENS), weight, scale, token.split(TOKENS), strict=True)
        return [
            npu.npu_quant_matmul(*operands, pertoken_scale=part, output_dtype=torch.float16)
            for *operands, part in experts
        ]

    ours, theirs = interleaved(grouped, separate)
    work = f"`npu_grouped_matmul`, {EXPERTS} experts of {TOKENS}×{SIZE}×{SIZE}"
    beside = f"{EXPERTS} `npu_quant_matmul` calls, {theirs:.0f} ms"
    yield Row(work, f"{ours:.0f} ms", beside, ours / theirs, 1.5, at_least=False)
