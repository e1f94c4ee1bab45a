"""What a preview says of a large layer is true of the whole."""

import re

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.studies import study_named
from labkit.studies.core.sampling import sample_rows


@pytest.fixture(autouse=True)
def small_previews(monkeypatch):
    monkeypatch.setattr("labkit.studies.core.layer._WHOLE_PRODUCTS", 1)
    monkeypatch.setattr("labkit.studies.core.layer._PREVIEW_WEIGHTS", 2**15)


def layer(kind):
    random = torch.Generator().manual_seed(1)
    x, weight = torch.randn(400, 256, generator=random), torch.randn(704, 256, generator=random)
    if kind == "uneven rows":
        x *= torch.randn(400, 1, generator=random).exp()
        weight *= torch.randn(704, 1, generator=random).exp()
    if kind == "quiet tokens":
        x[100:140] *= 1e-3
    if kind == "a few channels with most of the output":  # whose peaks are like the others'
        x += 2
        weight[5::150] = 0.7 * weight[5::150] + 0.7
    if kind == "a loud input that few channels read":
        x[:, 7] *= 80
        weight[:, 7] *= 0.01
        weight[3::200, 7] = 2.5
    return {"x": x, "weight": weight / 16}


def intervals(summary):
    found = re.findall(r"(-?[\d.]+) to (-?[\d.]+) dB", summary.replace("−", "-"))
    return [(float(low), float(high)) for low, high in found]


@pytest.mark.parametrize("settings", [{}, {"smooth": 0.5}, {"recipe": "w8a8-dynamic"}])
@pytest.mark.parametrize(
    "kind",
    [
        "normal",
        "uneven rows",
        "quiet tokens",
        "a few channels with most of the output",
        "a loud input that few channels read",
    ],
)
def test_the_headlines_intervals_hold_the_whole(kind, settings):
    view = View(study_named("matmul"), **layer(kind), **settings)
    preview, whole = view.compute(), view.compute(whole=True)
    (low, high), (median_low, median_high) = intervals(preview.summary)
    assert low <= whole.sqnr_db <= high < low + 5
    assert median_low <= whole.median_token_sqnr_db <= median_high
    assert preview.sqnr_db == pytest.approx(whole.sqnr_db, abs=1)
    assert "no token is" not in preview.summary and not intervals(whole.summary)


def test_the_recipes_headline_is_an_interval_too():
    view = View(study_named("recipes"), **layer("uneven rows"))
    low, high = intervals(view.compute().summary)[0]
    assert low <= view.compute(whole=True).sqnr_db <= high


def test_quiet_tokens_are_counted():
    summary = View(study_named("matmul"), **layer("quiet tokens")).compute().summary
    assert "about 10.0% of tokens are ruined" in summary


@pytest.mark.parametrize(("quiet", "padding"), [(1, 0), (40, 0), (40, 100)])
def test_a_sample_stands_for_exactly_the_quiet_rows_and_holds_the_largest(quiet, padding):
    sizes = torch.linspace(4, 5, 512)
    sizes[:quiet] *= 1e-3
    sizes[200 : 200 + padding] = 0
    sample = sample_rows(sizes, 16)
    taken = sample.take(sizes)
    assert len(sample.index.unique()) == 16 and sample.weight.sum() == 512 and taken.max() == 5
    assert sample.sum((taken > 0) & (taken < 1)) == quiet


def test_a_refusal_gives_the_layers_own_size():
    values = layer("normal")
    view = View(study_named("matmul"), x=values["x"], weight=values["weight"][:700], recipe="w4a8")
    with pytest.raises(labkit.ContractError, match="N = 700"):
        view.compute()


def test_the_remedies_of_a_previewed_layer_state_the_wholes_gain():
    values = layer("a loud input that few channels read")
    view = View(study_named("matmul"), **values)
    before, remedies = view.compute(whole=True), view.remedies()
    assert view.compute().preview and len(remedies) > 1
    for remedy in remedies:
        after = View(study_named("matmul"), **values, **remedy.changes).compute(whole=True)
        assert after.sqnr_db - before.sqnr_db == pytest.approx(remedy.gain_db, abs=1e-6)


def test_remedies_say_when_only_a_sample_judged_them(monkeypatch):
    monkeypatch.setattr("labkit.studies.matmul._CONFIRMED_PRODUCTS", 1)
    remedies = View(study_named("matmul"), **layer("uneven rows")).remedies()
    assert {remedy.label.endswith("judged on a sample") for remedy in remedies} == {True}


def test_a_preview_of_fp8_in_blocks_keeps_the_layers_own_blocks():
    given = layer("normal")
    # Each block has one large weight, which its scale makes exact. A sample would gather them.
    given["weight"][::128, ::128] = torch.linspace(20, 40, 12).view(6, 2)
    given["x"][:, ::128] *= 30
    view = View(study_named("matmul"), **given, recipe="fp8-block")
    (low, high), _ = intervals(view.compute().summary)
    assert low <= view.compute(whole=True).sqnr_db <= high
