"""npu_quantize on older releases of torch_npu, and the quantizers with NZ layout."""

from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit.ascend.layouts import NZ, format_of, tagged
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import NotModelledError

X, STEP = torch.tensor([[1.0, 2.0, 5.0], [-4.0, 3.0, 7.0]]), torch.tensor([2.0])
ZERO = torch.tensor([10], dtype=torch.int32)


def older_quantize(*args, **kwargs):
    Quantize(*args, **kwargs).check_older_release()
    return labkit.backend("A2").npu_quantize(*args, **kwargs)


OLDER = SimpleNamespace(
    torch_npu=SimpleNamespace(npu_quantize=older_quantize), defaults_of=lambda name: {}
)


@pytest.mark.parametrize("axis", [0, 1, 5])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32])
def test_one_scale_and_a_plain_dtype_are_sent_as_older_releases_need(dtype, axis):
    y = Quantize(X, STEP, ZERO, dtype, axis).launch(OLDER)
    assert (y.tolist(), y.dtype) == ([[10, 11, 12], [8, 12, 14]], dtype)


def test_a_vector_and_scales_by_row_are_sent_too():
    assert Quantize(X[0], STEP, None, torch.int8).launch(OLDER).tolist() == [0, 1, 2]
    by_row = Quantize(X, torch.tensor([1.0, 0.5]), None, 1, 0)
    assert by_row.launch(OLDER).tolist() == [[1, 2, 5], [-8, 6, 14]]


def test_the_multiply_mode_still_packs_int4():
    call = Quantize(torch.ones(1, 8), STEP, None, torch.int32, -1, False)
    assert call.launch(OLDER).tolist() == [[0x22222222]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Quantize(X, STEP, None, torch.qint8), "each of the 3 indices of axis 1, but has 1"),
        (Quantize(X, STEP.repeat(3), None, torch.int8), "dtype is 'int8', but must be 'qint8'"),
        (Quantize(X, STEP.repeat(3), None, torch.float8_e4m3fn), "dtype is 'float8_e4m3fn'"),
        (Quantize(X[0], STEP, None, torch.qint8), "axis is 1"),
    ],
)
def test_what_older_releases_refuse(call, message):
    with pytest.raises(labkit.ContractError, match=f"older releases.*{message}"):
        call.check_older_release()


def test_an_nz_weight_stays_nz_when_it_is_packed():
    weight, a2 = tagged(torch.ones(1, 256, 8), NZ), labkit.backend("A2")
    y = a2.npu_quantize(weight, torch.ones(1), None, torch.quint4x2, -1, False)
    assert (y.unique().tolist(), format_of(y)) == ([0x11111111], NZ)
    with pytest.raises(NotModelledError, match="NZ layout"):
        a2.npu_quantize(weight, STEP, None, torch.quint4x2, -1, False)


@pytest.mark.parametrize(
    ("name", "dtype", "rest"),
    [
        ("npu_quantize", torch.half, (STEP, None, torch.qint8)),
        ("npu_anti_quant", torch.int8, (STEP,)),
        ("npu_dynamic_quant", torch.half, ()),
        ("npu_dynamic_block_quant", torch.half, ()),
        ("npu_dynamic_mx_quant", torch.half, ()),
        ("npu_trans_quant_param", torch.float32, ()),
    ],
)
def test_the_other_forms_refuse_nz(name, dtype, rest):
    with pytest.raises(labkit.ContractError, match="is in NZ layout, but must be ND"):
        getattr(labkit.backend("950"), name)(tagged(torch.ones(2, 32, dtype=dtype), NZ), *rest)
