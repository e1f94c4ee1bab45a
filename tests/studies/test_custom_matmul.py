"""Any matmul. The reference SQNRs were worked out in float64 NumPy on the default layer."""

import math

import numpy as np
import pytest
import torch

import labkit
from labkit import LabError, Quantizer
from labkit.quant.recipes import RECIPES
from tests.support.page import Page
from tests.support.studies import small_layer, view

PER_TOKEN, PER_CHANNEL = Quantizer(), Quantizer(granularity="channel")
INT8 = {"x_quantizer": PER_TOKEN, "weight_quantizer": PER_CHANNEL}


def grouped(format, size, **settings):
    return Quantizer(format, granularity="group", group_size=size, **settings)


def sqnr_db(**values):
    return view("matmul", **values).compute().sqnr_db


def tensors(**values):
    return view("matmul", **values).compute().tensors


@pytest.mark.parametrize(
    ("x", "weight", "expected"),
    [
        (PER_TOKEN, PER_CHANNEL, 28.32),
        (Quantizer(bits=6), Quantizer(bits=6, granularity="channel"), 16.10),
        (grouped("int", 128), PER_CHANNEL, 33.81),
        (None, grouped("int", 64, bits=4), 20.49),
        (None, grouped("nf4", 64), 23.22),
        (Quantizer("e3m4"), Quantizer("e3m4", granularity="channel"), 39.16),
        (grouped("e4m3", 128), Quantizer("e4m3", granularity="block"), 33.11),
    ],
)
def test_pairs_of_quantizers_meet_the_reference(x, weight, expected):
    numbers = labkit.explore("matmul", x_quantizer=x, weight_quantizer=weight).numbers
    assert numbers["sqnr_db"] == pytest.approx(expected, abs=0.05)
    assert numbers["output_cast_share"] == 0
    assert abs(numbers["accumulator_share"]) < 1e-12  # float64 rounds integer sums' scaling


@pytest.mark.parametrize(
    ("accumulator", "expected"),
    [("float16", [61.56, 68.73, 73.68]), ("bfloat16", [43.52, 50.60, 55.64])],
)
def test_accumulators_meet_the_reference(accumulator, expected):
    for k_tile, wanted in zip((16, 128, 576), expected, strict=True):
        numbers = labkit.explore("matmul", accumulator=accumulator, k_tile=k_tile).numbers
        assert numbers["sqnr_db"] == pytest.approx(wanted, abs=0.05)
        assert numbers["accumulator_share"] == pytest.approx(1)


@pytest.mark.parametrize("accumulator", ["float16", "float32"])
def test_a_float_accumulator_has_numpys_bits(accumulator):
    random = np.random.RandomState(0)
    x, weight = (random.randn(rows, 50).astype("float32") for rows in (64, 48))
    x[:8] *= 1e-6  # these totals are subnormal in float16
    total = np.zeros((64, 48))
    for at in range(0, 50, 8):
        tile = x[:, at : at + 8].astype(float) @ weight[:, at : at + 8].astype(float).T
        total = (total + tile).astype(accumulator).astype(float)
    found = tensors(x=x, weight=weight, accumulator=accumulator, k_tile=8)
    assert np.array_equal(found["output"].numpy(), total)


# The peaks of 127 make both scales 1. The products are 16129 three times, and then -16129.
WORKED = {"x": torch.full((1, 4), 127.0), "weight": torch.tensor([[127.0, 127, 127, -127]])} | INT8


@pytest.mark.parametrize(
    ("bits", "overflow", "k_tile", "expected"),
    [
        (16, "wrap", 1, 32258),  # 48387 wraps to -17149, and the last product wraps it back
        (16, "saturate", 1, 32767 - 16129),
        (16, "saturate", 2, 32258),  # no total at the end of a tile is too large
        (15, "wrap", 4, 32258 - 2**15),
        (15, "saturate", 4, 16383),
    ],
)
def test_integers_wrap_or_saturate(bits, overflow, k_tile, expected):
    found = tensors(**WORKED, accumulator=f"int{bits}", overflow=overflow, k_tile=k_tile)
    assert found["output"].item() == expected
    assert found["exact"].item() == 32258


def test_the_headroom_is_that_of_the_largest_running_total():
    found = view("matmul", **WORKED, accumulator="int", accumulator_bits=16, k_tile=1).compute()
    assert found.accumulator == "int16"
    assert found.headroom_bits == pytest.approx(15 - math.log2(48387))


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"accumulator": "int16"}, "x has none"),
        (INT8 | {"accumulator": "int", "weight_quantizer": grouped("int", 64)}, "changes along K"),
        (INT8 | {"accumulator": "int", "x_quantizer": PER_CHANNEL}, "changes along K"),
        ({"accumulator": "float16", "x": 300 * torch.ones(1, 1), "weight": 300 * torch.ones(1, 1)},
         "float16 accumulator overflows"),
        ({"m": 257}, "has only 256 rows"),
        ({"k": 577}, "has only 576 columns"),
        ({"data": "normal", "m": 2**14, "k": 2**16}, "over the limit"),
    ],
)  # fmt: skip
def test_what_cannot_be_run_is_refused(values, words):
    with pytest.raises(LabError, match=words):
        sqnr_db(**values)


@pytest.mark.parametrize("recipe", RECIPES)
def test_picking_custom_keeps_the_numbers_of_the_recipe_on_screen(recipe):
    options = {"clip": 0.6, "asymmetric": True, "group_size": 32, "method": "ssz", "smooth": 0.5}
    found = view("matmul", **small_layer(), recipe=recipe, **options)
    before = found.compute()
    found.update(recipe="custom")
    after = found.compute()
    assert after.numbers == before.numbers
    assert after.origin.endswith(f"run by the operators of {recipe}")
    found.update(recipe=recipe)
    assert found.settings == view("matmul", recipe=recipe, **options).settings


def test_plain_arithmetic_says_so_and_is_a_refusal_only_on_a_named_chip():
    six = {"x_quantizer": Quantizer(bits=6), "dtype": "float16"}
    free, named = (view("matmul", **six, chip=chip).compute() for chip in ("auto", "A2"))
    assert "plain arithmetic" in free.origin
    assert (bool(free.refusal), bool(named.refusal), free.servable) == (False, True, False)
    assert "w8a8-dynamic" in view("matmul", **INT8, dtype="bfloat16").compute().origin


def test_uncast_int8_is_summed_by_the_chips_operator():
    found = view("matmul", **WORKED, chip="A2").compute()
    assert found.origin.startswith("modelled on the CPU as Ascend A2; npu_quant_matmul sums")
    assert (found.tensors["output"].item(), found.refusal) == (32258, "")


def test_very_many_tiles_wait_for_run(monkeypatch):
    monkeypatch.setattr("labkit.studies.core.matmul._QUICK_ROUNDINGS", 10**7)
    assert f"{256 * 576 * 576:,} times" in view("matmul", accumulator="float16", k_tile=1).cost
    assert view("matmul", accumulator="float16", k_tile=16).cost is None


def test_a_click_on_a_token_opens_its_output():
    explorer = labkit.explore("matmul", accumulator="float16")
    Page(explorer).click(29, panel="Error by token")
    assert explorer.code.startswith("labkit.explore('output'")
    assert "token=29" in explorer.code
    assert "accumulator='float16'" in explorer.code


@pytest.mark.parametrize(
    "values",
    [
        *({"recipe": recipe} for recipe in RECIPES if recipe != "w8a8-static"),
        {"asymmetric": True},
        {"x_quantizer": Quantizer(bits=5, symmetric=False, granularity="channel")},
        {"weight_quantizer": Quantizer("nf4", granularity="block", group_size=24)},
    ],
    ids=str,
)
def test_the_tensors_fit_together(values):
    layer = small_layer()
    bias = torch.linspace(-1, 1, len(layer["weight"]))
    found = tensors(**layer, bias=bias, **values)
    exact = layer["x"].double() @ layer["weight"].double().T + bias
    torch.testing.assert_close(found["exact"], exact)
    torch.testing.assert_close(found["error"], found["output"] - exact)
    for name in ("x", "weight"):
        if f"{name}_codes" in found:
            steps = found[f"{name}_codes"].double() - found.get(f"{name}_zero_point", 0)
            torch.testing.assert_close(steps * found[f"{name}_scale"], found[f"{name}_seen"])
    product = found["x_seen"] @ found["weight_seen"].T + bias
    assert (found["output"] - product).norm() < 0.01 * product.norm()


def test_static_scales_come_from_the_calibration_rows_and_clip():
    x, static = torch.tensor([[7.0, 20.0]]), Quantizer(bits=4, granularity="tensor", static=True)
    values = {"x": x, "weight": torch.eye(2), "calibration": x[:, :1].repeat(1, 2)}
    found = view("matmul", **values, x_quantizer=static).compute()
    assert found.tensors["output"].tolist() == [[7, 7]]
    assert found.largest_cause == "activation clipping"


def test_pieces_and_previews_keep_the_scales_of_the_whole(monkeypatch):
    values = {
        "data": "outliers",
        "x_quantizer": Quantizer(bits=5, granularity="channel", rounding="stochastic"),
        "weight_quantizer": Quantizer(bits=4, granularity="block", group_size=48),
    }
    whole = view("matmul", **values).compute()
    monkeypatch.setattr("labkit.studies.core.layer.PIECE", 1)
    assert sqnr_db(**values) == pytest.approx(whole.sqnr_db, abs=1e-9)
    monkeypatch.setattr("labkit.studies.core.layer._WHOLE_PRODUCTS", 1)
    preview = view("matmul", **values).compute()
    assert preview.preview == "72 of 256 tokens"
    tokens = preview.by_token.index
    assert np.allclose(preview.by_token.sqnr_db, whole.by_token.sqnr_db[tokens])


def test_sizes_draw_synthetic_data_and_cut_a_layer():
    drawn = tensors(data="laplace", m=64, k=4096, n=8, accumulator="exact")
    assert (drawn["x_seen"].shape, drawn["output"].shape) == ((64, 4096), (64, 8))
    assert drawn["x_seen"].abs().mean() == pytest.approx(1, abs=0.01)  # a normal's is 0.8
    x, weight = small_layer().values()
    bias = torch.arange(len(weight)).float()
    cut = sqnr_db(x=x, weight=weight, bias=bias, calibration=2 * x, m=3, k=64, n=16)
    x, weight = x[:, :64], weight[:16, :64]
    assert cut == sqnr_db(x=x[:3], weight=weight, bias=bias[:16], calibration=2 * x)


def test_remedies_offer_a_wider_accumulator_and_never_the_baseline():
    offered = view("matmul", **small_layer(), accumulator="bfloat16").remedies()
    assert offered[0].changes == {"accumulator": "float32"}
    offered = view("matmul", **small_layer(), recipe="w4a16").remedies()
    assert offered
    assert all(remedy.changes.get("recipe") != "w16a16" for remedy in offered)


def test_recipes_takes_calibration_rows_and_never_calls_16_bits_the_best():
    layer = small_layer()
    own, other = (
        view("recipes", **layer, **rows).compute()
        for rows in ({}, {"calibration": 16 * layer["x"]})
    )
    assert other.each["w8a8-static_sqnr_db"] < own.each["w8a8-static_sqnr_db"] - 18
    assert max(own.each, key=own.each.get) == "w16a16_sqnr_db"
    assert own.best_recipe == "w8a16"


def test_a_failing_function_is_named_and_the_last_figure_is_out_of_date():
    def halves(x):
        if x.abs().max() < 2:
            raise ValueError("too quiet")
        return (2 * x).round() / 2

    explorer = labkit.explore("matmul", data="normal", x_quantizer=halves)
    # Rounding to halves adds a noise of 0.5² / 12 to values of variance 1.
    assert explorer.numbers["sqnr_db"] == pytest.approx(10 * math.log10(48), abs=0.1)
    page = Page(explorer)
    page.move("data", "uniform")
    assert "halves raised ValueError" in page.errors["control:data"]
    assert not page.state["current"]
