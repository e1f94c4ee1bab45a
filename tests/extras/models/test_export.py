"""What export does around the tool. test_export_for_real.py runs the tool itself."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import labkit
from labkit import LabError
from labkit.cli import main
from labkit.extras.checkpoints.folder import read_folder
from labkit.extras.models.exporter import environment, running, staging
from labkit.extras.models.exporter.datasets import write_recipe
from labkit.extras.models.exporter.launch import CubeProducts
from labkit.extras.models.exporter.plan_check import check_plan
from labkit.extras.models.exporter.staging import model_folder, stage
from labkit.progress import progress_bar

UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
PER_TOKEN = {"act": {"dtype": "int8", "scope": "per_token"}, "weight": {"dtype": "int8"}}


@pytest.fixture(autouse=True)
def no_tools(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path / "tools"))


def checked(folder, tags, *steps, more=None):
    """Check an export with these tags, and `more` tensors, against these linear_quant steps."""
    tensors = {f"{name}.weight": torch.zeros(2, 2) for name in tags} | (more or {})
    save_file(tensors, folder / "quant_model_weights.safetensors")
    description = {f"{name}.weight": tag for name, tag in tags.items()}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    (folder / "config.json").write_text('{"num_hidden_layers": 1}')
    process = [{"type": "linear_quant", "qconfig": PER_TOKEN} | step for step in steps]
    document = {"spec": {"process": [{"type": "group", "configs": process}]}}
    return check_plan(read_folder(folder), document)


def test_a_layer_gets_the_first_step_that_takes_it(tmp_path):
    tags = {UP: "W8A16", DOWN: "W8A8_DYNAMIC"}
    first = {"qconfig": {"weight": {"dtype": "int8"}}, "include": ["*.{0..3}.mlp.{gate,up}_proj"]}
    assert checked(tmp_path, tags | {"lm_head": "FLOAT"}, first, {}) == (tags, [])


@pytest.mark.parametrize(
    ("down", "step", "message"),
    [
        ("FLOAT", {}, "FLOAT where the plan says W8A8_DYNAMIC, for model.layers.0.mlp.down_proj"),
        ("W8A8", {}, "W8A8 where the plan says W8A8_DYNAMIC"),
        ("W8A8_DYNAMIC", {"exclude": ["*down*"]}, "W8A8_DYNAMIC where the plan says FLOAT"),
        ("W8A8_DYNAMIC", {"type": "dynamic_cache"}, "int8 KV cache, but msModelSlim wrote none"),
    ],
)
def test_an_export_that_departs_from_its_plan_fails(tmp_path, down, step, message):
    with pytest.raises(LabError, match=message):
        checked(tmp_path, {UP: "W8A8_DYNAMIC", DOWN: down}, step)


def test_a_plan_that_quantized_nothing_fails(tmp_path):
    with pytest.raises(LabError, match="quantized nothing"):
        checked(tmp_path, {UP: "FLOAT"}, {"include": ["*.fc1"]})


def test_experts_that_stayed_one_float_tensor_fail(tmp_path):
    stacked = {"model.layers.0.mlp.experts.down_proj": torch.zeros(4, 2, 2)}
    with pytest.raises(LabError, match=r"FLOAT where .*experts\.0\.down_proj"):
        checked(tmp_path, {UP: "W8A8_DYNAMIC"}, {}, more=stacked)


def test_a_draft_block_in_float_and_an_idle_pattern_are_named(tmp_path):
    tags = {UP: "W8A8_DYNAMIC", "model.layers.1.eh_proj": "FLOAT"}
    draft, idle = checked(tmp_path, tags, {"include": ["*_proj", "*.fc1"]})[1]
    assert "model.layers.1.eh_proj" in draft
    assert idle == "No layer matches *.fc1."


def test_a_model_of_transformers_5_is_staged_for_transformers_4(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 5e5}
    config = {"model_type": "qwen3_moe", "dtype": "bfloat16", "num_local_experts": 4}
    config |= {"rope_parameters": rope, "tie_word_embeddings": True, "auto_map": {"A": "own.A"}}
    tokenizer = {"tokenizer_class": "TokenizersBackend", "eos_token": "</s>"}
    files = {"config": config, "tokenizer_config": tokenizer, "tokenizer": {}, "private": []}
    for name, document in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    (tmp_path / "own.py").touch()
    save_file({"model.embed_tokens.weight": torch.eye(2)}, tmp_path / "model.safetensors")

    stage(tmp_path, tmp_path / "new", old_transformers=True, trust_remote_code=False)

    staged = {file.stem: json.loads(file.read_text()) for file in tmp_path.glob("new/*.json")}
    assert "private" not in staged and not any(tmp_path.glob("new/*.py"))
    assert staged["config"] == {
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "torch_dtype": "bfloat16",
        "num_local_experts": 4,
        "num_experts": 4,
        "rope_parameters": rope,
        "rope_theta": 5e5,
        "rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": 4.0},
        "tie_word_embeddings": False,
    }
    assert staged["tokenizer_config"]["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert staged["tokenizer_config"]["pad_token"] == "</s>"
    shard = staged["model.safetensors.index"]["weight_map"]["lm_head.weight"]
    assert torch.equal(load_file(tmp_path / "new" / shard)["lm_head.weight"], torch.eye(2))


def test_a_pickled_model_is_staged_as_safetensors_and_untied(tmp_path):
    (tmp_path / "config.json").write_text('{"tie_word_embeddings": true}')
    shared = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], torch.eye(2))
    torch.save(shared, tmp_path / "pytorch_model.bin")
    stage(tmp_path, tmp_path / "new", old_transformers=True, trust_remote_code=False)
    (shard,) = tmp_path.glob("new/*.safetensors")
    assert torch.equal(load_file(shard)["lm_head.weight"], torch.eye(2))
    assert json.loads((tmp_path / "new/config.json").read_text()) == {"tie_word_embeddings": False}


def test_the_recipe_that_reaches_the_export_names_no_folder(tmp_path):
    (tmp_path / "my images").mkdir()
    name = write_recipe({"spec": {"dataset": str(tmp_path / "my images")}}, [], tmp_path)
    assert yaml.safe_load((tmp_path / name).read_text()) == {"spec": {"dataset": "dataset"}}
    assert (tmp_path / "dataset").is_dir()


def test_a_16_bit_product_is_summed_in_float32_and_rounded_once():
    x, weight = torch.tensor([[256.0, 1, 1, 1, 1]]), torch.ones(1, 5, dtype=torch.bfloat16)
    with CubeProducts():  # bfloat16's step at 256 is 2, so a 16-bit sum would stay at 256
        results = torch.nn.functional.linear(x, weight), x @ weight.T
    assert [(y.item(), y.dtype) for y in results] == [(260, torch.bfloat16)] * 2


def test_two_installs_at_once_fetch_once_and_a_failed_one_leaves_nothing(monkeypatch):
    fetched = []

    def pip(requirements, *options):
        if "--dry-run" in options:
            report = '{"install": [{"metadata": {"name": "msmodelslim", "version": "26.1.0"}}]}'
            Path(options[-1]).write_text(report)
            return
        Path(options[-1], "msmodelslim").mkdir()
        time.sleep(0.05)
        assert not environment.is_installed()
        fetched.append(requirements)
        if len(fetched) == 1:
            raise LabError("no index")

    monkeypatch.setattr(environment, "_pip", pip)
    with pytest.raises(LabError, match="no index"):
        labkit.tools(install="msmodelslim")
    assert not labkit.tools().installed
    with ThreadPoolExecutor() as pool:
        assert all(found.installed for found in pool.map(labkit.tools, ["msmodelslim"] * 2))
    assert fetched == [["msmodelslim==26.1.0"]] * 2


def test_without_the_tool_both_commands_say_how_to_get_it(tmp_path, capsys):
    assert main(["tools"]) == 0
    assert "labkit tools install msmodelslim" in capsys.readouterr().out
    with pytest.raises(LabError, match="labkit tools install msmodelslim"):
        labkit.export(tmp_path, "default-w8a8", tmp_path / "out")


def test_an_existing_out_is_kept_even_if_it_is_filled_meanwhile(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(LabError, match="replaces nothing"), running.appearing(out) as whole:
        whole.mkdir()
        out.mkdir()
        (out / "mine").write_text("kept")
    with pytest.raises(LabError, match="replaces nothing"):
        labkit.export(tmp_path, "default-w8a8", out)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "mine"]


def test_what_is_no_float_model_is_refused(tmp_path):
    with pytest.raises(LabError, match="There is no folder"):
        model_folder(tmp_path / "absent")
    with pytest.raises(LabError, match=r"no config\.json"):
        model_folder(tmp_path)
    for name in ("config.json", "quant_model_description.json"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(LabError, match="an export already"):
        model_folder(tmp_path)


@pytest.mark.parametrize(("measured", "device"), [(True, "npu"), (False, "cpu")])
def test_the_tool_gets_the_npu_of_a_host_that_has_a_real_one(monkeypatch, measured, device):
    monkeypatch.setattr(running, "choose_backend", lambda *_: SimpleNamespace(measured=measured))
    assert running.exporter_device("auto") == device


def test_a_failure_is_told_by_its_cause():
    log = (
        "12:00 - ERROR - Original exception: KeyError('head_dim')\n"
        "AttributeError: one that was handled\n"
        "msmodelslim.utils.exception.UnexpectedError: Code: 500, Message: Unexpected error.\n"
    )
    assert running.reason_in(log, 1) == "KeyError('head_dim')"
    assert "SIGKILL" in running.reason_in(log, -9)


def test_a_download_of_nothing_prints_nothing(capsys):
    with staging._Bar(total=0, unit="B") as bar:
        bar.set_description_str("Download complete")  # as the hub does
    assert capsys.readouterr().err == ""


def test_a_bar_that_the_hub_left_open_does_not_give_each_update_a_line(capsys):
    with staging._Bar(total=0), progress_bar(None, "Exporting", total=4, mininterval=0) as bar:
        bar.start_t -= 2
        bar.update(2)
        shown = "".join(capsys.readouterr())
    assert "2/4" in shown and "\n" not in shown


def test_a_slow_download_shows_its_progress(capsys):
    with staging._Bar(total=4, desc="Fetching", mininterval=0) as bar:
        bar.start_t -= 2
        bar.update(2)
    assert "2/4" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["model.safetensors", "模型"])
def test_a_file_or_a_missing_chinese_folder_is_no_name_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    Path("model.safetensors").touch()
    with pytest.raises(LabError, match="There is no folder"):
        model_folder(name)


@pytest.mark.parametrize("config", [{}, {"auto_map": {"AutoConfig": "own.Config"}}])
def test_scripts_reach_the_export_only_if_the_model_has_code(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").touch()
    (tmp_path / "out").mkdir()
    staging.restore(tmp_path, tmp_path / "out")
    assert (tmp_path / "out" / "own.py").exists() == bool(config)


def test_packages_install_from_a_kernel_which_makes_pip_print_in_colour(tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path))
    monkeypatch.setenv("FORCE_COLOR", "1")  # as ipykernel does
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    overlay, _ = environment.search_path(["numpy"])
    assert list(overlay.iterdir()) == []  # labkit's own numpy serves


def test_pip_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pip.py").write_text("print('the code of a model')")
    environment.home().mkdir(parents=True)
    assert "--target" in environment._pip([], "--help")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("spec: {dataset: .}", "calibrates on a folder"),
        ("{spec: {}, metadata: {label: {format: labkit-plan, chip: B9}}}", "chip is 'B9'"),
    ],
)
def test_a_bad_recipe_is_refused_before_the_model_is_read(tmp_path, monkeypatch, recipe, message):
    monkeypatch.setattr(environment, "is_installed", lambda: True)
    (tmp_path / "recipe.yaml").write_text(recipe)
    with pytest.raises(LabError, match=message):
        labkit.export(tmp_path / "absent", tmp_path / "recipe.yaml", tmp_path / "out")


@pytest.mark.parametrize("calibration", [[], "", [""]])
def test_no_calibration_text_never_means_the_tools_own(tmp_path, monkeypatch, calibration):
    monkeypatch.setattr(environment, "is_installed", lambda: True)
    (tmp_path / "recipe.yaml").write_text("spec: {}")
    with pytest.raises(LabError, match="holds no text"):
        labkit.export(tmp_path, tmp_path / "recipe.yaml", tmp_path / "out", calibration=calibration)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"model_type": "llama"}', "needs hidden_size"),
        ("config.json", '{"quantization_config": {"quant_method": "gptq"}}', "already quantized"),
    ],
)
def test_a_model_with_unfit_settings_is_refused(tmp_path, name, text, message):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / name).write_text(text)
    with pytest.raises(LabError, match=message):
        stage(
            model_folder(tmp_path), tmp_path / "new", old_transformers=True, trust_remote_code=False
        )


def test_fp8_by_compressed_tensors_needs_an_adapter_that_reads_fp8(tmp_path, monkeypatch):
    declared = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": declared}))
    monkeypatch.setattr(environment, "adapters", lambda: {"GLM-4.5": "glm4_moe"})
    monkeypatch.setattr(environment, "reads_fp8", lambda _: False)
    with pytest.raises(LabError, match="cannot read an FP8 release"):
        running.run_exporter(tmp_path, {}, [], tmp_path / "out", "GLM-4.5", device="cpu")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stand in for the hub and the tool. What is fetched of `files` appears in `cache`."""
    files, cache = {"config.json": {"model_type": "llama"}}, tmp_path / "cache"

    def snapshot_download(name, allow_patterns, **_):
        cache.mkdir(exist_ok=True)
        for file, document in files.items():
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).write_text(json.dumps(document))
        return str(cache)

    def export(out="out", **options):
        label = {"format": "labkit-plan", "model_type": "llama"}
        (tmp_path / "plan.yaml").write_text(json.dumps({"spec": {}, "metadata": {"label": label}}))
        labkit.export("maker/model", tmp_path / "plan.yaml", tmp_path / out, **options)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr(environment, "is_installed", lambda: True)
    monkeypatch.setattr(environment, "adapters", lambda: {"Qwen3-8B": "qwen3"})
    monkeypatch.setattr("labkit.extras.models.export.run_exporter", Mock(side_effect=SystemExit))
    return SimpleNamespace(files=files, cache=cache, export=export)


def quantized_by(method):
    return {"config.json": {"model_type": "llama", "quantization_config": {"quant_method": method}}}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {"adapter": "Qwen9"}, "no adapter 'Qwen9'"),
        ({}, {"device": "cuda"}, "must be cpu, npu"),
        ({}, {"out": "plan.yaml/out"}, "plan.yaml"),
        ({"config.json": {"model_type": "qwen3"}}, {}, "plan is for a llama model"),
        (quantized_by("gptq"), {}, "already quantized"),
        (quantized_by("fp8"), {}, "cannot read an FP8 release"),
        ({"quant_model_description.json": {}}, {}, "an export already"),
    ],
)
def test_a_refusal_costs_no_download_of_weights(hub, files, options, message):
    hub.files |= files | {"model.safetensors": {}}
    with pytest.raises(LabError, match=message):
        hub.export(**options)
    assert not (hub.cache / "model.safetensors").exists()


@pytest.mark.parametrize(
    "weights", [["model.safetensors", "pytorch_model.bin"], ["pytorch_model.bin"]]
)
def test_the_tool_gets_the_weights_and_pickles_only_for_lack_of_others(hub, weights):
    hub.files |= dict.fromkeys(weights, 0)
    with pytest.raises(SystemExit):
        hub.export()
    assert {file.name for file in hub.cache.iterdir()} == {"config.json", weights[0]}
