"""The values that Ascend's documentation prints from real devices, and PyPTO's own cases."""

import json

import pytest
import torch

from tests.support.needs import reference


def printed(name):
    return json.loads(reference(f"printed/{name}.json").read_text())


def argument(value):
    if isinstance(value, dict):
        return torch.tensor(value["data"], dtype=getattr(torch, value["dtype"])).reshape(
            value["shape"]
        )
    return getattr(torch, value.removeprefix("torch.")) if isinstance(value, str) else value


@pytest.mark.parametrize("number", range(6))
def test_quantizers_give_the_printed_outputs(a2, number):
    case = printed("vectors_quantizers")[number]
    options = {name: argument(value) for name, value in case["kwargs"].items()}
    found = getattr(a2, case["op"])(*map(argument, case["args"]), **options)
    for ours, theirs in zip(
        found if isinstance(found, tuple) else [found], case["expected"], strict=True
    ):
        torch.testing.assert_close(ours, argument(theirs), rtol=0, atol=5e-5)


def test_printed_words_are_packed_again_from_their_fields(a2):
    words = argument(printed("outputs_only_matmuls")[0]["printed"])
    offset = ((words >> 37 & 0x1FF) ^ 0x100) - 0x100
    scale = words.int().view(torch.float32)
    assert a2.npu_trans_quant_param(scale * (1 - 2**-13), offset + 0.3, 1).equal(words)


def test_printed_fp16_outputs_come_from_whole_sums_and_one_scale(a2):
    y, scale = argument(printed("outputs_only_matmuls")[1]["printed"]).flatten(), -1699 / 2048
    zeros = torch.zeros(16, 36, dtype=torch.int8)
    sums = (y.double() / scale).round().int()
    found = a2.npu_quant_matmul(
        zeros[:1, :16], zeros, torch.tensor([scale]), bias=sums, output_dtype=torch.half
    )
    assert found[0].equal(y)


@pytest.mark.parametrize("number", range(4))
def test_pypto_cases(a2, number):
    case = printed("fixpipe_cases")["cases"][number]

    def draw(spec):
        dtype = getattr(torch, spec["dtype"])
        values = (
            torch.randint(-5, 6, spec["shape"])
            if dtype == torch.int8
            else torch.rand(spec["shape"])
        )
        return values.to(dtype)

    a, b, bias = draw(case["a"]), draw(case["b"]), case["bias"] and draw(case["bias"])
    expected = a.double() @ (b.mT if case["b"]["transposed"] else b).double()
    expected = expected if bias is None else expected + bias
    expected, scale = expected.relu() if case["relu"] else expected, case["scale"]
    if case["scale_tensor"]:
        real = draw(case["scale_tensor"]).half().float()
        expected, scale = (
            expected * real,
            a2.npu_trans_quant_param(real.flatten()).reshape(real.shape),
        )
    elif scale:
        expected = expected * scale
    out = getattr(torch, case["out"]["dtype"])
    options = {"bias": bias, "scale": scale, "relu": case["relu"], "tiles": case["cube_tiles"]}
    found = a2.pypto_matmul(a, b, out, b_trans=case["b"]["transposed"], **options)
    assert list(found.shape) == case["out"]["shape"]
    torch.testing.assert_close(found, expected.to(out), atol=case["atol"], rtol=case["rtol"])
