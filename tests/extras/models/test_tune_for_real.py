"""Tuning with the real msModelSlim: it rotates, and what it chooses exports as predicted."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import labkit
from labkit.extras.models import tune
from labkit.extras.models.tune_result import as_tuned
from tests.support.exportable import DENSE, real_exporter, write_model  # noqa: F401

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_exporter")]
SIZES = {"tokens": 512, "calibration_tokens": 512}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(DENSE, tmp_path_factory.mktemp("tuned") / "model")


def test_a_rotated_plan_is_judged_against_the_original_and_exports(folder, tmp_path, monkeypatch):
    # Unsmoothed, this model's large channels leave rotation as the only remedy.
    monkeypatch.setattr(tune, "ALPHAS", (0.0,))
    tuned = labkit.tune(folder, max_kl=0.02, weight_only=0, **SIZES)
    assert [step.type for step in tuned.plan.pre_steps] == ["quarot"]
    assert tuned.weight_only_share == 0 and "rotated" in repr(tuned)
    exported = labkit.export(folder, tuned, tmp_path / "export")
    found = labkit.evaluate(exported.folder, against=folder, tokens=512)
    assert not exported.faulty and not found.faulty
    # The exporter's bfloat16 roundings add 40% to these narrow weights' error, and other codes of
    # the same error move so small a model's KL by up to 25%. The ratio is 1.45.
    assert 1 < found.kl / tuned.kl < 1.6
    assert tuned.perplexity["float"] == pytest.approx(found.perplexity["float"], rel=1e-6)

    name = "model.layers.0.mlp.down_proj"
    stored = as_tuned(json.loads(json.dumps(tuned.to_dict(tmp_path))), tmp_path)
    weight = stored.layer(name, point=0)["weight"]
    plain = AutoModelForCausalLM.from_pretrained(folder).get_submodule(name).weight.float()
    # A rotation of the outputs changes each column, and keeps its length.
    assert not torch.allclose(weight, plain, atol=0.01)
    assert torch.allclose(weight.norm(dim=0), plain.norm(dim=0), rtol=0.01)


def test_dense_layers_in_4_bits_export_as_predicted(folder, tmp_path):
    tuned = labkit.tune(folder, max_kl=100, **SIZES)
    exported = labkit.export(folder, tuned, tmp_path / "export")
    assert set(exported.layers.values()) == {"W4A8_DYNAMIC"} and not exported.faulty
    found = labkit.evaluate(exported.folder, against=folder, tokens=512)
    assert not found.suspects and not found.mismatch
    assert tuned.kl == pytest.approx(found.kl, rel=0.25)
