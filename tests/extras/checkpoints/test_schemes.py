"""A stored layer of every scheme, packed by hand, against plain arithmetic.

The codes, scales and activations are chosen so that no quantizer has anything to round.
"""

import re

import pytest
import torch

import labkit
from labkit.errors import ContractError, LabError, NotModelledError
from tests.support.exports import PER_TOKEN, STATIC, ascend, compressed, errors, named, write
from tests.support.needs import ROOT

N, K, FP8 = 16, 64, torch.float8_e4m3fn
SEEDED = torch.Generator().manual_seed(0)
CODES = torch.randint(-7, 8, (N, K), generator=SEEDED)
FP4_BITS = torch.randint(0, 16, (N, K), generator=SEEDED)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[FP4_BITS % 8] * (1 - FP4_BITS // 8 * 2)
SCALE = torch.tensor([[0.25], [0.5]]).repeat(N // 2, 1)
EXPONENTS = torch.randint(-3, 1, (N, 2), generator=SEEDED)
BY_32 = (2.0**EXPONENTS).repeat_interleave(32, 1)


def activations(peak):
    """Small whole numbers, and in each block of 32 a peak that makes the scale 1."""
    x = torch.randint(-3, 4, (3, K)).float()
    x[:, ::32] = peak
    return x


def static_parts(half=False):
    deq_scale = 0.5 * SCALE[:, 0]
    return {
        "weight": CODES.char(),
        "input_scale": torch.tensor([0.5]),
        "input_offset": torch.tensor([10.0]),
        "deq_scale": deq_scale.view(torch.int32).long() if half else deq_scale,
        "quant_bias": (-10 * CODES.sum(1)).int(),
    }


def scaled(weight, scale=SCALE):
    return {"weight": weight, "weight_scale": scale}


REAL, MX_SCALE = CODES * SCALE, (EXPONENTS + 127).byte()
NO_OFFSET, SCALE_BIAS = {"weight_offset": 0 * SCALE}, {"scale_bias": 8 * REAL.sum(1, keepdim=True)}
ALONG_N = (CODES[0::2] % 16 + CODES[1::2] % 16 * 16).byte().view(torch.int8)
ALONG_K = (FP4_BITS[:, 0::2] + FP4_BITS[:, 1::2] * 16).byte()
# tag: the stored tensors, the real weight, x's peak, and what `served` raises
ASCEND = {
    "W8A8": (static_parts(), REAL, 7, None),
    "W8A8S": (static_parts(half=True), REAL, 7, None),
    "W8A8_MIX": (static_parts() | {"weight_scale": SCALE}, REAL, 127, None),
    "W8A8_DYNAMIC": (scaled(CODES.char()), REAL, 127, None),
    "W8A16": (scaled(CODES.char()) | NO_OFFSET, REAL, 7, None),
    "W4A8_DYNAMIC": (scaled(ALONG_N) | NO_OFFSET | SCALE_BIAS, REAL, 127, None),
    "W4A4_DYNAMIC": (scaled(CODES.char()), REAL, 7, None),
    "W8A8FP8_DYNAMIC": (scaled(CODES.to(FP8)), REAL, 448, None),
    "WFP8AFP8_DYNAMIC": (scaled(CODES.to(FP8)), REAL, 448, ContractError),
    "W8A8_MXFP8": (scaled(CODES.to(FP8), MX_SCALE), CODES * BY_32, 256, None),
    "W4A4_MXFP4": (scaled(ALONG_K, MX_SCALE), FP4_VALUES * BY_32, 4, None),
    "W4A8_MXFP": (scaled(ALONG_K, MX_SCALE), FP4_VALUES * BY_32, 256, NotModelledError),
}


def check(folder, x, expected, refusal, meant_x=None):
    layer = labkit.open_checkpoint(folder).layer("p")
    assert layer.shape == (expected.shape[1], x.shape[1])
    assert torch.equal(layer(x if meant_x is None else meant_x), expected)
    assert bool(errors(folder)) == (refusal is ContractError)
    if refusal:
        with pytest.raises(refusal):
            layer.served(x)
    else:  # to within the cast of the output
        torch.testing.assert_close(layer.served(x), expected, rtol=2**-8, atol=0)


def test_the_table_has_every_tag_in_the_manual():
    manual = (ROOT / "docs" / "extras" / "checkpoints.md").read_text(encoding="utf-8")
    row = next(line for line in manual.splitlines() if line.startswith("| msModelSlim"))
    assert set(re.findall(r"`(W\w+)`", row)) == set(ASCEND)


@pytest.mark.parametrize("tag", ASCEND)
def test_ascend_layers(tmp_path, tag):
    parts, weight, peak, refusal = ASCEND[tag]
    config = {"dtype": "float16"} if tag == "W8A8S" else {}
    folder, x = ascend(tmp_path, {"p": (tag, parts)}, config), activations(peak)
    assert labkit.open_checkpoint(folder).layers == {"p": tag}
    if tag == "W8A8_MIX":  # it is meant as static, which clips the peak: (127 - 10) * 0.5
        layer = labkit.open_checkpoint(folder).layer("p")
        assert torch.equal(layer(x), x.clamp(max=58.5) @ weight.T)
        torch.testing.assert_close(layer.served(x), x @ weight.T, rtol=2**-8, atol=0)
    else:
        check(folder, x, x @ weight.T, refusal)


def test_the_worked_static_case_adds_its_bias_once(tmp_path):
    parts = {
        "weight": torch.tensor([[1, 2, 3, 4], [-1, 0, 1, 2]]).char(),
        "input_scale": torch.tensor([0.5]),
        "input_offset": torch.tensor([10.0]),
        "deq_scale": torch.full((2,), 0.125),
        "quant_bias": torch.tensor([-96, -28]).int(),
        "bias": torch.tensor([0.5, -1]),
    }
    folder = ascend(tmp_path, {"p": ("W8A8", parts)})
    check(folder, torch.tensor([[1, 2, -1, 0.5]]), torch.tensor([[1.5, -1.25]]), None)


def test_the_server_adds_the_offset_that_the_file_subtracts(tmp_path):
    parts = scaled(torch.tensor([[10]]).char(), torch.ones(1, 1))
    parts["weight_offset"] = torch.full((1, 1), 3.0)
    layer = labkit.open_checkpoint(ascend(tmp_path, {"p": ("W8A16", parts)})).layer("p")
    assert (layer([[1.0]]).item(), layer.served([[1.0]], chip="A2").item()) == (7, 13)


NIBBLES = ((CODES + 8).unflatten(1, (-1, 8)) * 16 ** torch.arange(8)).sum(-1).int()
INT8_PARTS, HALF = scaled(CODES.char()), {"input_scale": torch.tensor([0.5])}
# the tag, the stored tensors, the config's weights and inputs, the real weight, and the refusal
COMPRESSED = [
    ("W8A8 static", INT8_PARTS | HALF, {}, STATIC, REAL, None),
    (
        "W8A8 static",
        INT8_PARTS | HALF | {"input_zero_point": torch.tensor([10]).char()},
        {}, STATIC | {"symmetric": False}, REAL, ContractError,
    ),
    (
        "W8A8 static", scaled(CODES.char(), torch.tensor([0.25])) | HALF,
        {"strategy": "tensor"}, STATIC, CODES * 0.25, ContractError,
    ),
    ("W8A16", INT8_PARTS, {}, None, REAL, ContractError),
    (
        "W8A16", INT8_PARTS | {"weight_zero_point": torch.full((N, 1), 3).char()},
        {"symmetric": False}, None, (CODES - 3) * SCALE, ContractError,
    ),
    (
        "W4A16", {"weight_packed": NIBBLES, "weight_scale": 2.0**EXPONENTS},
        {"num_bits": 4, "strategy": "group", "group_size": 32}, None, CODES * BY_32, ContractError,
    ),
    (
        "W8A8 dynamic (float, channel)", scaled(CODES.to(FP8)),
        {"type": "float"}, PER_TOKEN | {"type": "float"}, REAL, None,
    ),
]  # fmt: skip


@pytest.mark.parametrize(("tag", "parts", "weights", "inputs", "weight", "refusal"), COMPRESSED)
def test_compressed_layers(tmp_path, tag, parts, weights, inputs, weight, refusal):
    folder = compressed(tmp_path, named("p", parts), weights, inputs)
    x = activations(448 if "float" in tag else 7)
    assert labkit.open_checkpoint(folder).layers == {"p": tag}
    check(folder, x, x @ weight.T, refusal)


@pytest.mark.parametrize(("bits", "refusal"), [(8, None), (4, ContractError)])
def test_compressed_tokens_are_meant_to_peak_at_127_and_a_half(tmp_path, bits, refusal):
    folder = compressed(tmp_path, named("p", INT8_PARTS), {"num_bits": bits}, PER_TOKEN)
    x = activations(127)
    check(folder, x, x @ REAL.T, refusal, meant_x=x.where(x < 127, 127.5))


@pytest.mark.parametrize("model_type", ["other", "deepseek_v4"])
def test_fp8_in_blocks_of_128(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)  # this is no whole model
    codes, scale = torch.randint(-7, 8, (256, 256)), torch.tensor([[1, 2], [0.5, 0.25]])
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tensors = {"p.weight": codes.to(FP8), "p.weight_scale_inv": scale}
    folder = write(tmp_path, tensors, {"quantization_config": declared, "model_type": model_type})
    x = activations(448).repeat(1, 4)
    check(folder, x, x @ (codes * scale.kron(torch.ones(128, 128))).T, None)


@pytest.mark.parametrize(("model_type", "served"), [("other", 384), ("deepseek_v4", 256)])
def test_only_deepseek_v4_cuts_a_blocks_scale_to_its_exponent(tmp_path, model_type, served):
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    parts = {"weight": torch.ones(128, 128).to(FP8), "weight_scale_inv": torch.tensor([[3.0]])}
    config = {"quantization_config": declared, "model_type": model_type}
    layer = labkit.open_checkpoint(write(tmp_path, named("p", parts), config)).layer("p")
    assert layer.served(torch.ones(1, 128)).tolist() == [[served] * 128]


def test_w8a8_mix_takes_its_scale_from_deq_scale_and_so_runs_in_float16(tmp_path):
    parts = static_parts(half=True) | {"weight_scale": 5 * SCALE}
    folder, x = ascend(tmp_path, {"p": ("W8A8_MIX", parts)}, {"dtype": "float16"}), activations(127)
    served = labkit.open_checkpoint(folder).layer("p").served(x)
    torch.testing.assert_close(served, x @ REAL.T, rtol=2**-10, atol=0)


def test_a_float_layer_runs_as_meant_only(tmp_path):
    parts = {"weight": torch.tensor([[1.0, 2]]), "bias": torch.tensor([0.5])}
    layer = labkit.open_checkpoint(ascend(tmp_path, {"p": ("FLOAT", parts)})).layer("p")
    assert layer([[3.0, 4]]).item() == 11.5
    with pytest.raises(LabError, match="stored in float"):
        layer.served([[3.0, 4]])
