import pytest
import torch

import labkit
from labkit.files.samples import bundled_layer
from labkit.metrics import sqnr_db
from labkit.quant.recipes import RECIPES

# On normal data: 6 dB a bit less about 7 for the peak's reach, 31.5 dB for three mantissa bits
# (less under MX, which clips), and 3 dB less where both sides are rounded.
EXPECTED_DB = {
    **{"w8a8-dynamic": 40, "w8a8-static": 38, "w8a16": 43, "w4a16": 19, "w4a8": 18},
    **{"fp8": 29, "hif8": 28, "mxfp8": 27.5, "mxfp4": 16, "fp8-block": 29},
    "w16a16": 69,  # three roundings to float16, each of 73.7 dB
}


def factors_of(layer):
    return layer.transform.weight(torch.ones(layer.layer.shape[1])).tolist()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("front", [{}, {"smooth": 0.5, "rotate": True}])
def test_each_recipe_has_the_accuracy_of_its_bits(recipe, front):
    x, weight, bias = torch.randn(2, 40, 256), torch.randn(64, 256), torch.randn(64)
    chip = RECIPES[recipe].scheme.home_chip
    y = labkit.prepare(
        weight, recipe, bias=bias, calibration=x, dtype="float16", chip=chip, **front
    )(x)
    assert y.shape == (2, 40, 64)
    assert sqnr_db(x @ weight.T + bias, y) == pytest.approx(EXPECTED_DB[recipe], abs=1.5)


def test_smoothing_and_rotation_leave_the_float_output_alone():
    x, weight = (tensor.double() for tensor in bundled_layer("outlier-tokens"))
    transform = labkit.prepare(weight, calibration=x, smooth=0.5, rotate=True).transform
    assert sqnr_db(x @ weight.T, transform.activations(x) @ transform.weight(weight).T) > 250
    assert transform.activations(x).abs().max() < x.abs().max() / 10


def test_smoothing_meets_in_the_middle():
    layer = labkit.prepare(torch.ones(1, 2), calibration=[[16.0, 0.0]], smooth=0.5, chip="A2")
    assert factors_of(layer) == [4, 1]


def test_smoothing_takes_each_peak_whatever_its_sign():
    x, weight = torch.tensor([[-16.0, 9], [1, 1]]), torch.tensor([[1.0, -4], [1, 1]])
    layer = labkit.prepare(weight, calibration=x, smooth=0.5, chip="A2")
    assert factors_of(layer) == [4, 1.5]  # sqrt(16 / 1) and sqrt(9 / 4)


def test_a_zero_row_gives_the_bias():
    layer = labkit.prepare(torch.randn(3, 2), bias=[0.5, -1, 2], chip="A2")
    y = layer(torch.tensor([[0.0, 0], [127, -3]]))
    assert y[0].tolist() == [0.5, -1, 2] and y.isfinite().all()


def test_a_zero_point_gains_a_bit_on_one_sided_activations():
    x, weight = torch.rand(64, 128), torch.randint(-1, 2, (32, 128)).float()
    options = {"calibration": x, "dtype": "float16", "chip": "A2"}
    plain, shifted = (
        sqnr_db(x @ weight.T, labkit.prepare(weight, "w8a8-static", asymmetric=on, **options)(x))
        for on in (False, True)
    )
    assert shifted - plain == pytest.approx(6, abs=1)


def test_310p_runs_per_token_w8a8_through_its_own_operator():
    x, weight = torch.randn(80, 256), torch.randn(64, 256)
    assert sqnr_db(x @ weight.T, labkit.prepare(weight, chip="310P")(x)) == pytest.approx(
        40, abs=1.5
    )


def test_fused_weights_share_their_smoothing_factors():
    x, q, k = torch.tensor([[16.0, 4.0]]), torch.tensor([[1.0, 1.0]]), torch.tensor([[4.0, 0.25]])
    for weight, other in ((q, k), (k, q)):
        layer = labkit.prepare(weight, calibration=x, smooth=0.5, fused_with=[other], chip="A2")
        assert factors_of(layer) == [2, 2]  # sqrt(16 / 4) and sqrt(4 / 1)


@pytest.mark.parametrize("method", ["ssz", "gptq", "gptq-ordered"])
def test_each_method_beats_min_max_on_rows_that_it_has_not_seen(method):
    x, weight = (tensor.float() for tensor in bundled_layer("outlier-channels"))
    seen, unseen, weight = x[:192], x[192:], weight[:128]
    plain, better = (
        sqnr_db(
            unseen @ weight.T, labkit.prepare(weight, "w4a16", calibration=seen, method=m)(unseen)
        )
        for m in ("min-max", method)
    )
    assert better > plain + 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"smoth": 0.5}, "no keyword .smoth.. Its transforms are smooth, rotate"),
        ({"smooth": 2}, "must lie in 0..1"),
        ({"method": "awq"}, "Choose from min-max"),
        ({"method": "gptq"}, "need calibration"),
        ({"method": "ssz", "recipe": "mxfp8"}, "needs integer weights"),
        ({"fused_with": [torch.ones(2, 3)]}, "last size must be 32"),
    ],
)
def test_a_bad_option_names_its_fix(options, message):
    with pytest.raises(labkit.LabError, match=message):
        labkit.prepare(torch.ones(32, 32), **options)


def test_the_explorer_judges_gptq_on_the_half_that_it_was_not_fitted_to():
    x, weight = torch.randn(32, 64) @ torch.randn(64, 64), torch.randn(16, 64)
    options = {
        "recipe": "w4a16",
        "group_size": 32,
        "method": "gptq",
        "dtype": "float16",
        "chip": "A2",
    }

    def output(rows, calibration):
        return labkit.prepare(weight, calibration=calibration, **options)(rows)

    held_out = sqnr_db(x @ weight.T, torch.cat([output(x[:16], x[16:]), output(x[16:], x[:16])]))
    shown = labkit.explore("matmul", x=x, weight=weight, **options).numbers["sqnr_db"]
    assert shown == pytest.approx(held_out, abs=0.01)
    assert sqnr_db(x @ weight.T, output(x, x)) > shown + 3
