"""One output of the matmul: worked cases, NumPy, and the bits of the whole matmul."""

import numpy as np
import pytest
import torch

import labkit
from labkit import Quantizer
from labkit.quant.recipes import RECIPES
from labkit.studies.core.focus import Focus
from tests.support.figures import misplaced_words
from tests.support.page import Page
from tests.support.studies import small_layer, view


def padded(*rows):
    return torch.nn.functional.pad(torch.tensor(rows, dtype=torch.float16), (0, 32 - len(rows[0])))


def worked(**values):
    # x's scale is 254 / 127 = 2, and the weight's is 1.
    x, weight = padded([0.5, 254, 5.5, -7.5]), padded(*[[127.0, 1, 2, 3.25]] * 32)
    return view("output", x=x, weight=weight, token=0, column=1, recipe="w8a8-dynamic", **values)


def test_a_worked_output():
    found = worked().compute()
    table = found.products
    assert table.x_code[:4].tolist() == [0, 127, 3, -4] and set(table.x_scale) == {2}
    assert table.weight_code[:4].tolist() == [127, 1, 2, 3] and set(table.weight_scale) == {1}
    assert found.exact == 63.5 + 254 + 11 - 24.375
    assert (found.accumulator, found.scaled, found.output) == (127 + 6 - 12, 242, 242)
    assert table.error[:4].tolist() == [-63.5, 0, 1, 0.375] and found.error == -62.125
    assert (found.channel, found.worst_channel) == (1, 0)
    assert found.summary.startswith("Input channel 1 set x's scale: its peak of 254")


def test_a_static_scale_is_set_by_the_calibration_rows():
    found = worked(calibration=padded([1.0, 1, 1, 1, 508]), bias=torch.full((32,), 8.0))
    found.update(recipe="w8a8-static")
    found = found.compute()  # the scale is 4, so the codes are 0, 64 (a tie), 1 and -2
    assert (found.channel, found.accumulator, found.output) == (4, 64 + 2 - 6, 4 * 60 + 8)
    assert found.exact == 312.125
    assert dict(zip(found.steps.step, found.steps.value, strict=True))["Folded bias"] == 8 / 4


def test_the_weights_most_harmful_group_is_named():
    x, weight = torch.ones(1, 64), torch.full((32, 64), 0.875)
    weight[:, 40] = 14  # the second group's scale is 2, which rounds its other 31 values to 0
    found = view("output", x=x, weight=weight, recipe="w4a16", group_size=32).compute()
    assert (found.channel, found.scale_of, found.error) == (40, "weight", -31 * 0.875)
    assert "the weight's scale for channels 32 to 63" in found.summary
    x[0, 50] = 100
    found = view("output", x=x, weight=weight, recipe="w4a16", group_size=32).compute()
    assert (found.channel, found.scale_channel, found.error) == (50, 40, -130 * 0.875)
    assert found.summary.startswith("Input channel 50 does the damage: x is 100 there")


def test_smoothed_codes_agree_with_numpy():
    layer = small_layer()
    x, weight = (layer[name].double().numpy() for name in ("x", "weight"))
    factors = np.sqrt(np.abs(x).max(0) / np.abs(weight).max(0))
    rows = x[3] / factors, weight[9] * factors
    scales = [np.abs(row).max() / 127 for row in rows]
    codes = [np.round(row / scale) for row, scale in zip(rows, scales, strict=True)]
    both = {"x_quantizer": Quantizer(), "weight_quantizer": Quantizer(granularity="channel")}
    found = view("output", **layer, **both, smooth=0.5, token=3, column=9).compute()
    assert np.array_equal([found.products.x_code, found.products.weight_code], codes)
    assert found.exact == pytest.approx(x[3] @ weight[9], rel=1e-12)
    assert found.output == pytest.approx(codes[0] @ codes[1] * np.prod(scales), rel=1e-6)
    assert found.products.error.sum() == pytest.approx(found.error, rel=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        *({"recipe": name, "smooth": 0.5} for name in RECIPES),
        {"asymmetric": True, "clip": 0.5, "rotate": True, "dtype": "float16"},
        {"recipe": "w8a8-dynamic", "chip": "310P"},
        {"recipe": "w4a16", "method": "gptq"},
        {"x_quantizer": Quantizer("e3m2", granularity="block", rounding="stochastic")},
        {"weight_quantizer": lambda w: w.round(decimals=2), "accumulator": "float16"},
    ],
    ids=lambda settings: "-".join(v if isinstance(v, str) else k for k, v in settings.items()),
)
def test_it_has_the_bits_of_the_whole_matmul_and_finds_the_worst(settings):
    layer = small_layer()
    layer["weight"] = torch.cat([layer["weight"], -layer["weight"].roll(1, 1)])
    values = layer | {"bias": torch.linspace(-1, 1, 128)} | settings
    whole = view("matmul", **values).compute(whole=True).tensors
    errors = (whole["output"] - whole["exact"]).abs()
    for given, place in (
        ({"token": 11}, (11, errors[11].argmax())),
        ({"column": 70}, (errors[:, 70].argmax(), 70)),
    ):
        shown = view("output", **values | given)
        found = shown.compute()
        assert (found.token, found.column) == place
        for name in ("accumulator", "scaled", "output"):
            assert getattr(found, name) == float(whole[name][place])
    assert misplaced_words(shown.sheet()) == []


def test_a_layer_of_several_pieces_is_not_sampled_and_runs_only_those_that_hold_the_token(
    monkeypatch,
):
    monkeypatch.setattr("labkit.studies.core.layer._PIECE_OUTPUTS", 128 * 128)
    monkeypatch.setattr("labkit.studies.core.layer._WHOLE_OUTPUTS", 1)
    values = {"data": "outliers", "m": 384, "k": 64, "n": 640, "recipe": "fp8"}
    whole = view("matmul", **values).compute(whole=True).tensors
    pieces, take = [], Focus.take
    monkeypatch.setattr(Focus, "take", lambda *args: pieces.append(args[1]) or take(*args))
    found = view("output", **values, token=300).compute()
    assert found.column == (whole["output"] - whole["exact"])[300].abs().argmax()
    assert found.accumulator == float(whole["accumulator"][300, found.column])
    assert pieces == [slice(256, 384)] * 5 and not found.preview


def test_with_no_token_or_column_it_takes_the_token_of_lowest_sqnr():
    tokens = view("matmul").compute().by_token
    assert view("output").compute().token == tokens.index[tokens.sqnr_db.argmin()]


@pytest.mark.parametrize(
    ("study", "setting", "last"),
    [("output", "token", 15), ("output", "column", 63), ("channels", "channel", 511)],
)
def test_a_slider_ends_where_the_layer_does(study, setting, last):
    control = Page(labkit.explore(study, **small_layer())).controls[setting]
    assert (control["low"], control["high"]) == (-1, last)
    with pytest.raises(labkit.LabError, match=rf"0\.\.{last}"):
        labkit.explore(study, **small_layer(), **{setting: last + 1})


def test_a_channel_opens_with_the_same_cut_and_smoothing():
    layer = small_layer()
    explorer = labkit.explore("output", **layer, calibration=layer["x"] + 1, smooth=0.5, k=64)
    explorer.set(m=8, token=2)
    shown = explorer._view.compute()
    Page(explorer).click(shown.channel, panel="largest parts")
    chosen = explorer._view.compute().chosen
    assert len(chosen.token) == 8
    assert chosen.magnitude[2] == pytest.approx(abs(shown.products.x[shown.channel]))


def test_a_singled_out_channel_is_put_in_words_and_the_pointer_names_tokens_and_channels():
    x = torch.tensor([[1.0, -8, 2], [3, 2, 1]])
    explorer = labkit.explore("channels", x=x, channel=1)
    words = "Channel 1 peaks at 8 in token 0, which is 2.7× the median channel's peak"
    assert words in repr(explorer) and "1 of the 2 tokens" in repr(explorer)
    read = [spot.values for spot in Page(explorer).spots()]
    assert {"Input channel": 2, "Largest magnitude": 2} in read
    assert {"Token": 1, "Magnitude in channel 1": 2} in read


def test_the_error_maps_largest_cell_names_its_own_row_in_a_preview():
    x = torch.ones(4096, 512)
    x[3001, 77] = 100
    spots = Page(labkit.explore("error", x=x, clip=0.5)).spots()
    cells = [spot.values for spot in spots if "Where the error" in spot.panel]
    worst = max(cells, key=lambda values: values.get("Largest |error|", 0))
    assert (worst["Row"], worst["Column"]) == (3001, 77)
