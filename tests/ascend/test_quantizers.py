"""Worked cases for the elementwise operators."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchao.prototype.mx_formats.mx_tensor import to_mx

import labkit
from labkit.ascend import cube, tiling
from labkit.ascend.chips import chip_named
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from tests.support.kernels.core import KERNELS

ONE = torch.ones(1)


def row(*values, width=0, dtype=torch.float16):
    return torch.tensor([[*values] + [0] * (width - len(values))], dtype=dtype)


def assert_equals_its_kernel(name, seed):
    make, _ = KERNELS[name]
    case = make(np.random.default_rng(seed))
    found = getattr(labkit.backend(case.chip), case.operator)(*case.args, **case.kwargs)
    if found is None:  # it wrote into its last argument
        found = case.args[-1]
    outputs = tuple(found) if isinstance(found, tuple | list) else (found,)
    # The order of a float sum is free, so those get float16's usual tolerance.
    exact = {} if name.startswith("weight_quant") else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(outputs, case.outputs(), **exact)


@pytest.mark.parametrize("name", KERNELS)
def test_the_model_has_the_bits_of_an_independent_kernel(name):
    for seed in range(5):
        assert_equals_its_kernel(name, seed)


# npu_trans_quant_param does not split a scale that has offsets.
@pytest.mark.parametrize(
    "name", [name for name in KERNELS if name not in ("trans_quant_param", "format_cast")]
)
def test_the_bits_are_the_same_in_small_pieces(name, monkeypatch):
    counts, join = [], tiling._join

    def counting_join(kernel, pieces, *rest):
        pieces = list(pieces)
        counts.append(len(pieces))
        return join(kernel, pieces, *rest)

    monkeypatch.setattr(tiling, "_join", counting_join)
    monkeypatch.setattr(tiling, "PIECE", 64)
    monkeypatch.setattr(cube, "_MAX_TILE_ROWS", 5)
    monkeypatch.setattr(cube, "_MAX_INTEGER_TILE_COLUMNS", 8)
    monkeypatch.setattr(cube, "_MAX_FLOAT_TILE_COLUMNS", 8)
    last_counts = []
    for seed in range(5):
        assert_equals_its_kernel(name, seed)
        last_counts.append(counts[-1])  # a fused operator's matmul comes last
    assert max(last_counts) > 1, "this operator never read the sizes patched above"


def test_scales_by_group_are_packed_in_pieces(monkeypatch):
    monkeypatch.setattr(tiling, "PIECE", 2)
    words = labkit.backend("950").npu_trans_quant_param(torch.tensor([[1.0, 2.0], [0.5, 4.0]]))
    assert (words - 2**46).tolist() == [[0x3F800000, 0x40000000], [0x3F000000, 0x40800000]]


@pytest.mark.npu
@pytest.mark.parametrize("on", ["device"], indirect=True)
@pytest.mark.parametrize("name", KERNELS)
def test_the_device_matches_the_model(name, on):
    case = KERNELS[name][0](np.random.default_rng(0))
    found = getattr(on(case.chip), case.operator)(*case.args, **case.kwargs)
    observed = case.args[-1] if found is None else found
    assert labkit.diagnose(case.operator, case.args, case.kwargs, observed, case.chip).matches


def test_values_near_a_half(a2):
    x = torch.tensor([0.49999997, 0.5, 2.5, -1.5])
    assert a2.npu_quantize(x, ONE, None, torch.qint8).tolist() == [0, 0, 2, -2]


def test_the_zero_point_is_added_before_rounding(a2):
    zero = torch.ones(1, dtype=torch.int32)
    assert a2.npu_quantize(torch.tensor([0.5, 1.5]), ONE, zero, torch.qint8).tolist() == [2, 2]


def test_a_zero_scale_saturates_and_nan_gives_zero(on):
    x = torch.tensor([1.0, -1.0, 0.0])
    assert on("950").npu_quantize(x, ONE * 0, None, torch.qint8).tolist() == [127, -128, 0]


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_scales_follow_the_axis_as_in_torch(a2, axis):
    x = torch.randn(3, 4, 5) * 20
    scale = 2.0 ** torch.randint(-3, 2, (x.shape[axis],))
    shape = [-1 if a == axis % 3 else 1 for a in range(3)]
    expected = (x / scale.view(shape)).round().clamp(-128, 127).char()
    assert a2.npu_quantize(x, scale, None, torch.qint8, axis).equal(expected)


def test_fp8_rounding(on):
    codes = on("950").npu_quantize(torch.tensor([1.1, 1.24, -1.24]), ONE, None, torch.float8_e4m3fn)
    assert codes.float().tolist() == [1.125, 1.25, -1.25]


def test_atbs_quantizer_differs_from_upstreams_golden(a2):
    x, scale, y = row(0.4878, 0), row(0.9717, 1)[0], torch.zeros(1, 2, dtype=torch.int8)
    assert a2._npu_quantize_per_tensor(x, scale, torch.tensor([-6, 0], dtype=torch.int8), y) is None
    assert y[0, 0] == -6  # the golden rounds first, and gives -5


def test_atbs_lowest_code_follows_its_environment_variable(monkeypatch):
    monkeypatch.setenv("ASDOPS_QUANT_MIN_NEG_127", "1")
    y = torch.zeros(1, 1, dtype=torch.int8)
    labkit.backend("A2")._npu_quantize_per_tensor(row(-500), ONE.half(), y[0].clone(), y)
    assert y.item() == -127


@pytest.mark.parametrize(
    ("chip", "expected"),
    [("310P", [1, 2, -3]), ("A2", [0, 2, -2]), ("A3", [0, 2, -2]), ("950", [0, 2, -2])],
)
def test_ties_by_chip(on, chip, expected):
    codes, scale = on(chip).npu_dynamic_quant(row(127, 0.5, 1.5, -2.5, width=32))
    assert (codes[0, 1:4].tolist(), scale.item()) == (expected, 1)


def test_a_zero_row(a2):
    codes, scale = a2.npu_dynamic_quant(torch.cat([row(0, 0), row(127, -3)]))
    assert (codes.tolist(), scale.tolist()) == ([[0, 0], [127, -3]], [0, 1])


def test_a_tiny_scale_stays_in_float32(a2):
    codes, scale = a2.npu_dynamic_quant(row(2e-6, 0))
    assert codes.tolist() == [[127, 0]]
    assert scale.dtype == torch.float32 and scale.item() == pytest.approx(1.6e-8, rel=0.02)


def test_inf_gives_an_inf_scale_and_zero_codes(a2):
    codes, scale = a2.npu_dynamic_quant(row(torch.inf, 1))
    assert (codes.tolist(), scale.item()) == ([[0, 0]], torch.inf)


def test_each_group_of_rows_has_its_own_smoothing(a2):
    smooth, ends = torch.cat([row(127, 1), row(2, 254)]), torch.tensor([1, 3], dtype=torch.int32)
    codes, scale = a2.npu_dynamic_quant(
        torch.ones(3, 2).half(), smooth_scales=smooth, group_index=ends
    )
    assert (codes.tolist(), scale.tolist()) == ([[127, 1], [1, 127], [1, 127]], [1, 2, 2])


@pytest.mark.parametrize(
    ("mode", "codes", "scale"),
    [("pertensor", [[64, 127], [1, 5]], [2]), ("perchannel", [[127, 127], [2, 5]], [1, 2])],
)
def test_the_other_modes_of_950(on, mode, codes, scale):
    found = on("950").npu_dynamic_quant(torch.cat([row(127, 254), row(2, 10)]), quant_mode=mode)
    assert [tensor.tolist() for tensor in found] == [codes, scale]


@pytest.mark.parametrize(("chip", "code", "offset"), [("A2", 127, 127.0), ("950", 0, torch.nan)])
def test_an_asymmetric_zero_row_by_chip(on, chip, code, offset):
    found = on(chip).npu_dynamic_quant_asymmetric(row(0, 0))
    assert found[0].tolist() == [[code, code]]
    assert found[2].item() == pytest.approx(offset, nan_ok=True)


def test_min_scale_caps_the_scale_and_clips(a2):
    codes, scale = a2.npu_dynamic_block_quant(row(254, -254, 3), min_scale=1.0)
    assert (codes.tolist(), scale.tolist()) == ([[127, -128, 3]], [[1]])


def test_square_blocks_have_smaller_edges(on):
    x = torch.ones(2, 130, 200).half()
    x[1, 129, 199] = 896
    options = {"dst_type": torch.float8_e4m3fn, "row_block_size": 128}
    codes, scale = on("950").npu_dynamic_block_quant(x, **options)
    assert scale.shape == (2, 2, 2) and scale[1, 1, 1] == 2
    assert codes.float()[1, 127:, 199].tolist() == [448, 0.5, 448]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn_x2"])
def test_mx_equals_torchao(on, name):
    dtype = getattr(torch, name, None) or pytest.skip(f"torchao needs torch.{name}, from torch 2.8")
    x = (torch.randn(64, 256) * 10 ** torch.randn(64, 1)).bfloat16()
    codes, scale = on("950").npu_dynamic_mx_quant(x, dst_type=dtype)
    their_scale, their_codes = to_mx(x, dtype, 32)
    assert scale.flatten(1).equal(their_scale.view(torch.uint8))
    assert codes.view(torch.uint8).equal(their_codes.view(torch.uint8))


def test_the_last_mx_block_survives_and_its_scales_are_padded(on):
    x = torch.full((1, 70), 3.0).half()
    codes, scale = on("950").npu_dynamic_mx_quant(x, dst_type=torch.float8_e4m3fn)
    assert scale.tolist() == [[[120, 120], [120, 0]]]  # 3 = 384 * 2^(120 - 127)
    assert codes.float()[0, -6:].tolist() == [384] * 6


@pytest.mark.parametrize(
    ("dtype", "algorithm", "peak", "byte"),
    [
        (24, 0, 480, 127),
        (24, 1, 480, 128),
        (24, 1, 448, 127),
        (296, 2, 6, 127),
        (296, 2, 6.5, 128),
        (24, 0, torch.inf, 255),
    ],
)
def test_mx_scale_algorithms(on, dtype, algorithm, peak, byte):
    _, scale = on("950").npu_dynamic_mx_quant(
        row(peak, width=32), dst_type=dtype, scale_alg=algorithm
    )
    assert scale[0, 0, 0] == byte


def test_anti_quant_adds_its_offset_and_reads_uint8_as_hifloat8(on):
    codes = torch.tensor([0x08, 0x6E], dtype=torch.uint8)  # 1 and 32768
    assert on("950").npu_anti_quant(codes, ONE / 2, offset=ONE * 2).tolist() == [1.5, 16384]


def test_a_scale_of_one_packs_to_the_documented_word(a2):
    assert a2.npu_trans_quant_param(ONE).item() == 70369809530880


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.sampled_from(["A2", "950"]))
def test_dynamic_codes_are_within_half_a_step_and_inputs_are_left_alone(shape, chip):
    x = torch.randn(shape).bfloat16()
    before = x.clone()
    codes, scale = labkit.backend(chip).npu_dynamic_quant(x)
    assert ((codes * scale[..., None] - x).abs() <= 0.5001 * scale[..., None]).all()
    assert x.equal(before)


def test_help_and_tab_show_the_vendors_names():
    npu = labkit.backend("A2")
    assert "npu_dynamic_quant" in dir(npu) and "float32 scale" in npu.npu_dynamic_quant.__doc__
    assert (
        str(inspect.signature(npu.npu_quantize))
        == "(input, scales, zero_points, dtype, axis=1, div_mode=True)"
    )


def test_mx_traces_the_ratio_before_it_clips_and_leaves_the_input_alone():
    x = torch.tensor([[-1.9375, 0.5] * 16])  # the peak's exponent is 0, so the multiplier is 2^8
    call = DynamicMxQuant(x, dst_type=torch.float8_e4m3fn)
    stages = call.compute(chip_named("950"), keep=["ratio"])
    assert stages["ratio"].tolist() == [[-496, 128] * 16]
    assert stages["y"].float().tolist() == [[-448, 128] * 16]
    assert x.tolist() == [[-1.9375, 0.5] * 16]
