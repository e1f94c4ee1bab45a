"""The matmul and recipes studies run a layer as it came, and say what could not be served."""

import math

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.studies import study_named
from tests.support.page import Page

RANDOM = torch.Generator().manual_seed(0)
X, WEIGHT = torch.randn(64, 256, generator=RANDOM), torch.randn(32, 256, generator=RANDOM) / 16
HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def compute(name="matmul", **values):
    return View(study_named(name), **values).compute()


@pytest.mark.parametrize(
    ("of_x", "of_weight", "chip", "expected"),
    [
        (BFLOAT, BFLOAT, "A2", BFLOAT),
        (HALF, HALF, "A2", HALF),
        (HALF, BFLOAT, "A2", HALF),
        (FLOAT, HALF, "A2", HALF),
        (FLOAT, FLOAT, "A2", BFLOAT),
        (BFLOAT, BFLOAT, "310P", HALF),
    ],
)
def test_a_layer_runs_in_its_own_16_bit_type(of_x, of_weight, chip, expected):
    x, weight = X.to(of_x), WEIGHT.to(of_weight)
    assert labkit.prepare(weight, calibration=x, chip=chip).dtype == expected
    for name in ("matmul", "recipes"):
        title = compute(name, x=x, weight=weight, chip=chip).title
        assert f"(in {str(expected).removeprefix('torch.')})" in title


def test_small_bfloat16_values_keep_their_accuracy_and_are_served():
    layer = {"x": (X * 1e-4).bfloat16(), "weight": WEIGHT.bfloat16()}
    assert compute(**layer).sqnr_db > 35 and not compute(**layer, recipe="w8a8-dynamic").refusal


@pytest.mark.parametrize(
    ("recipe", "x", "weight", "words"),
    [
        ("w8a8-static", X * 1e-4, WEIGHT, "x needs a scale of"),
        ("w8a16", X * 1e3, WEIGHT * 1e-6, "the weight needs a scale of"),
    ],
)
def test_float16s_floor_for_a_scale_is_named(recipe, x, weight, words):
    layer = {"x": x.half(), "weight": weight, "recipe": recipe}
    floored, wide = compute(**layer), compute(**layer, dtype="bfloat16")
    assert floored.largest_cause == "scale floor" and words in floored.summary
    assert wide.sqnr_db > floored.sqnr_db + 15 and "rounding" in wide.largest_cause
    assert "floor" not in compute(x=X.half(), weight=WEIGHT, recipe=recipe).summary


def test_stacked_experts_are_not_taken_for_one_weight():
    experts = torch.ones(2, 5, 32)
    with pytest.raises(labkit.LabError, match=r"expert, as in weight\[0\]"):
        compute(x=torch.ones(4, 32), weight=experts)
    with pytest.raises(labkit.LabError, match=r"expert, as in weight\[0\]"):
        labkit.prepare(experts)


@pytest.mark.parametrize("name", ["matmul", "recipes"])
@pytest.mark.parametrize(("given", "missing"), [({"x": X}, "weight"), ({"weight": WEIGHT}, "x")])
def test_a_missing_operand_gets_a_labelled_stand_in(name, given, missing):
    result = compute(name, **given)
    assert f"a stand-in {missing} of normal values" in result.data and result.sqnr_db > 35


def test_calibration_is_described_by_its_own_shape():
    assert "calibration (float32 7x256)" in compute(x=X, weight=WEIGHT, calibration=X[:7]).data


def test_a_zero_point_is_neither_applied_nor_claimed_by_a_dynamic_recipe():
    layer = {"x": X + 3, "weight": WEIGHT, "recipe": "w8a8-dynamic"}
    sheet = View(study_named("matmul"), **layer, asymmetric=True).sheet()
    assert "asymmetric" not in sheet.title and "asymmetric" not in sheet.settings
    assert sheet.numbers == compute(**layer).numbers


@pytest.mark.parametrize(
    ("recipe", "dtype", "is_served"),
    [("w8a8-dynamic", "auto", True), ("w8a8-dynamic", "float16", False), ("w4a16", "auto", False)],
)
def test_what_the_server_would_refuse_is_a_refusal(recipe, dtype, is_served):
    layer = {"x": X, "weight": WEIGHT, "dtype": dtype}
    alone, among = compute(**layer, recipe=recipe), compute("recipes", **layer, headline=recipe)
    assert (not alone.refusal) == (not among.refusal) == is_served
    assert among.sqnr_db == alone.sqnr_db and among.summary.startswith(recipe)


def test_what_the_hosts_npu_refuses_is_modelled_and_labelled(monkeypatch):
    def choose(name, home_chip):  # as on a host with an A2
        return labkit.backend("A2" if name == "auto" else name)

    monkeypatch.setattr("labkit.explorer.context.choose_backend", choose)
    result = compute(x=X, weight=WEIGHT, recipe="fp8")
    assert result.origin == "modelled on the CPU as Ascend 950" and result.sqnr_db > 25
    assert "NPU refuses" in result.refusal and result.refusal in result.summary
    remedies = View(study_named("matmul"), x=X, weight=WEIGHT, recipe="fp8").remedies()
    assert {tuple(remedy.changes) for remedy in remedies} == {("recipe",)}  # which the host runs
    with pytest.raises(labkit.ContractError, match="Use 950"):
        compute(x=X, weight=WEIGHT, recipe="fp8", chip="A2")


@pytest.mark.parametrize("recipe", ["w8a8-static", "w4a16", "mxfp8"])
def test_a_prepared_layer_ignores_torchs_defaults(recipe):
    def results():
        prepared = labkit.prepare(WEIGHT, recipe, calibration=X, smooth=0.5, bias=WEIGHT[:, 0])
        return prepared(X), prepared.trace(X)["scaled"], prepared.layer.meant(X)

    usual = results()
    torch.set_default_dtype(BFLOAT)
    try:
        with torch.device("meta"):
            changed = results()
    finally:
        torch.set_default_dtype(FLOAT)
    assert all(map(torch.equal, usual, changed))


def loud_layer(tokens, channels):
    random = torch.Generator().manual_seed(2)
    x = torch.randn(tokens, 128, generator=random)
    x[:, 5] *= 30
    weight, bias = (
        torch.randn(channels, 128, generator=random),
        torch.randn(channels, generator=random),
    )
    return {"x": x, "weight": weight / 8, "bias": bias}


@pytest.mark.parametrize(
    ("tokens", "channels", "settings"),
    [
        (300, 392, {"recipe": "w8a8-static", "clip": 0.5, "rotate": True, "asymmetric": True}),
        (300, 392, {"recipe": "w4a8", "method": "ssz", "smooth": 0.5}),
        (600, 392, {"recipe": "w4a16", "method": "gptq", "group_size": 32}),
        (300, 392, {"recipe": "mxfp8"}),
        (16, 392, {"recipe": "w8a16"}),  # 128 channels would take the kernel for few tokens
    ],
)
def test_pieces_add_up_to_the_layer_in_one_piece(monkeypatch, tokens, channels, settings):
    values = loud_layer(tokens, channels) | settings
    whole = compute(**values)
    monkeypatch.setattr("labkit.studies.core.layer.PIECE", 1)
    monkeypatch.setattr("labkit.quant.weights.PIECE", 1000)
    cut = compute(**values)
    assert cut.shares == pytest.approx(whole.shares, abs=1e-4)
    assert cut.budget.sqnr_db[:4] == pytest.approx(whole.budget.sqnr_db[:4], abs=1e-3)
    assert cut.by_token.sqnr_db == pytest.approx(whole.by_token.sqnr_db, abs=0.02)
    assert cut.by_channel.sqnr_db == pytest.approx(whole.by_channel.sqnr_db, abs=0.02)
    assert cut.sums.percent == pytest.approx(whole.sums.percent, abs=0.01)
    assert cut.headroom_bits == pytest.approx(whole.headroom_bits)


def test_a_refusal_of_a_piece_gives_the_layers_own_size(monkeypatch):
    monkeypatch.setattr("labkit.studies.core.layer.PIECE", 1)
    with pytest.raises(labkit.LabError, match="N is 393"):
        compute(**loud_layer(8, 393), recipe="w8a8-dynamic", chip="310P")


def test_the_sums_of_known_codes_are_counted_by_their_bits():
    x, weight = torch.zeros(1, 32), torch.zeros(4, 32)
    x[0, :2] = torch.tensor([127.0, 1])
    weight[:, :2] = torch.tensor([[-127.0, 0], [0, 127], [0, 127], [1, 127]])
    found = compute(x=x, weight=weight, recipe="w8a8-dynamic")  # -16,129, 127, 127 and 254
    shares = {bits: percent for bits, percent in enumerate(found.sums.percent) if percent}
    assert shares == {7: 50, 8: 25, 14: 25}
    assert found.headroom_bits == pytest.approx(31 - math.log2(16129))


def test_the_study_smooths_by_each_peak_whatever_its_sign():
    x, weight = torch.tensor([[-16.0, 9], [1, 1]]), torch.tensor([[1.0, -4], [1, 1]])
    found = compute("channels", x=x, weight=weight, smooth=0.5)  # the factors are 4 and 1.5
    assert found.channels.peak_after.tolist() == found.weight.peak_after.tolist() == [4, 6]
    negated = compute(x=-X.abs(), weight=-WEIGHT.abs(), smooth=0.5)
    assert negated.sqnr_db == pytest.approx(
        compute(x=X.abs(), weight=WEIGHT.abs(), smooth=0.5).sqnr_db
    )


@pytest.mark.parametrize("name", ["matmul", "recipes"])
def test_gptq_at_a_large_k_states_its_cost_and_waits_for_run(monkeypatch, name):
    monkeypatch.setattr("labkit.studies.core.layer.QUICK_GPTQ", 128)
    page = Page(labkit.explore(name, x=X, weight=WEIGHT, method="gptq"))
    assert page.state["slow"] and not page.state["current"]
    assert "K = 256 takes about" in page.state["status"] and "Press Run" in page.state["status"]
    page.ask("run")
    assert page.state["current"]
    page.move("smooth", 0.5)
    assert not page.state["current"]
    page.move("method", "ssz")
    assert page.state["current"] and not page.state["slow"]


@pytest.mark.parametrize("name", ["matmul", "recipes"])
def test_gptq_past_its_limit_is_refused(name):
    with pytest.raises(labkit.LabError, match="over the limit of 16,384 for GPTQ"):
        labkit.explore(name, x=torch.ones(2, 28672), weight=torch.ones(8, 28672), method="gptq")


def test_the_sqnr_is_of_the_output_with_its_bias():
    bias = torch.linspace(-8, 8, 32)
    layer = labkit.prepare(WEIGHT, "w4a8", bias=bias, chip="A2")
    exact = X.double() @ WEIGHT.double().T + bias
    expected = 10 * (exact.square().sum() / (layer(X) - exact).square().sum()).log10()
    found = compute(x=X, weight=WEIGHT, bias=bias, recipe="w4a8", chip="A2")
    assert found.sqnr_db == pytest.approx(float(expected), abs=0.01)


def test_the_best_recipe_is_the_best_for_the_median_token():
    # Two loud tokens of whole numbers are exact at the static scale, which ruins all the others.
    x, weight = X / 1000, WEIGHT.sign() * 127 / 1024
    x[0], x[1] = X[0].sign() * 127, (X[1] * 20).round().clamp(-50, 50)
    found = compute("recipes", x=x, weight=weight, chip="310P")
    assert found.each["w8a8-static_sqnr_db"] > found.each["w8a8-dynamic_sqnr_db"]
    assert found.best_recipe == "w8a8-dynamic" and found.ruined_share == 0
