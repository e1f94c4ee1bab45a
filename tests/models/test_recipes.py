import pytest
import torch

import labkit
from labkit.data.samples import bundled_layer
from labkit.explorer.context import Context
from labkit.metrics import sqnr_db
from labkit.quant.transform import channel_stats
from labkit.recipes import recipes
from labkit.recipes.core.layer import Options, choose_transform
from labkit.studies.core.layer import LayerSettings, evaluate, operands

# On normal data: 6 dB a bit less about 7 for the peak's reach, 31.5 dB for three mantissa bits
# (less under MX, which clips), and 3 dB less where both sides are rounded.
EXPECTED_DB = {
    **{"w8a8-dynamic": 40, "w8a8-static": 38, "w8a16": 43, "w4a16": 19, "w4a8": 18},
    **{"fp8": 29, "hif8": 28, "mxfp8": 27.5, "mxfp4": 16},
}


@pytest.mark.parametrize("recipe", recipes())
@pytest.mark.parametrize("front", [{}, {"smooth": 0.5, "rotate": True}])
def test_each_recipe_has_the_accuracy_of_its_bits(recipe, front):
    x, weight, bias = torch.randn(2, 40, 256), torch.randn(64, 256), torch.randn(64)
    chip = recipes()[recipe].home_chip
    y = labkit.prepare(
        weight, recipe, bias=bias, calibration=x, dtype="float16", chip=chip, **front
    )(x)
    assert y.shape == (2, 40, 64)
    assert sqnr_db(x @ weight.T + bias, y) == pytest.approx(EXPECTED_DB[recipe], abs=1.5)


@pytest.mark.parametrize("recipe", recipes())
def test_the_budgets_terms_sum_to_the_error(recipe):
    context, settings = Context({}), LayerSettings(smooth=0.3, rotate=True)
    data, scheme = operands(context, settings), recipes()[recipe]
    found = evaluate(
        context, data, settings, scheme, labkit.backend(scheme.home_chip), Options(torch.half, 0.5)
    )
    x, weight = bundled_layer("outlier-channels")
    error = found.trace["y"].double() - x.double() @ weight.double().T
    torch.testing.assert_close(sum(found.budget.terms.values()), error, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("x", "weight", "settings", "cause"),
    [
        ([127, 0.5], [127, 127], {}, "activation_rounding"),
        ([255, 0], [127, 127], {"clip": 127 / 255}, "activation_clipping"),
        ([0, 127], [127, 0.5], {}, "weight_rounding"),
        ([127, 0], [127, 0], {}, "output_cast"),
    ],
)
def test_an_error_with_one_source_falls_on_that_term(x, weight, settings, cause):
    numbers = labkit.explore("matmul", x=[x], weight=[weight], chip="A2", **settings).numbers
    assert numbers[f"{cause}_share"] == pytest.approx(1, abs=0.02)


def test_smoothing_and_rotation_leave_the_float_output_alone():
    x, weight = (tensor.double() for tensor in bundled_layer("outlier-tokens"))
    transform = choose_transform(channel_stats(x), weight, 0.5, True)
    assert sqnr_db(x @ weight.T, transform.activations(x) @ transform.weight(weight).T) > 250
    assert transform.activations(x).abs().max() < x.abs().max() / 10


def test_smoothing_meets_in_the_middle():
    transform = choose_transform(
        channel_stats(torch.tensor([[16.0, 0.0]])), torch.ones(1, 2), 0.5, False
    )
    assert transform.factors.tolist() == [4, 1]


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
