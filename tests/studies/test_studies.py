"""Every study at the limits of its controls, on awkward data, and against worked values."""

import math
import re
import warnings

import numpy as np
import pytest
import torch

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.view import View
from labkit.extras.kernels.diagnosis.causes import FIXES
from labkit.studies import study_named
from labkit.studies.core.maps import peak_map
from tests.support.figures import words_of

WITH_TENSORS = ["error", "scales", "channels", "matmul", "recipes", "fixpipe", "chips", "faults"]


def compute(name, whole=False, **values):
    return View(study_named(name), **values).compute(whole=whole)


def limits(study):
    for name, field in study.settings.model_json_schema()["properties"].items():
        needed = {other: options[0] for other, options in field["when"].items()}
        if field["type"] == "object":
            values = [labkit.Quantizer(bits=2), labkit.Quantizer(bits=16)]
        elif name in ("m", "k", "n") and field["role"] == "data" and field["default"] == 0:
            values = [1]  # the default is all of the layer, and more is refused
        elif name == "channel":
            values = [0, 575]  # the default layer's first and last
        elif name == "custom_format":
            values = ["e1m0", "e7m8", "-1, 0, 1"]
        elif field["type"] == "boolean":
            values = [True, False]
        else:
            values = field.get("enum") or [field["minimum"], field["maximum"]]
        for value in values:
            settings = needed | {name: value}
            if settings.get("accumulator") == "int":
                settings |= {"x_quantizer": "int", "weight_quantizer": "int"}
            if value not in (field["default"], "npu"):
                yield settings


@pytest.mark.parametrize("name", [*WITH_TENSORS, "tiles"])
def test_every_control_works_at_its_limits(name):
    study = study_named(name)
    canvas = Canvas()
    for settings in limits(study):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            sheet = View(study, **settings).sheet()
            assert canvas.render(sheet).startswith(b"\x89PNG") and "modelled" in sheet.origin
            assert "nan" not in sheet.summary.split(), settings


AWKWARD = {
    "zeros": torch.zeros(4, 32),
    "a zero row": torch.cat([torch.zeros(1, 32), torch.linspace(-1, 1, 32)[None]]),
    "one value": torch.tensor(3.0),
    "constant": torch.full((16, 32), -2.0),
    "integers in 3-D": torch.arange(192).reshape(2, 3, 32),
    "float64 NumPy, reversed": np.linspace(-1, 2, 96).reshape(3, 32)[::-1],
    "tiny": torch.linspace(-1e-38, 1e-38, 64).reshape(2, 32),
    "huge": torch.linspace(-1e30, 1e29, 64).reshape(2, 32) / 2,
    "fp8": torch.linspace(-9, 9, 64).reshape(2, 32).to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("name", WITH_TENSORS)
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_data_gives_an_answer_or_a_message(name, kind):
    x = AWKWARD[kind]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            result = View(study_named(name), x=x, weight=x[0] if x.ndim == 3 else x).sheet()
            Canvas().render(result)
    except labkit.LabError as error:
        assert name == "faults" or re.search("overflows b?float16", str(error))
    else:
        assert "nan" not in result.summary.split()


@pytest.mark.parametrize("name", WITH_TENSORS)
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.tensor([[1, 2], [3, math.nan]]), "row 1, column 1"),
        (torch.tensor([[math.inf, 1]]), "row 0, column 0"),
        (torch.ones(0, 2), "empty"),
        ([["a", "b"]], "not a rectangular array"),
        (torch.ones(1).expand(2**29), "over the limit"),
    ],
)
def test_bad_data_names_its_fault(name, x, message):
    with pytest.raises(labkit.LabError, match=message):
        compute(name, x=x, weight=torch.ones(2, 2))


def test_a_transposed_weight_gets_a_hint():
    with pytest.raises(labkit.LabError, match=r"Pass weight\.T"):
        compute("matmul", x=torch.ones(2, 4), weight=torch.ones(4, 3))


def test_a_worked_error():
    # The scale is 1: 14 clips to 7, 0.25 is flushed, and 2.5 goes to 2.
    numbers = compute("error", x=[[14, 0.25, 2.5, 0]], bits=4, clip=0.5).numbers
    assert (numbers["clipped_share"], numbers["flushed_share"]) == (0.25, 0.25)
    assert numbers["sqnr_db"] == pytest.approx(
        10 * math.log10((196 + 0.0625 + 6.25) / (49 + 0.0625 + 0.25))
    )


@pytest.mark.parametrize("bits", [3, 8])
def test_uniform_data_follows_the_noise_theory(bits):
    numbers = compute("error", data="uniform", bits=bits).numbers
    expected = 20 * math.log10(2**bits - 2)
    assert (numbers["sqnr_db"], numbers["theory_db"]) == pytest.approx(
        (expected, expected), abs=0.15
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4},
        {"bits": 5, "symmetric": False},
        {"rounding": "zero"},
        {"rounding": "floor"},
        {"format": "fp4"},
        {"format": "hif8"},
    ],
)
def test_the_curve_from_sorted_values_agrees_with_quantizing_them(settings):
    result = compute("error", clip=0.6, **settings)
    assert result.sweep.sqnr_db[59] == pytest.approx(result.numbers["sqnr_db"], abs=0.02)


def test_the_best_clip_of_normal_values_at_four_bits_is_the_textbooks():
    # Max (1960) gives steps of 0.353 and 0.335, and 18.9 and 19.4 dB, for 15 and 16 even levels.
    # int4 has 16 levels with one at zero, so it lies between the two.
    numbers = compute("error", data="normal", bits=4).numbers
    assert 0.33 < numbers["best_clip"] * numbers["peak"] / 7 < 0.36
    assert 18.9 < numbers["best_sqnr_db"] < 19.4


def test_a_setting_without_an_operator_is_labelled():
    assert "through npu_quantize" in compute("error", chip="A2").origin
    assert "no operator of A2 offers" in compute("error", chip="A2", bits=5).origin


@pytest.mark.parametrize(
    ("granularity", "shape", "bits"),
    [
        ("tensor", (128, 256), 32 / 2**15),
        ("token", (1, 256), 1 / 8),
        ("channel", (128, 1), 1 / 4),
        ("group", (1, 32), 1),
        ("block", (32, 32), 1 / 32),
    ],
)
def test_each_granularity_equals_plain_fake_quantization(granularity, shape, bits):
    x = torch.randn(128, 256) * torch.rand(128, 1) * torch.rand(256)
    scale = (
        torch.kron(torch.nn.functional.max_pool2d(x.abs()[None], shape)[0], torch.ones(shape)) / 31
    )
    error = (x / scale).round() * scale - x
    numbers = compute("scales", x=x, bits=6, granularity=granularity, group_size=32).numbers
    assert numbers["sqnr_db"] == pytest.approx(
        10 * math.log10(x.square().sum() / error.square().sum()), abs=1e-3
    )
    assert numbers["bits_per_value"] == 6 + bits


@pytest.mark.parametrize("granularity", ["tensor", "token"])
def test_percentile_calibration_clips_what_lies_beyond_it(granularity):
    x = torch.tensor([[127.0] * 99 + [-254]])
    numbers = compute(
        "scales", x=x, granularity=granularity, calibration="percentile", percentile=99
    ).numbers
    assert numbers["sqnr_db"] == pytest.approx(10 * math.log10((99 * 127**2 + 254**2) / 126**2))


def test_mse_calibration_and_e8m0_scales_at_four_bits():
    tables = compute("scales", data="normal", bits=4).tables
    plain, _, best = tables["calibration"]["sqnr_db"]
    storage = dict(zip(tables["storage"]["choice"], tables["storage"]["sqnr_db"], strict=True))
    assert best > plain + 1 and 0.5 < plain - storage["e8m0"] < 6


def test_recipes_that_the_chip_refuses_are_grey_but_placed():
    table = compute("recipes", chip="310P").tables["recipes"]
    usable = {
        name for name, refusal in zip(table["recipe"], table["refusal"], strict=True) if not refusal
    }
    assert usable == {"w8a8-static", "w8a8-dynamic", "w8a16", "w16a16"}
    assert min(table["sqnr_db"]) > 10


def test_upstreams_golden_is_right_only_on_its_own_inputs():
    assert compute("fixpipe", largest=5, scale=2).numbers["golden_wrong_share"] == 0
    # Sums of 1024 products have a deviation of 173,000, so 70% lie beyond 65504.
    assert compute("fixpipe").numbers["golden_inf_share"] == pytest.approx(0.705, abs=0.02)
    assert compute("fixpipe", scale=1).numbers["word"] == f"{70369809530880:#018x}"


def test_tiles_that_do_not_fit_name_the_buffer():
    result = compute("tiles", m=256, n=256)
    assert result.numbers["L0C_share"] == 2 and "Shrink mL0 x nL0" in result.summary


@pytest.mark.parametrize("fault", FIXES)
def test_each_fault_in_the_menu_is_diagnosed(fault):
    assert fault in compute("faults", fault=fault).numbers["causes"].split()


@pytest.mark.parametrize("name", ["error", "scales", "matmul"])
def test_a_preview_says_so_and_is_near_the_whole(name):
    x, weight = torch.randn(600, 2048), torch.randn(700, 2048)
    x[123, 45] = 300
    view = View(study_named(name), x=x, weight=weight)
    preview, whole = view.sheet(), view.sheet(whole=True)
    assert preview.preview and not whole.preview
    for key in ("sqnr_db", "median_token_sqnr_db"):
        assert preview.numbers[key] == pytest.approx(whole.numbers[key], abs=0.3)
    assert "PREVIEW" in words_of(preview) and "PREVIEW" not in words_of(whole)


def test_one_outlier_never_vanishes_from_a_heat_map():
    x = torch.zeros(1001, 2003)
    x[-1, -1] = 7
    cells = peak_map(x, "size").columns
    assert cells["size"][-1] == cells["size"].sum() == 7
    assert (cells["row"][-1], cells["column"][-1]) == (1000, 2002)


@pytest.mark.parametrize(
    ("name", "slider", "function"),
    [
        ("error", "clip", "error.distribution"),
        ("matmul", "clip", "core.layer._transform"),
        ("scales", "percentile", "scales.sample_blocks"),
    ],
)
def test_a_move_does_not_recompute_what_it_left_alone(monkeypatch, name, slider, function):
    view = View(study_named(name))
    before = view.compute()
    monkeypatch.setattr(f"labkit.studies.{function}", None)
    view.update(**{slider: 0.5 if slider == "clip" else 95})
    assert str(view.compute().tables) != str(before.tables)
