"""The error budget blames the right term, for every recipe."""

import pytest
import torch

from labkit.explorer.view import View
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named

# For each recipe's x and weight: a peak that makes the scale 1, and a value that lies halfway
# between two codes. 16-bit x has no peak to speak of, and its ties lie beyond 11 bits.
INT8, INT4, E4M3, FP4 = (127, 0.5), (7, 0.5), (448, 17), (6, 2.5)
HIF8, FLOAT16 = (15, 8.5), (1, 1 + 2**-11)
GRIDS = {
    "w8a8-dynamic": (INT8, INT8),
    "w8a8-static": (INT8, INT8),
    "w4a16": (FLOAT16, INT4),
    "w4a8": (INT8, INT4),
    "w8a16": (FLOAT16, INT8),
    "fp8": (E4M3, E4M3),
    "hif8": (HIF8, HIF8),
    "mxfp4": (FP4, FP4),
    "mxfp8": (E4M3, E4M3),
    "fp8-block": (E4M3, E4M3),
    "w16a16": (FLOAT16, FLOAT16),
}


def shares(recipe, x, weight, **settings):
    """Each row is padded to 32 values, and repeated to suit every operator."""
    x, weight = (
        torch.tensor([*row, *[0.0] * (32 - len(row))]).repeat(72, 1) for row in (x, weight)
    )
    values = {"x": x, "weight": weight, "recipe": recipe, "chip": RECIPES[recipe].scheme.home_chip}
    return View(study_named("matmul"), **values | {"dtype": "float16"} | settings).compute().shares


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tie_on_one_side_falls_on_that_side(recipe):
    (x_peak, x_tie), (w_peak, w_tie) = GRIDS[recipe]
    # Each peak meets a zero, so the output is the product in the last place alone.
    in_x = shares(recipe, [x_peak, 0, x_tie], [0, w_peak, 1])
    in_weight = shares(recipe, [x_peak, 0, 1], [0, w_peak, w_tie])
    assert in_x["activation_rounding_share"] == pytest.approx(1, abs=0.01)
    assert in_weight["weight_rounding_share"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sum_too_long_for_bfloat16_falls_on_the_cast(recipe):
    (x_peak, _), (w_peak, _) = GRIDS[recipe]
    # Every factor is a code, but their sum has more than 8 bits, and is not a multiple of 2.
    x, weight = [x_peak, 0, 1, *[4.0] * 28], [0, w_peak, 1, *[4.0] * 28]
    assert shares(recipe, x, weight, dtype="bfloat16")["output_cast_share"] == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize(
    ("recipe", "x", "settings"),
    [("w8a8-static", 255, {"clip": 127 / 255}), ("mxfp8", 500, {}), ("mxfp4", 7.5, {})],
)
def test_a_value_past_the_grid_falls_on_clipping(recipe, x, settings):
    found = shares(recipe, [x], [1.0, GRIDS[recipe][1][0]], **settings)
    assert found["activation_clipping_share"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("x", "weight", "operand"), [(1.875, 1, "activation"), (1, 1.875, "weight")]
)
def test_mxfp8s_saturation_is_clipping_of_that_operand(x, weight, operand):
    # The scale is 2^-8, which makes 480 of 1.875, and the largest code is 448.
    found = shares("mxfp8", [x] * 32, [weight] * 32)
    assert found[f"{operand}_clipping_share"] == pytest.approx(1)


def test_a_scale_cut_to_19_bits_falls_on_truncation():
    step = 1 + 2**-10 - 2**-16  # 19 bits keep 1
    found = shares("w8a8-static", [127, 0, 1], [0, 127 * step, step])
    assert found["scale_truncation_share"] == pytest.approx(1, abs=0.01)
