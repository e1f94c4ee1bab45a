"""Whole exports with one change each. tests/server puts the same table to the real server."""

import json

import pytest
import torch

import labkit
from tests.support.exports import ascend, errors, int8_parts

pytest.importorskip("transformers")

from tests.support.faulty_exports import CASES, MLP, Export


@pytest.mark.parametrize("name", CASES)
def test_the_audit_gives_each_export_its_effect_and_its_cause(tmp_path, name):
    case = CASES[name]
    report = labkit.audit(case.write(tmp_path), chip=case.chip)
    assert (report.effect, report.loads) == (case.effect, case.loads), report
    assert all(error.effect for error in report.errors)
    assert any(case.words in error.message for error in report.errors) == bool(case.effect)


def test_the_report_says_what_the_server_would_do(tmp_path):
    report = labkit.audit(CASES["dropped_bias"].write(tmp_path))
    assert "error (wrong numbers): " in repr(report) and "computes wrong numbers" in repr(report)
    document = json.loads(json.dumps(report.to_dict()))
    assert document["loads"] and document["findings"][0]["effect"] == "numbers"


@pytest.mark.parametrize("name", ["narrower_config", "missing_block"])
def test_no_bytes_are_given_for_another_model_than_the_configs(tmp_path, name):
    assert labkit.audit(CASES[name].write(tmp_path)).bytes_per_card is None


def test_an_untagged_head_is_a_warning_and_an_untagged_embedding_nothing(tmp_path):
    (finding,) = labkit.audit(Export().untag("lm_head|embed_tokens").write(tmp_path))
    assert (finding.severity, finding.layer) == ("warning", "lm_head")


def test_fused_parts_must_share_their_input_offset_too(tmp_path):
    export = Export(tag="W8A8").change(rf"{MLP}\.up_proj\.input_offset", lambda offset: offset + 3)
    assert any("(offset 3)" in error.message for error in errors(export.write(tmp_path)))


def test_a_static_layer_keeps_an_added_bias_within_quant_bias(tmp_path):
    export, layer = Export(tag="W8A8"), f"{MLP}.up_proj"
    export.add(f"{layer}.bias", 100 * export.tensors[f"{layer}.deq_scale"])
    assert errors(export.change(f"{layer}.quant_bias", lambda b: b + 100).write(tmp_path)) == []


def test_norms_that_scale_by_one_plus_their_weight_lose_a_bias(tmp_path):
    (error,) = errors(Export("qwen3_next").add("model.norm.bias", torch.ones(128)).write(tmp_path))
    assert (error.layer, error.effect) == ("model.norm", "numbers")


def test_a_correction_bias_is_missed_in_a_model_that_transformers_lacks(tmp_path):
    export = Export("deepseek_v3", model_type="unheard_of")
    assert errors(export.write(tmp_path)) == []
    (error,) = errors(export.remove("e_score").write(tmp_path))
    assert error.layer == f"{MLP}.gate" and "Copy it from the float model" in error.message


def test_a_description_under_another_name_is_not_found(tmp_path):
    folder = ascend(tmp_path, {"p": ("W8A8_DYNAMIC", int8_parts())})
    (folder / "quant_model_description.json").rename(folder / "quant_model_description_w8a8.json")
    assert [(error.effect, "Rename" in error.message) for error in errors(folder)] == [
        ("load", True)
    ]
