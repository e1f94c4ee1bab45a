"""npu_weight_quant_batchmatmul with an int64 scale, which dequantizes in the fixpipe."""

import pytest
import torch

import labkit


def arguments(npu, rows=1, k=64):
    x = torch.zeros(rows, k).half()
    x[:, 0] = 1
    weight = torch.ones(64, k, dtype=torch.int8).T
    words = npu.npu_trans_quant_param(torch.full((64,), 3.0))
    return [x, weight, words, torch.full((64,), 2048, dtype=torch.int32)]


def test_the_offset_is_added_exactly_and_the_weight_rounds_once(a2):
    # (1 + 2048) * 3 = 6147, which float16 holds as 6148. Rounding 2049 first would give 6144.
    assert a2.npu_weight_quant_batchmatmul(*arguments(a2)).tolist() == [[6148] * 64]


@pytest.mark.parametrize(("size", "words"), [({"rows": 97}, "at most 96"), ({"k": 96}, "of 64")])
def test_the_documented_sizes_hold(a2, size, words):
    with pytest.raises(labkit.ContractError, match=words):
        a2.npu_weight_quant_batchmatmul(*arguments(a2, **size))


def test_the_weight_must_be_transposed(a2):
    x, weight, *rest = arguments(a2)
    with pytest.raises(labkit.ContractError, match="weight must be the"):
        a2.npu_weight_quant_batchmatmul(x, weight.contiguous(), *rest)
