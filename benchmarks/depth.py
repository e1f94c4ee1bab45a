"""Peak private memory of survey, tune and evaluate, at 4 and 40 blocks. Linux only."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import labkit
from benchmarks.measure import Row, in_child
from benchmarks.memory import resident_mib
from tests.support.exports import ascend
from tests.support.models import saved, tiny_model

BLOCKS, TOKENS, LIMIT_MB = (4, 40), 128, 300
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "head_dim": 64}


def write_models(folder: str, blocks: int) -> None:
    """A random bfloat16 Llama, and its W8A8_DYNAMIC export."""
    model = tiny_model(num_hidden_layers=blocks, initializer_range=0.02, **SIZES).bfloat16()
    source = saved(model, Path(folder, "float"))
    layers = {}
    for name, weight in model.state_dict().items():
        layer = name.removesuffix(".weight")
        layers[layer] = "FLOAT", {"weight": weight}
        if layer.endswith("_proj"):
            scale = weight.float().abs().amax(1, keepdim=True) / 127
            codes = (weight / scale).round().to(torch.int8)
            layers[layer] = "W8A8_DYNAMIC", {"weight": codes, "weight_scale": scale}
    ascend(Path(folder, "export"), layers, json.loads((source / "config.json").read_bytes()))


def peak_mb(job: str, folder: str) -> float:
    """Pages mapped from the weights' files are left out: the system drops them when it must."""
    source, export = Path(folder, "float"), Path(folder, "export")
    sizes = {"tokens": TOKENS, "calibration_tokens": TOKENS}
    jobs = {
        "survey": lambda: labkit.survey(source, **sizes),
        "tune": lambda: labkit.tune(source, max_kl=0.02, **sizes),
        "evaluate": lambda: labkit.evaluate(export, against=source, tokens=TOKENS),
    }
    peak = 0.0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(jobs[job])
        while not running.done():
            peak = max(peak, resident_mib("RssAnon"))
            time.sleep(0.005)
        running.result()
    return peak * 2**20 / 1e6


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as few, TemporaryDirectory() as many:
        for folder, blocks in zip((few, many), BLOCKS, strict=True):
            in_child(write_models, folder, blocks)
        for job in ("survey", "tune", "evaluate"):
            small, large = (in_child(peak_mb, job, folder) for folder in (few, many))
            work = f"Growth of `{job}` from 4 to 40 blocks"
            ours = f"{small:.0f} to {large:.0f} MB"
            yield Row(work, ours, f"{LIMIT_MB} MB", (large - small) / LIMIT_MB, 1, False)
