"""The audit's time grows in step with the number of tensors in a shard."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

import labkit
from benchmarks.measure import Row, interleaved


def write_export(folder: Path, count: int) -> None:
    """`count` tensors in one shard, as small W8A8_DYNAMIC layers."""
    tensors = {}
    for index in range(count // 2):
        layer = f"model.layers.{index // 100}.mlp.experts.{index % 100}.down_proj"
        tensors[f"{layer}.weight"] = torch.ones(16, 32, dtype=torch.int8)
        tensors[f"{layer}.weight_scale"] = torch.ones(16, 1)
    folder.mkdir()
    save_file(tensors, folder / "quant_model_weights.safetensors")
    description = dict.fromkeys(tensors, "W8A8_DYNAMIC")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        small, large = Path(root, "small"), Path(root, "large")
        write_export(small, 2_000)
        write_export(large, 20_000)
        small_ms, large_ms = interleaved(
            lambda: labkit.audit(small), lambda: labkit.audit(large), rounds=3
        )
    yield Row(
        "Audit of 20,000 tensors in one shard",
        f"{large_ms:.0f} ms",
        f"2,000 tensors, {small_ms:.0f} ms",
        large_ms / small_ms,
        15,
        at_least=False,
    )
