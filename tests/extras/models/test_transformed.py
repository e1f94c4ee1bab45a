"""Surveys of plans with pre-steps. The long tests run msModelSlim itself."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import labkit
from labkit.errors import LabError
from labkit.extras.models import modelslim
from labkit.extras.models import transformed as keeping
from labkit.extras.models.exporter import environment, run_exporter
from labkit.extras.models.loading import open_model
from labkit.extras.models.plan import Plan, PreStep, Step
from labkit.extras.models.plan_yaml import plan_document, read_plan
from labkit.extras.models.survey_result import as_survey
from labkit.extras.models.transformed import rotation_objection, rotation_steps, transformed
from labkit.quant.layer_config import LayerConfig
from tests.extras.models.test_survey import TEXT, TOKENIZER, faked, kl_of
from tests.families.qwen import write_qwen3_5
from tests.support.models import saved, tiny_model
from tests.support.needs import tool

DYNAMIC = LayerConfig("w8a8-dynamic")
SMOOTH = (PreStep("flex_smooth_quant"),)
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def source(tmp_path):
    return saved(tiny_model(), tmp_path / "source")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The runs of a stand-in for the exporter, which changes the model: it doubles a weight."""
    calls = []

    def run(model, document, texts, out, *_, **__):
        calls.append(texts)
        tensors = load_file(model / "model.safetensors")
        tensors[f"{DOWN}.weight"] *= 2
        out.mkdir()
        save_file(tensors, out / "quant_model_weights.safetensors")
        (out / "config.json").write_bytes((model / "config.json").read_bytes())
        if texts == ["stop"]:
            raise KeyboardInterrupt
        names = [*tensors, f"{DOWN}.div.mul_scale"] if texts == ["unfolded"] else tensors
        (out / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(names, "FLOAT")))

    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path / "tools"))
    monkeypatch.setattr(environment, "is_installed", lambda: True)
    monkeypatch.setattr(keeping, "run_exporter", run)
    return calls


@pytest.fixture
def real(tmp_path, monkeypatch):
    tool(environment.is_installed(), "needs msModelSlim: labkit tools install msmodelslim")
    monkeypatch.setattr(keeping, "store", lambda: tmp_path / "kept")


def test_a_model_is_made_again_only_for_other_files_steps_or_texts(source, runs):
    model = open_model(source)
    first = transformed(model, SMOOTH, ["a"])
    assert transformed(model, SMOOTH, ["a"]).folder == first.folder and len(runs) == 1
    transformed(model, SMOOTH, ["b"])
    transformed(model, (PreStep("flex_smooth_quant", {"alpha": 0.5}),), ["a"])
    os.utime(source / "model.safetensors", (1, 1))
    transformed(model, SMOOTH, ["a"])
    assert len(runs) == 4
    for text in "ab":  # a rotation reads no text
        transformed(model, rotation_steps(model), [text])
    assert len(runs) == 5
    assert first.folder.parent.stat().st_mode & 0o077 == 0
    assert f"transformed/{first.folder.name}" in first.note and "Delete" in first.note


@pytest.mark.parametrize("text, error", [("stop", KeyboardInterrupt), ("unfolded", LabError)])
def test_a_failed_run_keeps_nothing(source, runs, text, error):
    with pytest.raises(error):
        transformed(open_model(source), SMOOTH, [text])
    assert not any(entry.is_dir() for entry in keeping.store().iterdir())


def test_the_kl_is_against_the_original_and_a_stored_survey_reopens(source, runs, tmp_path):
    plan = Plan((Step(DYNAMIC),), pre_steps=SMOOTH, calibration=(TEXT,))
    found = labkit.survey(source, TEXT, plan=plan, dtype="float16")
    doubled = tiny_model()
    doubled.get_submodule(DOWN).weight.data *= 2
    assert found.kl == pytest.approx(kl_of(tiny_model(), faked(doubled, found.sqnr_db)), rel=0.02)
    assert found.curve[-1].kl == pytest.approx(kl_of(tiny_model(), doubled), rel=1e-3)

    found.save(file := tmp_path / "survey.json")
    assert torch.equal(as_survey(file).layer(DOWN)["weight"], doubled.get_submodule(DOWN).weight)
    (keeping.store() / found.inputs.transformed).rename(tmp_path / "gone")
    with pytest.raises(LabError, match="no longer kept"):
        as_survey(file).layer(DOWN)
    assert len(runs) == 1


def test_what_cannot_be_rotated_says_why(source, runs, monkeypatch):
    model = open_model(source)  # 64 wide, with heads of 16
    assert rotation_steps(model) == (PreStep("quarot", {"block_size": 16}),)
    with pytest.raises(LabError, match=r"block_size is 32.*Use 16"):
        transformed(model, [PreStep("quarot", {"block_size": 32})], ())
    assert "has no working quarot" in rotation_objection(open_model(tiny_model("gpt2"), TOKENIZER))
    assert "Save the model" in rotation_objection(open_model(tiny_model(), TOKENIZER))
    monkeypatch.setattr(environment, "is_installed", lambda: False)
    assert "labkit tools install" in rotation_objection(model) and not runs


def test_a_plan_is_matched_against_the_checkpoints_names(tmp_path):
    folder = saved(tiny_model("mixtral", num_hidden_layers=1), tmp_path)
    stored = {key.removesuffix(".weight") for key in load_file(folder / "model.safetensors")}
    steps = (Step(DYNAMIC, ("*.mlp.*", "*.w[123]", "*o_proj")),)
    with pytest.warns(UserWarning, match=r"matches the plan's '\*.mlp.\*'\. .*block_sparse_moe"):
        found = labkit.survey(folder, TEXT, plan=Plan(steps, calibration=(TEXT,)))
    assert sum(len(group.layers) for group in found.ranking) == 4 * 3 + 1
    assert set(found.export_exclude(2)) < stored and "experts.3.w2" in found.exclude_yaml(2)
    older = Plan((Step(DYNAMIC, ("model.layers.0.mlp.experts.*",)),)).respelt(open_model(folder))
    assert older.steps[0].include == ("model.layers.0.block_sparse_moe.experts.*",)


@pytest.mark.long
def test_a_vision_models_patterns_may_name_its_tower(tmp_path):
    model = open_model(write_qwen3_5(tmp_path / "model"))
    steps = (Step(DYNAMIC, ("model.language_model.*", "model.layers.*"), ("*visual*", "mtp*")),)
    assert Plan(steps).unmatched(model) == ["model.layers.*"]
    assert Plan(steps).configs_for(model).keys() == model.layers.keys()


@pytest.mark.long
def test_a_survey_quantizes_the_weights_that_one_export_does(real, tmp_path):
    model = tiny_model(tie_word_embeddings=True).bfloat16()
    model.model.layers[0].input_layernorm.weight.data[3] = 8
    source = saved(model, tmp_path / "source")
    steps = rotation_steps(open_model(source), smooth=0.5)
    plan = Plan((Step(DYNAMIC),), pre_steps=steps, calibration=(TEXT,), model_type="llama")
    found = labkit.survey(source, TEXT, plan=plan.save(tmp_path / "plan.yaml")[0])
    assert found.curve[-1].kl < found.kl < 0.01

    run_exporter(source, plan_document(plan), [TEXT], tmp_path / "out", "Qwen3-8B")
    (file,) = (tmp_path / "out").glob("*.safetensors")
    exported = load_file(file)
    for name in found.sqnr_db:
        step = exported[f"{name}.weight_scale"].float()
        codes = found.layer(name)["weight"] / step
        assert (codes - exported[f"{name}.weight"]).abs().max() <= 1
        assert not torch.allclose(codes * step, model.get_submodule(name).weight.float(), atol=0.05)
    # The exporter's float output is a model like any other.
    (kept,) = (entry for entry in keeping.store().iterdir() if entry.is_dir())
    assert labkit.survey(kept, TEXT, calibration=TEXT).quantized_share == 1


@pytest.mark.long
def test_the_shipped_recipes_are_read_or_sent_on(real):
    outcomes = Counter()
    for name in environment.shipped_recipes():
        try:
            outcomes["read"] += bool(read_plan(name).steps)
        except LabError as error:
            outcomes["export" if "`labkit export`" in str(error) else "diffusion"] += 1
    assert outcomes == {"read": 47, "export": 32, "diffusion": 10}
    plan = read_plan("qwq-32b-w8a8")
    assert [step.type for step in plan.pre_steps] == ["quarot", "iter_smooth"] and plan.calibration
    with pytest.raises(LabError, match="nearest are default-w8a8"):
        read_plan("default_w8a8")


@pytest.mark.long
def test_the_tools_own_classes_check_a_pre_step(real, source):
    plan = Plan((Step(DYNAMIC),), calibration=(TEXT,))
    with pytest.raises(LabError, match=r"(?s)msModelSlim failed.*max_tp_size"):
        labkit.survey(
            source, plan=replace(plan, pre_steps=(PreStep("quarot", {"max_tp_size": 3}),))
        )


DEFAULTS = """
import json
from msmodelslim.core.quant_service.modelslim_v1.quant_config import ModelslimV1ServiceConfig
print(ModelslimV1ServiceConfig(**json.loads(input())).model_dump_json(serialize_as_any=True))
"""


@pytest.mark.long
def test_the_defaults_that_are_written_down_are_the_tools(real):
    linear = {"qconfig": {"weight": modelslim.CACHE_QCONFIG.model_dump()}}
    spec = {"process": [{"type": "iter_smooth"}, {"type": "linear_quant", **linear}]}
    path = os.pathsep.join(map(str, environment.search_path(environment.pins_of("Qwen3-8B"))))
    output = subprocess.check_output(
        [sys.executable, "-c", DEFAULTS],
        input=json.dumps(spec),
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    theirs = json.loads(output.splitlines()[-1])
    smooth, quant = theirs["process"]
    assert theirs["dataset"] == modelslim.Spec().dataset
    assert modelslim.modelled_alpha(smooth) == modelslim.IterSmooth().alpha
    ours = modelslim.LinearQuant(**linear)
    assert set(quant) == {"type", *ours.model_dump()}
    assert modelslim.LinearQuant(**{key: quant[key] for key in ours.model_dump()}) == ours
