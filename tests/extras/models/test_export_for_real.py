"""The real msModelSlim exports tiny models."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import labkit
from labkit import LabError
from labkit.cli import main
from labkit.extras.models.exporter import environment, shipped_recipes
from tests.support.exportable import DENSE, MOE, fingerprint, real_exporter, write_model  # noqa: F401

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("real_exporter")]

SECRET = "The patient in room nine has a rare illness."


def recipe(folder, **changes):
    """The tool's own default-w8a8, without smoothing, and with changes to its linear_quant."""
    document = yaml.safe_load(shipped_recipes()["default-w8a8"].read_text())
    document["spec"]["process"] = [document["spec"]["process"][1] | changes]
    (folder / "recipe.yaml").write_text(yaml.safe_dump(document))
    return folder / "recipe.yaml"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    ("settings", "max_kl"), [(DENSE, 0.0016), (MOE, 0.05)], ids=["dense", "moe"]
)
def test_an_export_has_the_kl_that_tuning_predicted(settings, max_kl, tmp_path):
    model = write_model(settings, tmp_path / "model")
    tuned = labkit.tune(model, max_kl=max_kl)
    assert tuned.met
    # The plan with the most schemes tests the most of the YAML.
    at = max(range(len(tuned.points)), key=lambda n: len(tuned.points[n].plan.steps))
    assert len(tuned.points[at].plan.steps) > 1
    plan, _ = tuned.plan_at(at).save(tmp_path / "plan.yaml")
    exported = labkit.export(model, plan, tmp_path / "export")
    assert not exported.faulty
    found = labkit.evaluate(exported.folder, against=model)
    assert not found.faulty
    assert found.kl == pytest.approx(tuned.points[at].kl, rel=0.25)


def test_a_tied_model_in_a_chinese_folder_is_exported_unchanged_and_in_private(tmp_path, capsys):
    home = tmp_path / "我的 模型"
    model = write_model(DENSE | {"model_type": "llama", "tie_word_embeddings": True}, home / "m")
    (model / "notes.txt").write_text(SECRET)
    (model / "model.safetensors").chmod(0o440)
    before, out = fingerprint(model), home / "新 的" / "export"
    given = ["--plan", "default-w8a8", "--calibration", model / "notes.txt", "--out", out]
    assert main(["export", str(model), *map(str, given), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert list(printed["layers"].values()) == ["W8A8_DYNAMIC"] * 14
    assert fingerprint(model) == before
    assert names(home) == ["m", "新 的"]
    for file in out.iterdir():
        for private in (SECRET, tmp_path.name, "labkit-export", str(environment.tools_folder())):
            assert private.encode() not in file.read_bytes(), file
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (out / name).read_bytes() == (model / name).read_bytes()
    (shard,) = out.glob("*.safetensors")
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(load_file(shard)["lm_head.weight"], embedding)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False


def test_mixtral_s_experts_are_quantized_only_by_the_checkpoint_s_names(tmp_path):
    settings = DENSE | {"model_type": "mixtral", "num_local_experts": 4}
    model = write_model(settings, tmp_path / "model")
    plan = recipe(tmp_path, include=["*self_attn*", "*.mlp.experts.*"])
    with pytest.raises(
        LabError, match=r"All 24 matrices of the experts stayed in float(?s:.*)\.log"
    ):
        labkit.export(model, plan, tmp_path / "out", calibration=SECRET)
    assert names(tmp_path) == ["model", "recipe.yaml"]
    plan = recipe(tmp_path, include=["*.experts.{0..3}.w{1,2,3}"])
    layers = labkit.export(model, plan, tmp_path / "out", calibration=SECRET).layers
    assert list(layers.values()).count("W8A8_DYNAMIC") == 24


def test_a_failure_gives_the_tool_s_words_and_log_and_leaves_nothing(tmp_path):
    model = write_model(DENSE, tmp_path / "model")
    plan = recipe(tmp_path, type="no_such_step")
    with pytest.raises(LabError, match=r"msModelSlim failed: (?s:.*)no_such_step") as error:
        labkit.export(model, plan, tmp_path / "new" / "out")
    assert "no_such_step" in Path(str(error.value).rpartition("log is ")[2]).read_text()
    assert names(tmp_path) == ["model", "recipe.yaml"]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_s_own_code_runs_only_if_it_is_trusted(trusted, tmp_path):
    model, mark = write_model(DENSE, tmp_path / "model"), tmp_path / "ran"
    (model / "own.py").write_text(
        f"open({str(mark)!r}, 'w').close()\nfrom transformers import Qwen3Config as Config\n"
    )
    config = json.loads((model / "config.json").read_text())
    own_code = {"AutoConfig": "own.Config"}
    (model / "config.json").write_text(json.dumps(config | {"auto_map": own_code}))
    found = labkit.export(model, recipe(tmp_path), tmp_path / "out", trust_remote_code=trusted)
    assert mark.exists() == trusted
    assert json.loads((found.folder / "config.json").read_text())["auto_map"] == own_code
    assert (found.folder / "own.py").is_file()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_export_leaves_no_folder_and_no_process(stop, tmp_path):
    psutil = pytest.importorskip("psutil")
    model = write_model(DENSE, tmp_path / "model")
    environment.search_path(environment.pins_of("Qwen3-8B"))  # so that the only child is the tool
    command = ["export", model, "--plan", "default-w8a8", "--out", tmp_path / "out"]
    process = subprocess.Popen(
        [sys.executable, "-m", "labkit", *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job's is off
    )
    while not any(tmp_path.glob(".labkit-export-*/**/export")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    (tool,) = psutil.Process(process.pid).children()
    log = Path(os.readlink(f"/proc/{tool.pid}/fd/1"))
    process.send_signal(stop)
    said = process.communicate(timeout=60)[1]
    psutil.wait_procs([tool], timeout=10)
    assert not tool.is_running() or tool.status() == psutil.STATUS_ZOMBIE
    assert "SUCCESS" not in log.read_text()
    assert not (tmp_path / "out").exists()
    if stop != signal.SIGKILL:
        assert (process.returncode, names(tmp_path)) == (130, ["model"])
        assert f"log is {log}" in said


def test_the_pins_are_those_of_the_tool_s_own_settings():
    assert environment.pins_of("GLM-4.5") == ["transformers==4.57.3"]
    assert environment.pins_of("DeepSeek-R1-Distill-Qwen-7B") == ["transformers==4.57.6"]
    assert environment.pins_of("Kimi-K2.5")[1] == "compressed-tensors==0.13.0"
    assert environment.reads_fp8("DeepSeek-V3") and not environment.reads_fp8("Qwen3-8B")
