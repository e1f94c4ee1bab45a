"""labkit's calls for routed experts and dense W4A8, against the server's on the virtual NPU."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch

from tests.server.loading import ROOT
from tests.support.exports import compressed, named
from tests.support.faulty_exports import Export

EXPERTS = r"\.experts\."


def routed(tag, dtype="bfloat16"):
    return Export("qwen3_moe", "FLOAT", dtype).quantize(EXPERTS, tag)


def random_experts(tag, parts):
    """Experts whose tensors `parts` draws. Each layer is 128 x 128."""
    export = routed("FLOAT")
    for name in [name for name in export.floats if re.search(EXPERTS, name)]:
        tensors = named(name.removesuffix(".weight"), parts())
        export.tensors |= tensors
        export.description |= dict.fromkeys(tensors, tag)
    return export


def fp8():
    codes, scale = torch.randn(128, 128).to(torch.float8_e4m3fn), torch.rand(128, 1) / 8
    return {"weight": codes, "weight_scale": scale, "weight_offset": scale * 0}


def mxfp4():
    codes, exponents = torch.randint(256, (128, 64)), torch.randint(120, 124, (128, 4))
    return {"weight": codes.byte(), "weight_scale": exponents.byte()}


def packed_int4():
    return {
        "weight_packed": torch.randint(-(2**31), 2**31, (128, 16)).int(),
        "weight_scale": torch.rand(128, 4).bfloat16() / 32,
        "weight_shape": torch.tensor([128, 128]),
    }


def write_w4a16(folder):
    export = random_experts("W4A16", packed_int4).remove(r"\.experts\..*\.weight$")
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
    ignore = ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"]
    config = compressed(folder, export.tensors, weights, ignore=ignore) / "config.json"
    config.write_text(json.dumps(export.config | json.loads(config.read_text())))
    return folder


WRITERS = {
    "A2": {
        "w8a8": lambda folder: routed("W8A8_DYNAMIC").write(folder),
        "w4a8": lambda folder: routed("W4A8_DYNAMIC").write(folder),
        "dense w4a8": lambda folder: Export(tag="W4A8_DYNAMIC").write(folder),
        "w4a16": write_w4a16,
    },
    "950": {
        "fp8": lambda folder: random_experts("W8A8FP8_DYNAMIC", fp8).write(folder),
        "mxfp8": lambda folder: routed("W8A8_MXFP8").write(folder),
        "mxfp4": lambda folder: random_experts("W4A4_MXFP4", mxfp4).write(folder),
    },
    "310P": {"w8a8": lambda folder: routed("W8A8_DYNAMIC", "float16").write(folder)},
}


@pytest.mark.parametrize("chip", WRITERS)
def test_the_chain_gives_the_servers_bits(chip, tmp_path):
    folders = [write(tmp_path / name) for name, write in WRITERS[chip].items()]
    python = Path(os.environ["LABKIT_SERVER"], "bin", "python").absolute()
    command = [python, "-m", "tests.server.mlp", chip, *folders]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(answers) == len(folders), done.stderr[-3000:]
    assert not (errors := [a["error"] for a in answers if "error" in a]), "\n".join(errors)
    assert [answer["differ"] for answer in answers] == [0] * len(folders)
    assert all(answer["values"] > 4000 for answer in answers)  # of 36 x 128, that are not zero
