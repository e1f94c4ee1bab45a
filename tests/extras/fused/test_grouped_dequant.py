"""npu_quant_grouped_matmul_dequant on worked cases."""

import pytest
import torch

import labkit

# Two experts that sum a row, times 1 and times 2, with an idle one between them.
WEIGHT = torch.tensor([1, 9, 2], dtype=torch.int8).view(3, 1, 1).repeat(1, 16, 16)
SCALE = torch.tensor([[1.0], [9.0], [0.25]]).repeat(1, 16)
TOTALS = torch.tensor([1, 1, 2])
X = torch.nn.functional.pad(torch.tensor([[127, 2.5], [254, 7], [1, 1]]), (0, 14)).half()


@pytest.mark.parametrize("layout", [2, 29])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [127 + 2, 127 + 4, 0]),
        ({"x_scale": torch.tensor([0.5, 4, 1])}, [(127 + 5) / 2, (64 + 2) * 2, 0]),
        ({"x_scale": torch.tensor([2.0]), "quant_mode": "pertensor"}, [(64 + 1) * 2, 127 + 4, 0]),
    ],
)
def test_each_group_goes_through_its_expert(layout, options, expected):
    npu = labkit.backend("310P")
    weight = npu.npu_format_cast(WEIGHT, layout)
    y = npu.npu_quant_grouped_matmul_dequant(X, weight, SCALE, TOTALS, **options)
    assert y.dtype == torch.float16 and y.T.tolist() == [expected] * 16


@pytest.mark.parametrize(
    ("chip", "args", "words"),
    [
        ("A2", (X, WEIGHT, SCALE, TOTALS), "Use 310P"),
        ("310P", (X, WEIGHT[0], SCALE, TOTALS), r"\[E, N, K\]"),
        ("310P", (X.float(), WEIGHT, SCALE, TOTALS), "x is float32"),
        ("310P", (X, WEIGHT, SCALE, TOTALS.int()), "group_list is int32"),
        ("310P", (X, WEIGHT, SCALE, torch.tensor([1, 0, 1])), "running totals"),
    ],
)
def test_refusals(chip, args, words):
    with pytest.raises(labkit.ContractError, match=words):
        labkit.backend(chip).npu_quant_grouped_matmul_dequant(*args)
