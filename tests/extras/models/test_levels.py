"""From a survey or a tuning down to the channel that does the damage, by clicks."""

import json

import pytest
import torch

import labkit
from labkit.extras.models.survey_result import as_survey
from tests.support.models import saved, tiny_model
from tests.support.needs import ROOT
from tests.support.page import Page
from tests.support.planted import CALIBRATION, PLANTED_CHANNEL, PLANTED_LAYER, TEXT, planted_survey


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return planted_survey(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="module")
def tuned(survey):
    model = survey.parent / "model"
    return labkit.tune(model, TEXT, calibration=CALIBRATION, max_kl=0.002, chip="A2")


def first(page, panel):
    return next(spot for spot in page.spots() if spot.opens and panel in spot.panel)


def rerun(explorer):
    assert "held:" not in explorer.code
    return eval(explorer.code, {"labkit": labkit})


def test_three_clicks_lead_to_the_planted_channel_and_each_line_restores_its_level(survey):
    explorer, found = labkit.explore("survey", survey=survey), as_survey(survey)
    page = Page(explorer)
    top = first(page, "most harmful groups")
    assert top.values["Layer"] == PLANTED_LAYER
    page.ask("open", "figure", **top.place)
    assert explorer.numbers["sqnr_db"] == pytest.approx(found.sqnr_db[PLANTED_LAYER], abs=0.1)
    assert rerun(explorer).numbers == explorer.numbers

    page.click(5, panel="by token")
    assert (explorer.numbers["token"], explorer.numbers["channel"]) == (5, PLANTED_CHANNEL)
    assert f"Input channel {PLANTED_CHANNEL} set x's scale" in repr(explorer)
    assert rerun(explorer).numbers == explorer.numbers

    page.ask("open", "figure", **first(page, "largest parts").place)
    assert explorer.settings["channel"] == PLANTED_CHANNEL
    assert explorer.numbers["outlier_channels"].split()[0] == str(PLANTED_CHANNEL)
    assert rerun(explorer).numbers == explorer.numbers
    for _ in range(3):
        page.back()
    assert explorer.numbers["kl"] == found.kl and page.errors == {}


def test_a_cell_of_the_map_opens_its_groups_worst_layer(survey):
    explorer, sqnr_db = labkit.explore("survey", survey=survey), as_survey(survey).sqnr_db
    worst = min((f"model.layers.0.self_attn.{part}_proj" for part in "qkv"), key=sqnr_db.get)
    Page(explorer).click("model.layers.0.self_attn.qkv_proj", panel="Harm of each")
    assert repr(worst) in explorer.code and "survey.json" in explorer.code


def test_an_input_that_was_turned_is_not_said_to_come_from_the_file(survey):
    inputs = labkit.layer_inputs(survey, PLANTED_LAYER, "x", "weight")
    explorer = labkit.explore("matmul", x=inputs["x"], weight=inputs["weight"].turned())
    assert "weight='held:" in explorer.code and "'x')" in explorer.code
    with pytest.raises(labkit.LabError, match="no input 'bias'"):
        labkit.layer_inputs(survey, PLANTED_LAYER, "bias")


@pytest.mark.parametrize("alpha", [0.95, 1])
def test_heads_that_share_strong_smoothing_open_with_it(alpha, tmp_path):
    name, model = "model.layers.0.self_attn.o_proj", saved(tiny_model().bfloat16(), tmp_path)
    found = labkit.survey(model, TEXT, calibration=CALIBRATION, smooth=alpha, chip="A2")
    explorer = labkit.explore("matmul", **found.layer(name))
    assert explorer.settings["smooth"] == alpha
    assert explorer.numbers["sqnr_db"] == pytest.approx(found.sqnr_db[name], abs=0.05)


def test_a_tunings_group_opens_as_a_survey_of_that_plan_measures_it(survey, tuned, tmp_path):
    file, group = tmp_path / "tuning.json", "model.layers.1.self_attn.qkv_proj"
    file.write_text(json.dumps(tuned.to_dict(tmp_path, inputs=True)))
    assert str(survey.parent) not in file.read_text()
    explorer = labkit.explore("tune", tuning=file, point=0)
    Page(explorer).click(group)
    plan = tuned.plan_at(0)
    found = labkit.survey(survey.parent / "model", list(plan.calibration), plan=plan)
    lowest = min(found.sqnr_db[f"model.layers.1.self_attn.{part}_proj"] for part in "qkv")
    assert explorer.numbers["sqnr_db"] == pytest.approx(lowest, abs=0.1)
    assert explorer.settings["smooth"] == plan.smooth
    assert tuned.points[0].groups[group].startswith(explorer.settings["recipe"])
    assert rerun(explorer).numbers == explorer.numbers
    assert torch.equal(tuned.layer(group, 0)["x"], explorer._view.context.inputs["x"].value)


def test_a_saved_tuning_reopens_whole(tuned, tmp_path):
    (file,) = tuned.save(tmp_path / "tuning.json")
    again = labkit.open_result(file)
    assert repr(again) == repr(tuned) and str(tuned.model) not in file.read_text()
    for name, found in (("first", tuned), ("second", again)):
        found.plan_at(0).save(tmp_path / name / "plan.yaml")
    for name in ("plan.yaml", "plan.calibration.json"):
        first, second = (tmp_path / side / name for side in ("first", "second"))
        assert first.read_bytes() == second.read_bytes()
    assert torch.equal(again.layer(PLANTED_LAYER, 0)["x"], tuned.layer(PLANTED_LAYER, 0)["x"])

    (bare,) = tuned.save(tmp_path / "bare.json", inputs=False)
    assert CALIBRATION in file.read_text() and CALIBRATION not in bare.read_text()
    with pytest.raises(labkit.LabError, match="YAML needs its calibration texts"):
        tuned.save(tmp_path / "bare.yaml", inputs=False)


def test_a_tuning_without_its_texts_or_its_model_says_what_it_needs(tuned):
    stored = ROOT / "tests" / "stored" / "tuning-v1.json"
    for tuning, needed in ((tuned.to_dict(), "calibration texts"), (stored, "Tune the model")):
        page = Page(labkit.explore("tune", tuning=tuning, point=0))
        page.ask("open", "figure", **first(page, "scheme of each").place)
        assert needed in page.errors["figure"]
