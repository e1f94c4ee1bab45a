"""Whole commands under torchrun, start-up included: two ranks of one thread against one."""

import json
import math
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks.measure import Row, in_child
from tests.support.exports import export_of
from tests.support.models import saved, tiny_model
from tests.support.torchrun import torchrun

MODEL, TARGET = "HuggingFaceTB/SmolLM2-135M", 1.6
EXPERTS = {"hidden_size": 512, "moe_intermediate_size": 512, "num_experts": 32, "head_dim": 64}


def write_models(folder: str) -> None:
    """Write SmolLM2-135M as W8A8_DYNAMIC, and a random MoE of 50M weights."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    export_of(model.float(), Path(folder, "export"))
    moe = tiny_model("qwen3_moe", initializer_range=0.02, **EXPERTS)
    saved(moe.bfloat16(), Path(folder, "moe"))


def seconds_and_kl(count: int, *words: object) -> tuple[float, float]:
    """Run a command on so many ranks."""
    launch = torchrun(count, "-m", "labkit", *words, "--json")
    launch["env"]["LABKIT_TOOLS"] = os.devnull  # the exporter's rotation is not shared
    start = time.perf_counter()
    done = subprocess.run(**launch)
    if not done.stdout:  # a verdict alone may fail the job
        raise RuntimeError(done.stderr)
    return time.perf_counter() - start, json.loads(done.stdout)["kl"]


def rows() -> Iterator[Row]:
    with TemporaryDirectory() as folder:
        in_child(write_models, folder)
        export, moe, plan = (Path(folder, name) for name in ("export", "moe", "plan.yaml"))
        tuning = "--max-kl", 0.02, "--out", plan
        one_window = "--tokens", 128, "--calibration-tokens", 128
        commands = {
            "`survey` of SmolLM2-135M": ("survey", MODEL),
            "`evaluate` of it": ("evaluate", export, "--against", MODEL),
            "`tune` of it": ("tune", MODEL, *tuning),
            "`tune` of 64 experts, on one window": ("tune", moe, *tuning, *one_window),
        }
        for work, words in commands.items():
            (one, alone), (two, shared) = (seconds_and_kl(count, *words) for count in (1, 2))
            if not math.isclose(alone, shared, rel_tol=1e-6):
                raise RuntimeError(f"{work}: the KL is {alone} on one rank, and {shared} on two.")
            yield Row(f"{work}, two ranks", f"{two:.0f} s", f"one, {one:.0f} s", one / two, TARGET)
