"""The quantizers that add a residual and take the RMS norm: worked cases, bounds and refusals."""

import numpy as np
import pytest
import torch

import labkit
from labkit.ascend.chips import chip_named
from labkit.ascend.ops import make_call
from labkit.errors import ContractError, LabError, NotModelledError
from labkit.extras.kernels.diagnosis.trial import Trial, count
from tests.support.kernels import norms

STATIC, DYNAMIC = "npu_add_rms_norm_quant", "npu_add_rms_norm_dynamic_quant"


def tiled(*values, rows=1, dtype=torch.float16):
    return torch.tensor(values, dtype=dtype).repeat(rows, 32 // len(values))


def vector(value, dtype=torch.float16):
    return torch.full((32,), value, dtype=dtype)


def worked(rows=1):
    """The sum is 1, -7, ..., whose RMS is 5. With gamma 5 the norm is the sum again."""
    return tiled(3, -4, rows=rows), tiled(-2, -3, rows=rows), vector(5)


@pytest.mark.parametrize("chip", ["310P", "A2", "950"])
def test_static_codes(on, chip):
    y1, y2, x = on(chip).npu_add_rms_norm_quant(
        *worked(),
        vector(0.25, torch.float32),
        vector(3, torch.int32),
        vector(1),
        vector(1 / 32, torch.float32),
    )
    assert (y1[0, :2].tolist(), y2[0, :2].tolist()) == ([11, -21], [64, -128])
    assert x.equal(tiled(1, -7))


def test_without_div_mode_it_multiplies(a2):
    y = a2.npu_add_rms_norm_quant(*worked(), vector(4, torch.float32), None, div_mode=False)[0]
    assert y[0, :2].tolist() == [4, -28]


def test_a_matrix_of_gammas_norms_both_axes(a2):
    x = torch.cat([tiled(1), tiled(-7)])
    y = a2.npu_add_rms_norm_quant(x, x * 0, tiled(5, rows=2), torch.ones(2, 32), None)[0]
    assert y[:, 0].tolist() == [1, -7]


@pytest.mark.parametrize(
    ("chip", "rows", "beta", "code"),
    [("A2", 40, False, 0), ("A2", 49, False, 2), ("A2", 49, True, 0), ("950", 1, False, 2)],
)
def test_which_kernels_round_a_bfloat16_sum(on, chip, rows, beta, code):
    # The sums are 1 + 2^-9 and 1 - 2^-9, which bfloat16 takes to 1. A step is 2^-10.
    x1, x2 = (tiled(*v, rows=rows, dtype=torch.bfloat16) for v in ((1,), (2**-9, -(2**-9))))
    y = on(chip).npu_add_rms_norm_quant(
        x1,
        x2,
        vector(1, torch.bfloat16),
        vector(2**-10, torch.float32),
        vector(-1024, torch.int32),
        vector(0, torch.bfloat16) if beta else None,
    )[0]
    assert y[0, :2].tolist() == [code, -code]


@pytest.mark.parametrize(("rows", "allowed"), [(40, False), (41, True), (48, True)])
def test_either_kernel_is_right_where_the_count_of_cores_decides(rows, allowed):
    x1, x2 = (tiled(*v, rows=rows, dtype=torch.bfloat16) for v in ((1,), (2**-9, -(2**-9))))
    rest = vector(1, torch.bfloat16), vector(2**-10, torch.float32), vector(-1024, torch.int32)
    unrounded = tiled(2, -2, rows=rows, dtype=torch.int8)
    assert labkit.diagnose(STATIC, (x1, x2, *rest), {}, unrounded, "A2").matches == allowed


@pytest.mark.parametrize("chip", ["A2", "950"])
def test_dynamic_codes(on, chip):
    y1, y2, x, scale1, scale2 = on(chip).npu_add_rms_norm_dynamic_quant(*worked())
    assert y1[0, :2].tolist() == [18, -127]
    assert scale1.tolist() == pytest.approx([7 / 127])
    assert x.equal(tiled(1, -7))
    assert y2.shape == scale2.shape == ()


def test_dynamic_int4_and_fp8(on):
    words = on("950").npu_add_rms_norm_dynamic_quant(*worked(), y_dtype=torch.quint4x2)[0]
    assert words.view(torch.uint8).tolist() == [[0x91] * 16]
    y = on("950").npu_add_rms_norm_dynamic_quant(*worked(), y_dtype=torch.float8_e4m3fn)[0]
    assert y[0, :2].tolist() == [64, -448]


def test_950_equals_an_independent_kernel():
    random = np.random.default_rng(0)
    for case in (norms.static(random, "950"), norms.dynamic(random, "950", top=7)):
        found = getattr(labkit.backend("950"), case.operator)(*case.args, **case.kwargs)
        torch.testing.assert_close(found, case.outputs(), rtol=0, atol=0)


def test_no_rows(a2):
    y, _, _, scale, _ = a2.npu_add_rms_norm_dynamic_quant(*worked(rows=0))
    assert (y.shape, scale.shape) == ((0, 32), (0,))
    assert a2.npu_add_rms_norm_quant(*worked(rows=0), torch.ones(32), None)[0].shape == (0, 32)


def test_a_diagnosis_ignores_what_a_device_leaves_unwritten():
    y, junk = tiled(18, -127, dtype=torch.int8), torch.tensor(torch.nan)
    observed = y, torch.tensor(77, dtype=torch.int8), tiled(1, -7), None, junk
    assert labkit.diagnose(DYNAMIC, worked(), {}, observed, "A2").matches
    found = labkit.diagnose(DYNAMIC, worked(), {}, (y + 1, *observed[1:]), "A2")
    assert not found.matches
    with pytest.raises(LabError, match="Pass those as observed"):
        labkit.diagnose(DYNAMIC, worked(), {}, (None, observed[1]), "A2")
    y = tiled(1, -7, dtype=torch.int8)
    assert labkit.diagnose(STATIC, (*worked(), torch.ones(32), None), {}, (y, y), "A2").matches


@pytest.mark.parametrize("chip", ["A2", "950"])
@pytest.mark.parametrize("make", [norms.static, norms.dynamic])
@pytest.mark.parametrize(("error", "right"), [(0, True), (2e-4, False)])
def test_a_serial_float32_sum_is_right_and_a_coarse_root_is_not(chip, make, error, right):
    def inverse_rms(x):
        mean = np.cumsum(x * x, 1, dtype=np.float32)[:, -1:] / np.float32(x.shape[1])
        return np.float32(1 + error) / np.sqrt(mean + np.float32(1e-6))

    random = np.random.default_rng(0)
    shapes = (128, 2048), (128, 2048), 2048, 2048
    arrays = [random.standard_normal(shape).astype(np.float16) for shape in shapes]
    case = make(random, chip, inverse_rms=inverse_rms, arrays=arrays)
    call = make_call(case.operator, case.args, case.kwargs)
    trial = Trial(call, chip_named(chip), dict(zip(call.outputs, case.outputs(), strict=True)))
    expected = call.compute(trial.chip)
    assert count(trial.misses(expected)), "the bound was never needed"
    assert (count(trial.misses(expected, freedoms=trial.freedoms)) == 0) == right


@pytest.mark.parametrize(
    ("chip", "operator", "changes", "words"),
    [
        ("A2", STATIC, {"axis": 0}, "axis is 0"),
        ("A2", STATIC, {"x2": tiled(1, rows=2)}, "x2 has shape"),
        ("A2", STATIC, {"gamma": vector(1, torch.float32)}, "gamma is float32"),
        ("A2", STATIC, {"scales1": torch.ones(1)}, "scales1 has shape"),
        ("A2", STATIC, {"zero_points1": vector(0)}, "zero_points1 is float16"),
        ("A2", STATIC, {"dst_type": 292}, "dst_type"),
        ("950", STATIC, {"zero_points1": vector(0, torch.int8)}, "zero_points1 is int8"),
        ("310P", STATIC, {"x1": tiled(1, dtype=torch.bfloat16)}, "x1 is bfloat16"),
        ("310P", DYNAMIC, {}, "does not offer"),
        ("A2", DYNAMIC, {"output_mask": [False, False]}, "output_mask is"),
        ("A2", DYNAMIC, {"smooth_scale2": vector(1)}, "needs smooth_scale1"),
        ("950", DYNAMIC, {"smooth_scale2": vector(1), "output_mask": [True, False]}, "be True"),
        ("A2", DYNAMIC, {"y_dtype": torch.float8_e4m3fn}, "y_dtype"),
        ("A2", DYNAMIC, {"epsilon": 0.0}, "epsilon"),
    ],
)
def test_refusals(chip, operator, changes, words):
    arguments = dict(zip(("x1", "x2", "gamma"), worked(), strict=True))
    if operator == STATIC:
        arguments |= {"scales1": torch.ones(32), "zero_points1": None}
    with pytest.raises(ContractError, match=words):
        getattr(labkit.backend(chip), operator)(**arguments | changes)


def test_forms_that_are_not_modelled():
    npu = labkit.backend("A2")
    with pytest.raises(NotModelledError, match="one scale"):
        npu.npu_add_rms_norm_quant(*worked(), torch.ones(1), torch.zeros(1).int(), vector(0))
    with pytest.raises(NotModelledError, match="y2 without y1"):
        npu.npu_add_rms_norm_dynamic_quant(*worked(), output_mask=[False, True])
