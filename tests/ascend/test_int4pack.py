"""npu_convert_weight_to_int4pack: worked cases and refusals."""

import pytest
import torch

from labkit.ascend.layouts import ND, NZ, format_of, tagged
from labkit.errors import ContractError, NotModelledError


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def test_the_first_value_is_lowest_and_nothing_is_clamped(a2):
    weight = torch.tensor([[1, -1, -8, 7, 8, 17, -9, 2]], dtype=torch.int32)
    assert a2.npu_convert_weight_to_int4pack(weight).tolist() == [[0x271878F1]]


def test_950_cuts_floats_to_fp4_and_takes_the_rest_to_zero(on):
    weight = torch.tensor([[[0.5, -6, 5.9, -0.0, 8, -0.75, torch.nan, 1.5]]])
    words = on("950").npu_convert_weight_to_int4pack(weight)
    assert words.dtype == torch.float32
    assert words.view(torch.int32).tolist() == [[[0x300086F1]]]


@pytest.mark.parametrize("layout", [ND, NZ])
def test_the_memory_format_is_kept(a2, layout):
    assert format_of(a2.npu_convert_weight_to_int4pack(tagged(ints(16, 64), layout))) == layout


@pytest.mark.parametrize(
    ("weight", "error", "words"),
    [
        (ints(8), ContractError, "2 to 3 dimensions"),
        (ints(2, 12), ContractError, "multiple of 8"),
        (ints(8, 8).T, ContractError, "not contiguous"),
        (ints(2, 8).float(), ContractError, "must be int32"),
        (ints(2, 2, 8), NotModelledError, "only the first matrix"),
    ],
)
def test_refusals(a2, weight, error, words):
    with pytest.raises(error, match=words):
        a2.npu_convert_weight_to_int4pack(weight)
