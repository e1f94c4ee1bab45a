"""Each remedy that the matmul study offers gives the gain that it states, and can be served."""

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.metrics import sqnr_db
from labkit.studies import study_named


def matmul(**values):
    return View(study_named("matmul"), **values)


def loud_layer(tokens, depth, channels, times):
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, depth, generator=random) for rows in (tokens, 64))
    x[:, channels] *= times
    return {"x": x, "weight": weight / depth**0.5}


SMALL = loud_layer(48, 128, [5], 20)


@pytest.mark.parametrize(
    "values",
    [
        SMALL | {"x": SMALL["x"] * torch.tensor([1e3] + [1] * 47)[:, None]},
        {"recipe": "mxfp8"},
        SMALL,
        SMALL | {"clip": 0.2},
        SMALL | {"smooth": 1, "rotate": True},
        SMALL | {"recipe": "w8a8-dynamic", "dtype": "float16"},
        SMALL | {"recipe": "w4a16"},
        SMALL | {"recipe": "w8a16"},
        SMALL | {"recipe": "mxfp4"},
        SMALL | {"recipe": "hif8"},
        SMALL | {"chip": "310P"},
    ],
)
def test_each_remedy_gives_the_gain_that_it_states(values):
    view = matmul(**values)
    before, remedies = view.compute(), view.remedies()
    gains = [remedy.gain_db for remedy in remedies]
    assert gains and gains == sorted(gains, reverse=True) and gains[-1] >= 0.1
    for remedy in remedies:
        after = matmul(**values | remedy.changes).compute()
        assert after.sqnr_db - before.sqnr_db == pytest.approx(remedy.gain_db, abs=1e-6), remedy
        assert not after.refusal and after.ruined_share <= before.ruined_share, remedy
        assert after.origin.split(";")[0] == before.origin, remedy


def test_a_loud_channel_is_met_by_rotation_and_smoothing_before_a_scale_for_each_token():
    layer = loud_layer(2048, 256, [77], 30)
    remedies = matmul(**layer).remedies()
    changed = [set(remedy.changes) for remedy in remedies]
    assert changed[:4] == [{"smooth", "rotate"}, {"rotate"}, {"smooth"}, {"recipe"}]
    x, weight = layer.values()

    def by_prepare(**changes):
        prepared = labkit.prepare(weight, "w8a8-static", calibration=x, **changes)
        return sqnr_db(x @ weight.T, prepared(x))

    smoothing = remedies[2]
    assert f"α = {smoothing.changes['smooth']:g}" in smoothing.label
    gain_db = by_prepare(**smoothing.changes) - by_prepare()
    assert smoothing.gain_db == pytest.approx(gain_db, abs=0.05)


def test_smoothing_is_not_offered_where_it_loses():
    assert matmul(recipe="mxfp8", smooth=0.5).compute().sqnr_db < 28  # against 28.8 dB without
    assert {"smooth"} not in [set(each.changes) for each in matmul(recipe="mxfp8").remedies()]


def test_two_changes_are_offered_together_where_only_both_help_much():
    best = matmul(recipe="fp8", **loud_layer(256, 1024, [7, 300, 801], 60)).remedies()[0]
    assert set(best.changes) == {"smooth", "rotate"} and best.gain_db > 6


def test_an_exact_output_needs_no_remedy():
    assert matmul(x=torch.zeros(4, 32), weight=torch.eye(32)).remedies() == []


def test_a_slider_does_not_wait_for_remedies(monkeypatch):
    monkeypatch.setattr("labkit.studies.matmul.find_remedies", None)
    assert matmul(**SMALL).compute().summary.endswith("of the error.")
