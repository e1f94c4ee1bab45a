"""Worked cases for the matmuls, and the float forms against float64."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from tests.support.kernels import core as kernels

HALF = {"output_dtype": torch.float16}
ONE = torch.ones(1)


def int8(values):
    return torch.tensor(values, dtype=torch.int8)


def full_range(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def test_a_per_token_matmul(a2):
    y = a2.npu_quant_matmul(int8([[1, 2]]), int8([[3], [4]]), ONE / 2, pertoken_scale=ONE, **HALF)
    assert y.item() == 5.5


def test_a_long_sum_is_exact(a2):
    a = torch.full((2, 1041), 127, dtype=torch.int8)
    assert a2.npu_quant_matmul(a, a.T, ONE, output_dtype=torch.int32)[0, 0] == 16790289


def test_the_sum_is_not_cast_before_scaling(a2):
    a = torch.full((1, 8), 127, dtype=torch.int8)
    assert a2.npu_quant_matmul(a, a.T, ONE / 1000, **HALF).item() == 129


def test_an_int32_bias_comes_before_the_scale(a2):
    x, weight = int8([[12, 14, 8, 11]]), int8([[1, 2, 3, 4], [-1, 0, 1, 2]])
    bias = torch.tensor([-96, -28], dtype=torch.int32)
    assert a2.npu_quant_matmul(x, weight.T, ONE / 8, bias=bias, **HALF).tolist() == [[1.5, -1.25]]


def test_a_float_bias_comes_after_the_scale(a2):
    y = a2.npu_quant_matmul(
        int8([[4]]), int8([[2]]), ONE / 4, bias=ONE, output_dtype=torch.bfloat16
    )
    assert y.item() == 3


def test_the_fixpipe_saturates_and_the_vector_unit_gives_inf(a2):
    a, scale = int8([[127]]), ONE * 100
    assert a2.npu_quant_matmul(a, a, scale, **HALF).item() == 65504
    assert a2.npu_quant_matmul(a, a, scale, pertoken_scale=ONE, **HALF).item() == torch.inf


def test_only_the_fixpipe_cuts_the_scale(a2):
    a, scale = int8([[32]]), ONE + 0.9 * 2**-10
    assert a2.npu_quant_matmul(a, a, scale, **HALF).item() == 1024
    assert a2.npu_quant_matmul(a, a, scale, pertoken_scale=ONE, **HALF).item() == 1025


def test_both_orders_of_the_per_token_scales_are_offered():
    a, b, scale, token = full_range(512, 32), full_range(32, 512), torch.rand(512), torch.rand(512)
    total = (a.int() @ b.int()).float()
    orders = {False: total * scale * token[:, None], True: token[:, None] * scale * total}
    assert not orders[False].half().equal(orders[True].half())
    for first, expected in orders.items():
        npu = labkit.backend("A2", token_scale_first=first)
        assert npu.npu_quant_matmul(a, b, scale, pertoken_scale=token, **HALF).equal(
            expected.half()
        )


def test_310p_adds_the_bias_then_applies_whole_scales_and_saturates(on):
    x, weight = int8([[32, 0]]), int8([[32, 1, 127], [0, 0, 0]])
    scale, bias = torch.tensor([1 + 0.9 * 2**-10, 0.25, 100]), torch.tensor([0, -8, 0]).int()
    y = on("310P").npu_quant_matmul(x, weight, scale, pertoken_scale=ONE * 2, bias=bias, **HALF)
    assert y.tolist() == [[2050, 12, 65504]]  # a 19-bit scale would give 2048


def test_310p_has_one_order_of_the_per_token_scales():
    a, b, scale, token = full_range(512, 32), full_range(32, 512), torch.rand(512), torch.rand(512)
    total, scale = (a.int() @ b.int()).float(), scale / 16  # so that nothing overflows
    expected = (total * scale * token[:, None]).half()
    assert not expected.equal((token[:, None] * scale * total).half())
    npu = labkit.backend("310P", token_scale_first=True)
    assert npu.npu_quant_matmul(a, b, scale, pertoken_scale=token, **HALF).equal(expected)


@pytest.mark.parametrize("mode", ["pertoken", "pertensor"])
def test_310p_smooths_quantizes_and_multiplies_in_one_call(on, mode):
    x, smooth = torch.zeros(1, 16).half(), torch.full((16,), 2.0).half()
    x[0, :2] = torch.tensor([127, 2.5])  # smoothed to 254 and 5, so the codes are 127 and 2
    options = {"x_scale": ONE * 2} if mode == "pertensor" else {}
    weight, scale = torch.ones(16, 16, dtype=torch.int8), torch.full((16,), 0.25)
    y = on("310P").npu_quant_matmul_dequant(
        x, weight, scale, smooth_scale=smooth, quant_mode=mode, **options
    )
    assert y.tolist() == [[64.5] * 16]


@pytest.mark.parametrize("groups", [0, 2])
def test_int4_weights_with_int8_activations(a2, groups):
    x, weight = full_range(8, 512), torch.randint(-8, 8, (512, 16), dtype=torch.int8)
    scale, token = (torch.rand(groups or 1, 16) / 10).half().float(), torch.rand(8)
    real = weight * scale.repeat_interleave(512 // len(scale), 0)
    y = a2.npu_quant_matmul(
        x,
        torch.from_numpy(kernels.nibbles(weight.numpy())),
        a2.npu_trans_quant_param(scale.flatten()).reshape(scale.shape).squeeze(0),
        offset=8 * real.sum(0),
        pertoken_scale=token[:, None] if groups else token,
        group_sizes=[0, 0, 256] if groups else None,
        **HALF,
    )
    expected = x.double() @ real.double() * token[:, None]
    assert (y - expected).norm() < 2e-3 * expected.norm()


@pytest.fixture(params=["whole", "in tiles"])
def tile_size(request, monkeypatch):
    if request.param == "in tiles":
        monkeypatch.setattr("labkit.ascend.ops.quant_matmul.tile_shape", lambda *_, **__: (2, 4))


@pytest.mark.usefixtures("tile_size")
def test_fp8_with_token_and_block_scales(on):
    a, b = (torch.randn(s).to(torch.float8_e4m3fn) for s in ((5, 200), (200, 130)))
    wide = {"output_dtype": torch.float32}
    token, scale = torch.rand(5), torch.rand(130)
    y = on("950").npu_quant_matmul(a, b, scale, pertoken_scale=token, **wide)
    torch.testing.assert_close(
        y, a.float() @ b.float() * scale * token[:, None], atol=1e-4, rtol=1e-4
    )
    token, scale = torch.rand(5, 2), torch.rand(2, 2)
    y = on("950").npu_quant_matmul(
        a, b, scale, pertoken_scale=token, group_sizes=[1, 128, 128], **wide
    )
    left = a.float() * token.repeat_interleave(128, 1)[:, :200]
    right = b.float() * torch.kron(scale, torch.ones(128, 128))[:200, :130]
    torch.testing.assert_close(y, left @ right, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [20, 64, 70])
@pytest.mark.parametrize("dtype", [24, 296])
@pytest.mark.usefixtures("tile_size")
def test_the_mx_matmul_multiplies_what_its_codes_stand_for(on, dtype, depth):
    npu = on("950")
    (a, a_scale), (b, b_scale) = (
        npu.npu_dynamic_mx_quant(torch.randn(m, depth).half(), dst_type=dtype) for m in (3, 5)
    )

    def real(codes, scale):
        if dtype == 296:
            nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).numpy()
            codes = torch.from_numpy(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
        return (
            codes.double()
            * 2 ** (scale.flatten(1).double() - 127).repeat_interleave(32, 1)[:, :depth]
        )

    kinds = {"scale_dtype": npu.float8_e8m0fnu, "pertoken_scale_dtype": npu.float8_e8m0fnu}
    kinds |= {"x1_dtype": dtype, "x2_dtype": dtype} if dtype == 296 else {}
    y = npu.npu_quant_matmul(
        a,
        b.T,
        b_scale.transpose(0, 1),
        pertoken_scale=a_scale,
        output_dtype=torch.float32,
        group_sizes=[1, 1, 32],
        **kinds,
    )
    torch.testing.assert_close(y, (real(a, a_scale) @ real(b, b_scale).T).float())


@pytest.mark.parametrize(("m", "group"), [(4, 0), (80, 0), (4, 32)])
def test_weight_only_kernels_add_the_offset(a2, m, group):
    x, weight = torch.randn(m, 96).half(), full_range(96, 32)
    scale, offset = (torch.rand(2, 3 if group else 1, 32) * torch.tensor([[[0.01]], [[9]]])).half()
    y = a2.npu_weight_quant_batchmatmul(x, weight, scale, offset, antiquant_group_size=group)
    offsets, scales = (t.double().repeat_interleave(group or 96, 0) for t in (offset, scale))
    expected = x.double() @ ((weight + offsets) * scales)
    assert (y - expected).norm() < 1e-3 * expected.norm()


def test_the_call_that_was_reported_to_crash(a2):
    x, scales = torch.randn(3, 7).bfloat16(), -torch.full((7,), 2**-6).bfloat16()
    codes, weight, scale = (
        a2.npu_quantize(x, scales, None, torch.qint8, 1),
        full_range(9, 7),
        torch.rand(9),
    )
    expected = (x.float() * -64).round().clamp(-128, 127) @ weight.float().T * scale
    assert a2.atb_linear(codes, weight, scale, out_dtype=torch.bfloat16).equal(expected.bfloat16())


def test_the_float_and_per_token_rows_of_atb(a2):
    x, weight, bias = int8([[[1, 2]], [[3, 4]]]), int8([[3], [4]]), ONE.half()
    y = a2.atb_linear(x.half(), weight.half(), None, out_dtype=None, bias=bias, transpose_b=False)
    assert y.tolist() == [[[12]], [[26]]]
    token = torch.tensor([1.0, 2.0])
    y = a2.atb_linear(x[:, 0], weight.T, ONE / 2, out_dtype=torch.half, pertoken_scale=token)
    assert y.tolist() == [[5.5], [25]]


@given(
    st.lists(st.sampled_from([(1, 1), (1, 3), (2, 1), (2, 2)]), max_size=2),
    st.booleans(),
    st.booleans(),
)
def test_pypto_broadcasts_either_side_with_full_range_and_negative_sums(batches, a_trans, b_trans):
    a = full_range(*(size for size, _ in batches), 5, 1024)
    b = full_range(*(size for _, size in batches), 1024, 7)
    bias = torch.randint(-9999, 9999, (1, 7), dtype=torch.int32)
    stored = (t.mT.contiguous() if flip else t for t, flip in ((a, a_trans), (b, b_trans)))
    options = {"a_trans": a_trans, "b_trans": b_trans, "bias": bias, "scale": -0.0123, "relu": True}
    expected = (a.int() @ b.int() + bias).relu() * float(kernels.cut(-0.0123))
    assert labkit.backend("A2").pypto_matmul(*stored, torch.half, **options).equal(expected.half())


def test_results_do_not_depend_on_the_tiles_that_the_model_works_in():
    a, b = full_range(600, 1100), full_range(1100, 1100)
    y = labkit.backend("A2").npu_quant_matmul(a, b, ONE, output_dtype=torch.int32)
    assert y.equal((a.double() @ b.double()).int())


def test_the_product_is_exact_where_int_mm_is_not():
    code = (
        "import torch, labkit; a = torch.full((64, 256), 127, dtype=torch.int8);"
        "y = labkit.backend('A2').npu_quant_matmul(a, a.T, torch.ones(1), "
        "output_dtype=torch.int32);"
        "print(y.unique().tolist())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"[4129024]\n"
