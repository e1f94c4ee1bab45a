import pytest
import torch

import labkit
from labkit.errors import ContractError

X = torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=torch.int8)
WEIGHT = torch.tensor([[[1], [1]], [[9], [9]], [[2], [-1]]], dtype=torch.int8)


def grouped(x=X, weight=WEIGHT, **options):
    options = {"split_item": 2, "group_type": 0, "group_list": [1, 1, 3]} | options
    results = labkit.backend("A2").npu_grouped_matmul([x], [weight], **options)
    return [y.flatten().tolist() for y in results]


@pytest.mark.parametrize(
    ("kind", "entries"), [(0, [1, 1, 3]), (1, [1, 0, 2]), (2, [[0, 1], [2, 2], [1, 0]])]
)
def test_each_kind_of_group_list_skips_an_empty_group(kind, entries):
    y = grouped(group_list=torch.tensor(entries), group_list_type=kind, output_dtype=torch.int32)
    assert y == [[3, 2, 4]]


def test_floats_can_come_back_one_tensor_for_each_expert():
    assert grouped(X.half(), WEIGHT.half(), split_item=0) == [[3], [], [2, 4]]


def test_the_bias_comes_before_both_scales():
    y = grouped(
        bias=[torch.tensor([[1], [0], [2]], dtype=torch.int32)],
        scale=[torch.tensor([[0.5], [1.0], [0.25]])],
        per_token_scale=[torch.tensor([1.0, 3.0, 4.0])],
        output_dtype=torch.float16,
    )
    assert y == [[2, 3, 6]]


def test_counts_passed_as_totals_are_refused():
    with pytest.raises(ContractError, match="running totals"):
        grouped(group_list=[1, 0, 2], output_dtype=torch.int32)
