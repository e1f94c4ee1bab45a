"""Files that earlier releases wrote. Never change one: add a file for each new format version.

A capture from `labkit conform` on a device can be dropped in here, named capture-*.safetensors.
"""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

import labkit
from labkit.ascend.layouts import format_of
from labkit.cli import main
from labkit.extras.kernels.conform import read_capture
from labkit.extras.kernels.diagnosis.cases import observed_origin, read_case
from labkit.extras.models.plan import PreStep, Step
from labkit.extras.models.plan_yaml import read_plan
from labkit.extras.models.survey_result import as_survey
from labkit.extras.models.tune_result import as_tuned
from labkit.quant.layer_config import LayerConfig

HERE = Path(__file__).parent


def output(capsys, *arguments):
    main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_version_1_record(capsys):
    numbers = output(capsys, "run", HERE / "record-v1" / "figure.json")["numbers"]
    assert numbers["sqnr_db"] == pytest.approx(10 * math.log10(202.3125 / 49.3125))


def test_a_version_2_record_of_a_pinned_sweep(capsys):
    found = output(capsys, "run", HERE / "record-v2" / "figure.json")
    assert "A: The error study" in found["summary"]
    # x is [14, 0.25, 2.5, 0]. At clip 1 the step is 2, and at 0.5 it is 1 and 14 clips to 7.
    assert [
        (p["side"], p["clip"], p["sqnr_db"]) for p in found["points"] if p["side"] == "now"
    ] == [
        ("now", 0.5, pytest.approx(10 * math.log10(202.3125 / 49.3125))),
        ("now", 1, pytest.approx(10 * math.log10(202.3125 / 0.3125))),
    ]


def test_a_version_3_record_of_a_result_pinned_beside_a_sweep(capsys):
    found = output(capsys, "run", HERE / "record-v3" / "figures" / "figure.json")
    # x is as above, in a sibling folder whose name the record holds as a hash.
    assert found["numbers"]["sqnr_db"] == pytest.approx(10 * math.log10(202.3125 / 0.3125))
    assert "A: " in found["summary"] and found["numbers"]["best_point_clip"] == 1


def test_a_version_3_record_with_quantizers_cases_and_seeds(capsys):
    found = output(capsys, "run", HERE / "record-v3-cases" / "figure.json")
    noise = {
        (p["case"], p["x_quantizer.clip"], p["seed"]): 202.3125 / 10 ** (p["sqnr_db"] / 10)
        for p in found["points"]
    }
    # x is as above, and the weight is the identity. The levels give back 14, 0, 0 and 0.
    assert len(noise) == 3 * 2 * 2 and noise["levels", 1, 1] == pytest.approx(0.0625 + 6.25)
    assert [noise["int4", clip, 0] for clip in (0.5, 1)] == pytest.approx([49.3125, 0.3125])
    # 0.25 goes to 0 or 2, and 2.5 to 2 or 4.
    assert round(noise["random", 1, 8] - 0.3125, 3) in (0, 2, 3, 5)
    assert found["summary"].startswith("SQNR, as mean") and "Median" not in found["summary"]


def test_a_version_3_record_of_one_panel_replays_at_its_width(tmp_path):
    record, out = HERE / "record-v3-layout.json", tmp_path / "a.pdf"
    assert main(["run", str(record), "--out", str(out)]) == 0
    assert b"/MediaBox [ 0 0 237.6 " in out.read_bytes()  # 3.3 inches of 72 points


def test_a_version_1_plan():
    plan = read_plan(HERE / "plan-v1" / "plan.yaml")
    assert plan.steps == (
        Step(
            LayerConfig("w8a8-static", asymmetric=True),
            ("*.self_attn.*",),
            ("*.0.self_attn.o_proj",),
        ),
        Step(LayerConfig("w4a8", "ssz"), ("model.layers.1.mlp.experts.*",)),
        Step(LayerConfig("w8a8-dynamic"), ("*.mlp.*",)),
    )
    assert (plan.smooth, plan.kv_cache) == (0.5, True)
    assert (plan.chip, plan.model_type) == ("A2", "qwen3_moe")
    assert plan.calibration == ("A first text.", "第二段文字。")


def test_a_version_2_plan():
    plan = read_plan(HERE / "plan-v2" / "plan.yaml")
    assert plan.pre_steps == (
        PreStep("quarot", {"block_size": 32}),
        PreStep("iter_smooth", {"alpha": 0.5}),
    )
    assert plan.steps == (Step(LayerConfig("w8a8-dynamic"), ("model.language_model.layers.*",)),)
    assert (plan.model_type, plan.calibration) == ("qwen3_vl", ("A first text.", "第二段文字。"))


def test_a_version_1_case(capsys):
    assert output(capsys, "diagnose", HERE / "case-v1")["causes"] == ["tie-rule"]


def check_two_nz_experts(call):
    """Returns their product. Each row of x holds one value, and each column of a weight too."""
    column, row = torch.tensor([[1.0], [2], [3]]).half(), torch.arange(16).half()
    assert torch.equal(torch.cat(call.x), column.expand(3, 16))
    assert torch.equal(torch.stack(call.weight), torch.stack([row, -row])[:, None].repeat(1, 16, 1))
    assert [format_of(tensor) for tensor in (call.x[0], *call.weight)] == [2, 29, 29]
    return torch.stack([16 * row, -32 * row, -48 * row])


def test_a_version_2_case(capsys):
    folder = HERE / "case-v2"
    trial = read_case(folder)
    assert torch.equal(trial.observed["y"], check_two_nz_experts(trial.call).relu())
    assert (trial.call.group_list.tolist(), trial.call.split_item) == ([1, 3], 2)
    assert observed_origin(folder) == "the model's, with a ReLU added"
    assert output(capsys, "diagnose", folder)["causes"] == ["relu"]


def test_a_version_2_capture():
    capture = read_capture(HERE / "capture-v2-modelled.safetensors")
    (row,) = capture.rows
    y = check_two_nz_experts(row.call)
    assert torch.equal(row.outputs["y"], y[:1]) and torch.equal(row.outputs["y.1"], y[1:])
    assert capture.origin == "modelled on the CPU as Ascend A2"


def test_a_version_1_survey():
    numbers = labkit.explore("survey", survey=HERE / "survey-v1.json", exclude=1).numbers
    assert (numbers["perplexity_quantized"], numbers["layers_in_float"]) == (21, 2)


def test_a_version_1_survey_is_ranked_by_sqnr_and_its_exclude_counts_layers():
    # The two lowest layers, q and k, are one group.
    explorer = labkit.explore("survey", survey=HERE / "survey-v1.json", exclude=2)
    assert "ranked by SQNR" in repr(explorer) and explorer.numbers["groups_in_float"] == 1


def test_a_version_1_record_of_a_survey(capsys):
    record = HERE / "survey-record-v1.json"  # which names survey-v1.json
    assert output(capsys, "run", record)["numbers"]["layers_in_float"] == 2
    assert "ranked by SQNR" in repr(labkit.explore("survey", survey=record))


def test_a_version_3_survey():
    numbers = labkit.explore("survey", survey=HERE / "survey-v3.json", exclude=1).numbers
    # gate and up do the most harm, 0.03 of 0.04, though down has the lowest SQNR.
    assert (numbers["layers_in_float"], numbers["worst_left_sqnr_db"]) == (2, 12)
    assert (numbers["ranked_by"], numbers["harm_left"]) == ("harm", 0.01)


def test_a_version_4_survey():
    survey = as_survey(HERE / "survey-v4.json")
    mlp = [f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up")]
    assert survey.exclude(1) == ["model.layers.0.self_attn.o_proj", *mlp]
    assert survey.inputs.judged == [] and survey.inputs.readings["judged"].tokens == 4
    assert labkit.explore("survey", survey=survey, exclude=1).numbers["harm_left"] == 0.01


def test_a_version_2_tuning_finds_its_texts():
    tuned = as_tuned(HERE / "tuning-v2.json")
    assert (tuned.kl, tuned.points[tuned.chosen].calibration_kl) == (0.01, 0.009)
    assert tuned.plan.calibration == ("A first text.", "第二段文字。")


def test_a_version_2_tuning_keeps_its_rotation_and_its_exports():
    tuned = as_tuned(HERE / "tuning-v2-rotated.json")
    assert [(step.type, step.settings) for step in tuned.plan.pre_steps] == [
        ("quarot", {"block_size": 16})
    ]
    assert tuned.max_weight_only_share == 0.25 and tuned.weight_only_share == pytest.approx(2 / 9)
    assert [(export.name, export.size_bytes) for export in tuned.exports] == [("mine", 148224)]
    assert labkit.explore("tune", tuning=tuned).numbers["point"] == 2


def test_a_version_1_audit():
    audit = labkit.open_result(HERE / "audit-v1.json")
    assert [finding.effect for finding in audit] == ["load", *["numbers"] * 3, None]
    assert (audit.loads, audit.bytes_per_card, len(audit.not_checked)) == (False, 380_672, 3)
    numbers = audit.explore().numbers
    assert [numbers[key] for key in ("chip", "dtype", "tp", "ep")] == ["A2", "bfloat16", 2, True]


def test_a_version_1_evaluation():
    found = labkit.open_result(HERE / "evaluation-v1.json")
    assert [suspect.name for suspect in found.suspects] == ["model.layers.1.mlp.gate_proj"]
    assert found.faulty and found.top1 == 9 / 46 and "departs most" in repr(found)
    assert list(map(len, found.sources.judged)) == [12, 12, 12, 12, 3]


def test_a_version_1_comparison():
    found = labkit.open_result(HERE / "comparison-v1.json")
    assert found.table.faulty.to_dict() == {"coarse": False, "fine": False, "damaged": True}
    assert [each.told_apart for each in found.deciding] == [False, True, True]
    assert found.best is None and "too short to tell coarse from fine" in found.verdict


def test_a_version_1_tuning():
    numbers = labkit.explore("tune", tuning=HERE / "tuning-v1.json").numbers
    assert [numbers[key] for key in ("point", "kl", "met", "smooth")] == [1, 0.01, True, 0.5]


@pytest.mark.parametrize("path", sorted(HERE.glob("capture-*.safetensors")), ids=lambda p: p.stem)
def test_the_model_matches_every_capture(capsys, path):
    rows = output(capsys, "conform", "--replay", path)["rows"]
    assert rows and [row for row in rows if row["result"] != "matches"] == []


def test_a_file_from_a_later_release_asks_for_an_upgrade(tmp_path, capsys):
    file = shutil.copytree(HERE / "case-v1", tmp_path / "case") / "case.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert main(["diagnose", str(file)]) == 2 and "Upgrade labkit" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["a\0b", "\ud800", "loop"], ids=["NUL", "half", "loop"])
@pytest.mark.parametrize("sample, key", [("audit-v1", "source"), ("tuning-v2", "calibration_file")])
def test_a_stored_path_that_cannot_exist_is_refused_by_name(tmp_path, sample, key, place):
    (tmp_path / "loop").symlink_to("loop")
    document = json.loads((HERE / f"{sample}.json").read_text()) | {key: f"{place}/file"}
    (tmp_path / "edited.json").write_text(json.dumps(document))
    with pytest.raises(labkit.LabError, match=r"The stored path '.*/file' cannot be followed"):
        labkit.open_result(tmp_path / "edited.json")
