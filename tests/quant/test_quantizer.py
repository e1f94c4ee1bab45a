"""The public Quantizer, on worked cases and against the recipes and the studies."""

import pytest
import torch

import labkit
from labkit import Quantizer
from labkit.ascend.chips import Habits
from labkit.ascend.vector import quantize_by_peak
from labkit.metrics import sqnr_db
from tests.support.studies import view

X = torch.tensor([[7.0, 0.5, 1.5, -3.5, 14.0], [0.0, 0.0, -28.0, 2.0, 1.75]])


@pytest.mark.parametrize(
    ("settings", "scale", "codes"),
    [
        ({}, [[2], [4]], [[4, 0, 1, -2, 7], [0, 0, -7, 0, 0]]),
        ({"granularity": "tensor"}, [[4]], [[2, 0, 0, -1, 4], [0, 0, -7, 0, 0]]),
        ({"granularity": "tensor", "clip": 0.5}, [[2]], [[4, 0, 1, -2, 7], [0, 0, -8, 1, 1]]),
        ({"clip": 0.5}, [[1], [2]], [[7, 0, 2, -4, 7], [0, 0, -8, 1, 1]]),
        ({"top": 3.5}, [[4], [8]], [[2, 0, 0, -1, 4], [0, 0, -4, 0, 0]]),
        ({"rounding": "floor"}, [[2], [4]], [[3, 0, 0, -2, 7], [0, 0, -7, 0, 0]]),
        (
            {"granularity": "group", "group_size": 4},
            [[1, 2], [4, 0.25]],
            [[7, 0, 2, -4, 7], [0, 0, -7, 0, 7]],
        ),
        (
            {"granularity": "block", "group_size": 3},
            [[4, 2]],
            [[2, 0, 0, -2, 7], [0, 0, -7, 1, 1]],
        ),
    ],
)
def test_four_bit_codes_and_scales_of_a_worked_case(settings, scale, codes):
    found = Quantizer("int", bits=4, **settings).encode(X)
    assert (found.scale.tolist(), found.codes.tolist()) == (scale, codes)


def test_a_channel_is_a_column_of_x_and_a_row_of_a_weight():
    q = Quantizer("int", bits=4, granularity="channel")
    assert (q.encode(X).scale * 7).round(decimals=4).tolist() == [[7, 0.5, 28, 3.5, 14]]
    assert q.encode(X, tensor="weight").scale.tolist() == [[2], [4]]
    assert q.encode(torch.ones(6, 4, 3, 3), tensor="weight").scale.shape == (6, 1)


@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_a_zero_point_spreads_the_range_over_every_code(granularity):
    q, x = Quantizer(bits=4, symmetric=False, granularity=granularity), [[-2.0, 4.9, 28.0]]
    found = q.encode(x)
    assert (found.codes.tolist(), found.zero_point.tolist()) == ([[-8, -5, 7]], [[-7]])
    assert q(x).tolist() == [[-2, 4, 28]]


def test_a_static_scale_comes_from_the_sample():
    q = Quantizer(bits=4, granularity="tensor", static=True)
    assert q([[0.6, 100.0]], sample=[[7.0, 0.0], [1.0, 1.0]]).tolist() == [[1, 7]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["int", "e4m3", "e5m2", "hif8", "fp4"])
def test_a_round_trip_keeps_shape_type_and_zeros_and_leaves_its_input(name, dtype):
    x = torch.tensor([[[0.0, 0.0]], [[4.0, -4.0]]], dtype=dtype)
    copy = Quantizer(name)(x)
    assert copy.dtype == dtype and x.flatten().tolist() == [0, 0, 4, -4]
    torch.testing.assert_close(copy, x)


@pytest.mark.parametrize(
    ("recipe", "q"),
    [
        ("w8a8-dynamic", Quantizer(granularity="channel")),
        ("w4a16", Quantizer(bits=4, granularity="group", storage="fp16")),
        ("hif8", Quantizer("hif8", granularity="channel", top=15)),
        ("mxfp8", Quantizer("e4m3", granularity="mx")),
    ],
)
def test_it_states_a_recipes_weight(recipe, q):
    weight = torch.randn(64, 256, generator=torch.Generator().manual_seed(0)).half()
    stored = labkit.prepare(weight, recipe, dtype="float16").layer.weight
    found = q.encode(weight, tensor="weight")
    assert found.scale.equal(stored.scale)
    assert found.codes.view(torch.uint8).equal(stored.codes.view(torch.uint8))


@pytest.mark.parametrize(
    "settings",
    [
        {"granularity": "block", "group_size": 16, "calibration": "mse", "bits": 3},
        {"granularity": "tensor", "calibration": "percentile", "storage": "bf16 reciprocal"},
        {"granularity": "channel", "format": "e5m2", "storage": "bf16 read-back"},
        {"granularity": "mx", "format": "fp4"},
    ],
)
def test_it_gives_what_the_study_of_scales_shows(settings):
    x = torch.randn(40, 100, generator=torch.Generator().manual_seed(0))
    shown = view("scales", x=x, **settings).compute().sqnr_db
    assert sqnr_db(x, Quantizer(**settings)(x)) == pytest.approx(shown, abs=1e-3)


@pytest.mark.parametrize("name", ["int", "e4m3", "hif8", "fp4"])
def test_it_rounds_as_an_operator_with_plain_habits_does(name):
    q, x = Quantizer(name), torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    found, expected = q.encode(x), quantize_by_peak(x, q.number_format, Habits(q.rounding_rule))
    assert found.scale.equal(expected.scale)
    assert found.codes.view(torch.uint8).equal(expected.codes.view(torch.uint8))


def test_no_code_depends_on_torchs_defaults():
    q = Quantizer(granularity="tensor", calibration="mse")
    expected = q(X)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            found = q(X)
    finally:
        torch.set_default_dtype(torch.float32)
    assert found.equal(expected)


def test_it_is_a_frozen_record():
    q = Quantizer("int", bits=6, granularity="group")
    assert {q: 1}[Quantizer.model_validate_json(q.model_dump_json())] == 1
    assert repr(q.changed(bits=5)) == "Quantizer('int', bits=5, granularity='group')"
    with pytest.raises(ValueError, match="frozen"):
        q.bits = 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Quantizer("float"), "format is 'float'"),
        (lambda: Quantizer(bits=1), "bits is 1"),
        (lambda: Quantizer(bit=4), "no 'bit'. It takes format, bits"),
        (lambda: Quantizer("e4m3", bits=4), "e4m3 has 8"),
        (lambda: Quantizer("e4m3", symmetric=False), "needs the format"),
        (lambda: Quantizer(top=200), "at most int8's largest, 127"),
        (lambda: Quantizer(static=True), "needs the granularity"),
        (lambda: Quantizer(granularity="mx", clip=0.5), "fixes clip"),
        (lambda: Quantizer()([1.0, float("nan")]), "NaN"),
        (lambda: Quantizer()(X, tensor="bias"), "tensor is 'bias'"),
        (lambda: Quantizer()(X, sample=X), "static=True"),
        (lambda: Quantizer(granularity="tensor", static=True)(X, sample=X.T), "2 channels"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(labkit.LabError, match=message):
        call()
