import numpy as np
import pytest
import torch
from torch import bfloat16, float16, int32

import labkit
from labkit.ascend.layouts import NZ, tagged
from labkit.errors import ContractError, NotModelledError
from tests.support.kernels.core import nibbles, words

X = torch.tensor([[1, 2], [3, 4], [5, 6]], dtype=torch.int8)
WEIGHT = torch.tensor([[[1], [1]], [[9], [9]], [[2], [-1]]], dtype=torch.int8)
E8M0 = {"scale_dtype": 293, "per_token_scale_dtype": 293}


def grouped(x=X, weight=WEIGHT, counts=(1, 0, 2), chip="A2", **options):
    lists = {k: [v] for k, v in options.items() if torch.is_tensor(v) and k != "group_list"}
    usual = {"split_item": 2, "group_type": 0, "group_list_type": 1}
    options = usual | {"group_list": torch.tensor(counts)} | options | lists
    (y,) = labkit.backend(chip).npu_grouped_matmul([x], [weight], **options)
    return y


def packed(codes):
    return torch.from_numpy(nibbles(codes.numpy()))


def w4a8(rows=1, n=8, step=1.0, groups=1, **changes):
    """One expert, whose first weight in each column is 1. Each row of x starts with 17."""
    x = torch.zeros(rows, 64, dtype=torch.int8)
    codes = torch.zeros(1, 64, n, dtype=torch.int8)
    x[:, 0], codes[:, 0] = 17, 1
    usual = {
        "x": x,
        "weight": packed(codes),
        "scale": torch.from_numpy(words(np.full((1, groups, n), step, np.float32))),
        "bias": torch.full((1, n), 8 * step),
        "per_token_scale": torch.ones(rows),
        "counts": [rows],
        "output_dtype": float16,
    }
    return usual | changes


@pytest.mark.parametrize(
    ("kind", "entries"), [(0, [1, 1, 3]), (1, [1, 0, 2]), (2, [[0, 1], [2, 2], [1, 0]])]
)
def test_each_kind_of_group_list_skips_an_empty_group(kind, entries):
    y = grouped(counts=entries, group_list_type=kind, output_dtype=int32)
    assert y.tolist() == [[3], [2], [4]]


def test_rows_of_no_group_are_zero_and_x_may_have_no_rows():
    assert grouped(counts=[0, 1, 0], output_dtype=int32).tolist() == [[27], [0], [0]]
    assert grouped(X[:0], counts=[0, 0, 0], output_dtype=int32).shape == (0, 1)
    assert grouped(**w4a8(rows=0)).shape == (0, 8)


def test_w4a4_adds_its_groups_in_float16_and_then_scales_each_token():
    """The groups give 8 * 32 * 8 = 2048 and 1, whose sum float16 rounds back to 2048."""
    x, codes = torch.zeros(1, 16, dtype=torch.int8), torch.ones(1, 16, 8, dtype=torch.int8)
    x[0, :8], x[0, 8], codes[0, :8] = -8, 1, -4
    steps = np.array([8, 1], np.float32)[None, :, None].repeat(8, 2)
    call = {"x": packed(x), "weight": packed(codes), "counts": [1], "output_dtype": float16}
    call |= {"scale": torch.from_numpy(words(steps)), "per_token_scale": torch.tensor([0.75])}
    assert grouped(**call).tolist() == [[1536] * 8]  # 2049 * 0.75 would give 1537
    with pytest.raises(ContractError, match="no bias"):
        grouped(**call, bias=torch.zeros(1, 8))


def test_a_list_of_ints_can_give_one_tensor_for_each_expert():
    npu = labkit.backend("A2")
    results = npu.npu_grouped_matmul([X.half()], list(WEIGHT.half()), group_list=[1, 1, 3])
    assert [y.tolist() for y in results] == [[[3]], [], [[2], [4]]]


@pytest.mark.parametrize("chip", ["310P", "A2", "950"])
def test_every_chip_multiplies_float16(chip):
    y = grouped(X.half(), WEIGHT.half().repeat(1, 1, 16), chip=chip)
    assert y.T.tolist() == [[3, 2, 4]] * 16


def test_groups_along_k_give_one_product_each():
    y = grouped(X.half().T, torch.ones(3, 1).half(), group_type=2)
    assert y.tolist() == [[[1], [2]], [[0], [0]], [[8], [10]]]


@pytest.mark.parametrize(
    ("chip", "dtype", "expected"), [("A2", int32, [2, 3, 6]), ("950", float16, [2.5, 3.5, 6])]
)
def test_an_integer_bias_comes_before_both_scales_and_a_float_one_after(chip, dtype, expected):
    y = grouped(
        chip=chip,
        bias=torch.tensor([[1], [0], [2]], dtype=dtype),
        scale=torch.tensor([[0.5], [1.0], [0.25]]),
        per_token_scale=torch.tensor([1.0, 3.0, 4.0]),
        output_dtype=float16,
    )
    assert y.flatten().tolist() == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 9),
        ({"rows": 2}, 17),
        ({"rows": 2, "tuning_config": [1]}, 9),
        ({"rows": 2, "groups": 2}, 9),
    ],
)
def test_w4a8_by_channel_ignores_the_bias_once_an_expert_has_many_rows(changes, expected):
    # As nibbles, 17 is 1 * 16 + (1 - 8), and only the bias puts the 8 back.
    assert grouped(**w4a8(bias=torch.zeros(1, 8), **changes)).unique().tolist() == [expected]


@pytest.mark.parametrize(("sign", "expected"), [(1, 17), (-1, -17.125)])
def test_w4a8_with_many_rows_floors_its_scale_to_bfloat16(sign, expected):
    # The step lies between 1 and 1 + 2^-7, and is nearer the second.
    y = grouped(**w4a8(rows=2, step=sign * (1 + 3 * 2**-9), output_dtype=bfloat16))
    assert y.unique().tolist() == [expected]


@pytest.mark.parametrize("chip", ["A2", "950"])
@pytest.mark.parametrize("transposed", [False, True])
def test_int4_weights_take_a_scale_and_an_offset_for_each_group(chip, transposed):
    codes = torch.tensor([1, -2], dtype=torch.int8).repeat_interleave(8)[:, None].expand(2, 16, 8)
    weight = packed(codes.mT.contiguous()).mT if transposed else packed(codes)
    scale = torch.tensor([[9, 9], [0.5, 2]]).half()[..., None].repeat(1, 1, 8)
    options = {"antiquant_scale": scale, "antiquant_offset": torch.ones_like(scale)}
    y = grouped(torch.ones(1, 16).half(), weight, [0, 1], chip, **options)
    assert y.tolist() == [[8 * 2 * 0.5 + 8 * -1 * 2] * 8]


@pytest.mark.parametrize(("n", "expected"), [(896, 1 / 1024), (1024, 0)])
def test_wide_int8_weights_lose_what_is_below_two_int8_terms_of_x(n, expected):
    # With a peak of 127, the second term counts in 254ths.
    x, weight = torch.zeros(1, 128).half(), torch.zeros(1, 128, n, dtype=torch.int8)
    x[0, :2], weight[0, 1] = torch.tensor([127, 1 / 1024]), 1
    ones = torch.ones(1, n).half()
    y = grouped(x, weight, [1], antiquant_scale=ones, antiquant_offset=ones * 0)
    assert y.unique().tolist() == [expected]


def test_two_int8_terms_of_x_stay_near_the_exact_product():
    torch.manual_seed(0)
    x, weight = torch.randn(4, 128).half(), torch.randint(-128, 128, (1, 128, 1024)).char()
    x[0] = 0
    scale, offset, bias = torch.rand(3, 1, 1024).half()
    exact = x.double() @ ((weight[0].double() + offset) * scale) + bias
    y = grouped(x, weight, [4], antiquant_scale=scale, antiquant_offset=offset, bias=bias)
    torch.testing.assert_close(y.double(), exact, rtol=2**-11, atol=0.15)


@pytest.mark.parametrize("fp4", [False, True])
def test_mx_scales_each_block_of_32(fp4):
    x, weight = (torch.ones(shape).to(torch.float8_e4m3fn) for shape in ((2, 128), (2, 4, 128)))
    types = {}
    if fp4:  # 0x22 is two E2M1 ones
        x, weight = (torch.full(s, 0x22, dtype=torch.uint8) for s in ((2, 64), (2, 4, 64)))
        types = {"x_dtype": 296, "weight_dtype": 296}
    scale = torch.tensor([[127, 127, 127, 127], [128, 127, 126, 125]], dtype=torch.uint8)
    token = torch.tensor([[127, 128, 127, 127], [127, 127, 127, 129]], dtype=torch.uint8)
    scales = {
        "scale": scale.view(2, 1, 2, 2).repeat(1, 4, 1, 1).transpose(1, 2),
        "per_token_scale": token.view(2, 2, 2),
    }
    y = grouped(x, weight.mT, [1, 1], "950", output_dtype=bfloat16, **scales, **E8M0, **types)
    assert y.tolist() == [[32 * (1 + 2 + 1 + 1)] * 4, [32 * (2 + 1 + 0.5 + 1)] * 4]


def test_fp8_takes_float_scales():
    x, weight = (codes.float().to(torch.float8_e4m3fn) for codes in (X, WEIGHT))
    scales = {"scale": torch.full((3, 1), 0.5), "per_token_scale": torch.tensor([1.0, 3.0, 4.0])}
    y = grouped(x, weight, chip="950", output_dtype=torch.float32, **scales)
    assert y.tolist() == [[1.5], [3], [8]]


def test_an_nz_weight_changes_no_value_but_must_fill_its_tiles():
    call = w4a8(n=64)
    tagged(call["weight"], NZ)
    assert grouped(**call).unique().tolist() == [17]
    call = w4a8(n=32)
    tagged(call["weight"], NZ)
    with pytest.raises(ContractError, match="NZ weight, N is 32, but must be a multiple of 64"):
        grouped(**call)


INT = {"output_dtype": int32}
ONES = torch.ones(3, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"group_list_type": 0, **INT}, "running totals"),
        ({"counts": [[0, 1], [1, 0], [2, 2]], "group_list_type": 2, **INT}, "stops reading"),
        ({"counts": [[3, 1], [1, 0], [2, 0]], "group_list_type": 2, **INT}, "names expert 3"),
        ({"counts": [[0, 3]] * 3, "group_list_type": 2, "chip": "950"}, "W8A8 on A2"),
        ({"split_item": 0, **INT}, "split_item=2"),
        ({"chip": "310P"}, "x is int8, but must be float16"),
        ({"scale": ONES, "output_dtype": bfloat16}, "scale is float32, but must be bfloat16"),
        ({"x": X.half(), "antiquant_scale": ONES.half()}, "needs antiquant_offset"),
        ({"x": X.half(), "weight": WEIGHT.half(), "scale": ONES}, "takes no scale"),
        (w4a8(group_list_type=0), "reads group_list as counts"),
        (w4a8(bias=None), "needs bias"),
        (w4a8(scale=torch.ones(1, 8).long()), r"must be \[1, 1, 8\]"),
        (w4a8(groups=3), "must divide K"),
        (w4a8(tuning_config=[2]), r"an int in 0\.\.1"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ContractError, match=message):
        grouped(**call)


@pytest.mark.parametrize(
    "call", [w4a8(chip="950"), w4a8(offset=torch.ones(1, 1, 8)), {"act_type": 1}]
)
def test_forms_that_a_chip_takes_and_the_model_lacks(call):
    with pytest.raises(NotModelledError):
        grouped(**call)
