"""npu_dtype_cast against ml_dtypes and worked cases, and the tag of npu_format_cast."""

import ml_dtypes
import numpy as np
import pytest
import torch

import labkit
from labkit.ascend.dtypes import FLOAT4_E2M1, HIFLOAT8, NPU_INT4
from labkit.ascend.layouts import ND, NZ, format_of
from labkit.errors import ContractError


def halves_up_to(limit):
    """Every float16 in range, and so every tie of the narrower formats."""
    values = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    return values[np.abs(values) <= limit].reshape(2, -1)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_floats_round_and_widen_as_in_ml_dtypes(on, name):
    oracle = getattr(ml_dtypes, name)
    x = halves_up_to(float(ml_dtypes.finfo(oracle).max))
    narrow = on("950").npu_dtype_cast(torch.from_numpy(x), getattr(torch, name))
    assert narrow.dtype == getattr(torch, name)
    np.testing.assert_array_equal(narrow.view(torch.uint8), x.astype(oracle).view(np.uint8))
    wide = on("950").npu_dtype_cast(narrow, torch.float32)
    np.testing.assert_array_equal(wide, x.astype(oracle).astype(np.float32))


def test_fp4_goes_by_bfloat16_and_packs_the_first_value_lowest(on):
    x = halves_up_to(6)[:, 1:]
    twice = x.astype(ml_dtypes.bfloat16).astype(np.float32).astype(ml_dtypes.float4_e2m1fn)
    assert (twice != x.astype(ml_dtypes.float4_e2m1fn)).any()
    codes = twice.view(np.uint8)
    packed = on("950").npu_dtype_cast(torch.from_numpy(x), FLOAT4_E2M1)
    np.testing.assert_array_equal(packed, codes[:, ::2] | codes[:, 1::2] << 4)
    wide = on("950").npu_dtype_cast(packed, torch.float32, FLOAT4_E2M1)
    np.testing.assert_array_equal(wide, twice.astype(np.float32))


def test_hifloat8_rounds_a_tie_away_from_zero(on):
    """From 1 to 2 its step is 1/8."""
    codes = on("950").npu_dtype_cast(torch.tensor([1.0625, -1.0625, 1.05]), HIFLOAT8)
    assert on("950").npu_dtype_cast(codes, torch.float32, HIFLOAT8).tolist() == [1.125, -1.125, 1]


def test_int4_packs_two_to_a_byte(on):
    x = torch.tensor([1, -1, -8, 7], dtype=torch.int32)
    assert on("950").npu_dtype_cast(x, NPU_INT4).tolist() == [0xF1, 0x78]


def test_a_float_is_truncated_to_an_integer_and_nan_is_zero(a2):
    x = torch.tensor([1.9, -1.9, torch.nan])
    assert a2.npu_dtype_cast(x, torch.int32).tolist() == [1, -1, 0]


@pytest.mark.parametrize(
    ("chip", "x", "dtypes", "words"),
    [
        ("A2", torch.ones(2), [torch.float8_e5m2], "cannot cast float8_e5m2"),
        ("310P", torch.ones(2), [torch.bfloat16], "cannot cast bfloat16"),
        ("950", torch.ones(2).int(), [HIFLOAT8], "Go by float32"),
        ("950", torch.ones(3), [FLOAT4_E2M1], "multiple of 2"),
        ("950", torch.ones(2), [torch.half, HIFLOAT8], "the tensor holds float32"),
    ],
)
def test_dtype_cast_refusals(on, chip, x, dtypes, words):
    with pytest.raises(ContractError, match=words):
        on(chip).npu_dtype_cast(x, *dtypes)


def test_format_cast_tags_a_copy_with_the_same_values(a2):
    x = torch.tensor([[1, 2], [3, 4]], dtype=torch.int8)
    y = a2.npu_format_cast(x.T, NZ)
    assert (y.tolist(), format_of(y), format_of(x)) == ([[1, 3], [2, 4]], 29, 2)


def test_format_cast_does_not_always_give_the_format_asked_for():
    a2 = labkit.backend("A2")  # a device's result keeps no tag but NZ on its way to the host
    assert format_of(a2.npu_format_cast(torch.ones(4), NZ)) == 2
    tiled = a2.npu_format_cast(torch.ones(2, 2, 4, 4), NZ)
    assert format_of(a2.npu_format_cast(tiled, ND)) == 0  # as op-plugin's test_format_cast expects


def test_format_cast_refusals(on):
    with pytest.raises(ContractError, match="acl_format"):
        on("A2").npu_format_cast(torch.ones(2, 2), 28)
    with pytest.raises(ContractError, match="leave out customize_dtype"):
        on("310P").npu_format_cast(torch.ones(2, 2), NZ, customize_dtype=torch.half)
