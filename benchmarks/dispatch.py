"""A Qwen3's forward pass on the virtual NPU, against the same pass on the CPU."""

import copy
from collections.abc import Iterator

import torch

import labkit
from benchmarks.measure import Row, in_child, interleaved

# Hidden size, tokens. The smaller the work of one operation, the more its dispatch weighs.
SIZES = ((1024, 128), (1024, 1), (256, 32), (64, 16))
BLOCKS = 4


def forward_ms() -> list[list[float]]:
    """Time each size on the virtual NPU and on the CPU. It needs a process of its own."""
    labkit.emulate("A2")
    torch.set_num_threads(1)
    return [_forward_ms(hidden, tokens) for hidden, tokens in SIZES]


def _forward_ms(hidden: int, tokens: int) -> list[float]:
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=1024,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=BLOCKS,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=hidden // 8,
    )
    model, ids = Qwen3ForCausalLM(config).eval(), torch.randint(1024, (1, tokens))
    moved, moved_ids = copy.deepcopy(model).to("npu"), ids.to("npu")
    with torch.no_grad():
        return interleaved(lambda: moved(moved_ids), lambda: model(ids), rounds=15)


def rows() -> Iterator[Row]:
    for (hidden, tokens), (npu, cpu) in zip(SIZES, in_child(forward_ms), strict=True):
        work = f"Qwen3 on the virtual NPU, {BLOCKS} blocks of width {hidden}, {tokens} tokens"
        yield Row(work, f"{npu:.1f} ms", f"the CPU, {cpu:.1f} ms", npu / cpu, 3, at_least=False)
