"""Plans and their files. test_export_for_real.py gives such files to msModelSlim itself."""

import json
from dataclasses import replace

import pytest
import yaml

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.models.plan import Plan, PreStep, Step
from labkit.extras.models.plan_yaml import check_plan_path, read_plan
from labkit.quant.layer_config import LayerConfig
from labkit.quant.transforms.rotation import Rotation
from labkit.quant.transforms.smoothing import Smoothing
from tests.support.needs import reference

STATIC = LayerConfig("w8a8-static", asymmetric=True)
DYNAMIC = LayerConfig("w8a8-dynamic")
PLAN = Plan((Step(DYNAMIC),), calibration=("one", 'two: "二"\n# three'))
WEIGHT = "{scope: per_channel, dtype: int8, symmetric: true, method: minmax}"
W8A16 = f"type: linear_quant, qconfig: {{weight: {WEIGHT}}}"


def spec_of(path):
    return yaml.safe_load(path.read_bytes())["spec"]


def written(folder, spec):
    (folder / "own.yaml").write_text(f"apiversion: modelslim_v1\nspec: {{{spec}}}")
    return folder / "own.yaml"


def test_a_layer_gets_the_first_step_that_takes_it():
    layers = [f"layers.{n}.mlp.{part}_proj" for n in (0, 1) for part in ("gate", "up", "down")]
    steps = (
        Step(STATIC, ("*.[!0].*",), ("*down*",)),
        Step(DYNAMIC, ("*",), ("layers.0.*down_????",)),
    )
    assert Plan(steps).configs(layers, architecture_of("llama")) == {
        "layers.0.mlp.gate_proj": DYNAMIC,
        "layers.0.mlp.up_proj": DYNAMIC,
        "layers.1.mlp.gate_proj": STATIC,
        "layers.1.mlp.up_proj": STATIC,
        "layers.1.mlp.down_proj": DYNAMIC,
    }
    with pytest.raises(LabError, match="gate_up_proj differently"):
        Plan(steps).without(["layers.1.mlp.up_proj"]).configs(layers, architecture_of("llama"))


def test_every_exportable_choice_reads_back(tmp_path):
    integer = STATIC, LayerConfig("w8a8-static"), DYNAMIC, LayerConfig("w8a16"), LayerConfig("w4a8")
    choices = [replace(c, method=method) for c in integer for method in ("min-max", "ssz", "gptq")]
    choices += [LayerConfig("mxfp8"), LayerConfig("mxfp4")]
    steps = tuple(Step(c, (f"*.{n}.*", "no"), ("*down*",)) for n, c in enumerate(choices))
    plan = Plan(
        steps,
        (Smoothing(0.75),),
        True,
        calibration=PLAN.calibration,
        chip="950",
        model_type="llama",
    )
    assert read_plan(plan.save(tmp_path / "plan.yaml")[0]) == plan


def test_all_that_runs_the_model_is_one_group(tmp_path):
    """msModelSlim cannot run a 16-bit model again once a step has finished."""
    steps = Step(LayerConfig("w8a16"), ("*.0.*",)), Step(STATIC, ("*.1.*",)), Step(DYNAMIC)
    file, _ = replace(PLAN, steps=steps, transforms=(Smoothing(0.5),), kv_cache=True).save(
        tmp_path / "plan.yaml"
    )
    smooth, group, last = spec_of(file)["process"]
    assert (smooth["type"], group["type"], last["type"]) == ("iter_smooth", "group", "linear_quant")
    assert [(part["type"], part["include"]) for part in group["configs"]] == [
        ("linear_quant", ["*.0.*"]),
        ("linear_quant", ["*.1.*"]),
        ("dynamic_cache", ["*"]),
    ]
    assert {"lm_head", "*.gate"} <= set(last["exclude"])


def test_the_data_is_found_from_any_folder_and_after_a_move(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file, data = PLAN.save("first/plan.yaml")
    assert spec_of(file)["dataset"] == data.name == "plan.calibration.json"
    assert "first" not in file.read_text()
    assert json.loads(data.read_bytes()) == ["one", 'two: "二"\n# three']
    moved = file.parent.rename(tmp_path / "second")
    assert read_plan(moved / "plan.yaml") == PLAN


def test_any_name_and_folder_will_do(tmp_path):
    file, data = PLAN.save(tmp_path / "我的 plans" / "my 计划.yaml")
    assert spec_of(file)["dataset"] == data.name and read_plan(file) == PLAN


@pytest.mark.parametrize(
    "name, reason",
    [
        ("plan.json", "must end in .yaml"),
        ("own.yaml", "own.yaml exists"),
        ("data.yaml", "data.calibration.json exists"),
    ],
)
def test_a_bad_destination_is_refused(tmp_path, name, reason):
    written(tmp_path, "")
    (tmp_path / "data.calibration.json").write_text("[]")
    with pytest.raises(LabError, match=reason):
        check_plan_path(tmp_path / name)


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"transforms": (Rotation(),)}, "rotate is not exportable"),
        ({"transforms": (Smoothing(1),)}, "alpha"),
        ({"calibration": ()}, "no calibration text"),
        ({"steps": (Step(LayerConfig("fp8")),)}, "Use mxfp8"),
        ({"steps": (Step(LayerConfig("w4a16")),)}, "cannot export w4a16"),
        ({"steps": (Step(LayerConfig("w4a8", "gptq-ordered")),)}, "no method gptq-ordered"),
        ({"steps": (Step(LayerConfig("mxfp8", "ssz")),)}, "needs integer weights"),
        ({"steps": (Step(DYNAMIC, ("*.{q,k,v}_proj",)),)}, "must be written out"),
    ],
)
def test_a_plan_replaces_the_last_only_if_it_is_exportable(tmp_path, change, reason):
    replace(PLAN, transforms=(Smoothing(0.5),)).save(tmp_path / "plan.yaml")
    file, _ = PLAN.save(tmp_path / "plan.yaml")
    with pytest.raises(LabError, match=reason):
        replace(PLAN, **change).save(file)
    assert read_plan(file) == PLAN


def test_anyones_yaml_is_read_with_msmodelslims_defaults(tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"inputs_pretokenized": "a text"}\n')
    process = f"[{{type: iter_smooth}}, {{type: group, configs: [{{{W8A16}}}]}}]"
    plan = read_plan(written(tmp_path, f"dataset: mine.jsonl, process: {process}"))
    assert plan == Plan(
        (Step(LayerConfig("w8a16")),), transforms=(Smoothing(0.9),), calibration=("a text",)
    )


@pytest.mark.parametrize(
    "process, reason",
    [
        (f"[{{{W8A16}}}, {{type: iter_smooth}}]", "must come first"),
        ("[{type: quarot, online: true}]", "while the model runs.*labkit export.*labkit evaluate"),
        ("[{type: iter_smooth, symmetric: false}]", "gives the norms biases"),
        ("[{type: float_sparse}]", "sparse.*labkit export"),
        (f"[{{{W8A16}}}, {{type: fa3_quant}}]", "FA3.*labkit export"),
        ("[{type: module_func}]", "inner workings"),
        ("[{type: quarot, block_size: 2020-01-01}]", "block_size"),
        ("[], prior: [{}]", "prior stage"),
        (f"[{{{W8A16.replace('true', 'false')}}}]", "weights asymmetric int8"),
        ("[&loop {type: group, configs: [*loop]}]", "holds itself"),
        ("!!bool x", "does not fit its !!tag"),
        ("[", "not valid YAML"),
        ("!!python/name:os.getcwd ''", "not valid YAML"),
    ],
)
def test_what_a_plan_cannot_hold_is_refused(tmp_path, process, reason):
    with pytest.raises(LabError, match=reason):
        read_plan(written(tmp_path, f"process: {process}"))


@pytest.mark.parametrize(
    "before",
    [
        [{"type": "quarot", "block_size": 32}, {"type": "iter_smooth", "alpha": 0.5}],
        [{"type": "iter_smooth", "enable_subgraph_type": ["ov"]}],
        [{"type": "flex_smooth_quant", "exclude": ["*.{q,k}_proj"]}],
    ],
)
def test_the_steps_before_linear_quant_are_kept_as_written(tmp_path, before):
    process = f"[{json.dumps(before)[1:-1]}, {{{W8A16}}}]"
    plan = replace(read_plan(written(tmp_path, f"process: {process}")), calibration=("a",))
    file, _ = plan.save(tmp_path / "plan.yaml")
    assert spec_of(file)["process"][:-1] == before and not plan.smooth
    assert read_plan(file) == plan


def test_rotation_is_written_before_smoothing(tmp_path):
    plan = replace(PLAN, pre_steps=(PreStep("quarot"),), transforms=(Smoothing(0.5),))
    process = spec_of(plan.save(tmp_path / "plan.yaml")[0])["process"]
    assert [step["type"] for step in process] == ["quarot", "iter_smooth", "linear_quant"]


def test_the_older_format_is_sent_to_the_exporter(tmp_path):
    (tmp_path / "old.yaml").write_text("apiversion: modelslim_v0\nspec: {calib_cfg: {w_bit: 8}}")
    with pytest.raises(LabError, match=r"older format.*labkit export"):
        read_plan(tmp_path / "old.yaml")


def test_a_multimodal_plan_has_its_header_and_keeps_its_texts(tmp_path):
    plan = replace(PLAN, model_type="qwen3_5")
    file, _ = plan.save(tmp_path / "plan.yaml")
    assert yaml.safe_load(file.read_bytes())["apiversion"] == "multimodal_vlm_modelslim_v1"
    assert spec_of(file)["dataset"] == "calibImages" and read_plan(file) == plan


def test_a_plan_from_a_later_release_asks_for_an_upgrade(tmp_path):
    file, _ = PLAN.save(tmp_path / "plan.yaml")
    file.write_text(file.read_text().replace("format_version: 2", "format_version: 99"))
    with pytest.raises(LabError, match="Upgrade labkit"):
        read_plan(file)


@pytest.mark.parametrize(
    "sample",
    [
        "w8a8_bf16_down_float",
        "w8a16_fp16",
        "w8a8_mxfp8_bf16",
        "qwen3_smoothed_c8",
        "qwen3_moe_w4a8",
    ],
)
def test_the_settings_in_a_real_export_predict_its_tags(sample):
    folder = reference(f"samples/ascendv1_{sample}")
    plan = read_plan(next(folder.glob("*_best_practice.yaml")))
    described = json.loads((folder / "quant_model_description.json").read_text())
    layers = [key.removesuffix(".weight") for key in described if key.endswith("_proj.weight")]
    choices = replace(plan, transforms=()).configs(layers, architecture_of(""))
    tags = {
        "W8A8": STATIC,
        "W8A8_DYNAMIC": DYNAMIC,
        "W8A16": LayerConfig("w8a16"),
        "W4A8_DYNAMIC": LayerConfig("w4a8", "ssz"),
        "W8A8_MXFP8": LayerConfig("mxfp8"),
        "FLOAT": None,
    }
    assert choices
    assert [choices.get(n) for n in layers] == [tags[described[f"{n}.weight"]] for n in layers]
    assert plan.kv_cache == ("kv_cache_type" in described)


def test_the_file_names_the_adapter_for_its_model(tmp_path):
    file, _ = replace(PLAN, model_type="qwen3_moe").save(tmp_path / "plan.yaml")
    assert "--model_type Qwen3-30B " in file.read_text()
    adapter = architecture_of("gpt2").adapter
    assert (adapter.name, adapter.smooths) == ("default", False)


@pytest.mark.parametrize("edited", [0, 1], ids=["the YAML", "the texts"])
def test_an_edited_file_is_never_replaced(edited, tmp_path):
    file = PLAN.save(tmp_path / "plan.yaml")[edited]
    file.write_text(mine := file.read_text().replace("one", "mine").replace("size: 4", "size: 2"))
    with pytest.raises(LabError, match=f"{file.name} exists"):
        replace(PLAN, transforms=(Smoothing(0.5),)).save(tmp_path / "plan.yaml")
    assert file.read_text() == mine
