"""The checkpoint study against a float model, and the example that it is tried on."""

import math

import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.extras.checkpoints.studies.checkpoint import STUDY
from tests.support.exports import ascend, write

NORM = "block.post_attention_layernorm"
GATE, UP, DOWN = (f"block.mlp.{kind}_proj" for kind in ("gate", "up", "down"))


@pytest.fixture
def floats():
    return {NORM: torch.ones(32)} | {name: torch.randn(32, 32) for name in (GATE, UP, DOWN)}


@pytest.fixture
def study(tmp_path, floats):
    source = write(tmp_path / "float", {f"{name}.weight": w for name, w in floats.items()}, {})

    def run(changed, layer=GATE, **options):
        weights = floats | changed
        layers = {NORM: ("FLOAT", {"weight": weights.pop(NORM)})}
        for name, weight in weights.items():
            scale = weight.abs().amax(1, keepdim=True) / 127
            parts = {"weight": (weight / scale).round().char(), "weight_scale": scale}
            layers[name] = "W8A8_DYNAMIC", parts
        inputs = {"folder": ascend(tmp_path / "export", layers), "against": source}
        return View(STUDY, layer=layer, **inputs | options).compute()

    return run


@pytest.mark.parametrize("layer", [GATE, UP, DOWN])
def test_a_wrong_scale_shows_against_the_float_weight(study, floats, layer):
    assert study({}, layer).sqnr_db > 35
    found = study({layer: floats[layer] * 100}, layer)
    assert found.sqnr_db == pytest.approx(-20 * math.log10(99), abs=0.1)
    assert found.largest_cause == "stored weight" and found.ruined_share == 1


def test_without_the_float_model_it_says_what_cannot_be_seen(study, floats):
    found = study({GATE: floats[GATE] * 100}, against=None)
    assert "A wrong scale or weight cannot be seen" in found.summary


def test_smoothing_is_not_taken_for_damage(study, floats):
    factors = 8 ** torch.rand(32)
    by_norm = study({NORM: 1 / factors, GATE: floats[GATE] * factors})
    assert by_norm.sqnr_db > 30 and "against the float weight" in by_norm.summary
    for layer in (UP, DOWN):
        found = study({UP: floats[UP] / factors[:, None], DOWN: floats[DOWN] * factors}, layer)
        assert found.sqnr_db > 35 and "smoothing ties its scale" in found.summary


def test_a_float_model_that_does_not_fit_is_named(study, tmp_path):
    other = write(tmp_path / "other", {f"{GATE}.weight": torch.ones(4, 4)}, {})
    with pytest.raises(labkit.LabError, match=r"floats of \[32, 32\] are needed"):
        study({}, against=other)
    assert "rotated, scrambled or from another" in study({GATE: torch.randn(32, 32)}).summary


def test_settings_that_the_server_refuses_are_marked(study):
    assert not study({}).refusal
    assert "float16" in study({}, dtype="float16").refusal


def test_an_edited_example_is_kept_and_loses_its_presets(tmp_path):
    labkit.example_checkpoint(tmp_path, "float16")
    folder = labkit.example_checkpoint(tmp_path)
    assert STUDY.suits_presets(View(STUDY, folder=folder).context)
    file = folder / "quant_model_description.json"
    file.write_text(edited := file.read_text().replace("W8A16", "W8A8_DYNAMIC"))
    with pytest.raises(labkit.LabError, match=r"description\.json exists"):
        labkit.example_checkpoint(folder)
    assert file.read_text() == edited
    assert not STUDY.suits_presets(View(STUDY, folder=folder).context)
