"""Tuning: the search against brute force, and the commands from a model to its plan."""

import itertools
import json
import random

import pytest
import torch
import yaml

import labkit
from labkit.cli import main
from labkit.models.plans.plan import Choice
from labkit.models.tuning.search import Option, cheapest
from tests.support.models import byte_tokenizer, saved, tiny_model

STATIC, DYNAMIC = Choice("w8a8-static"), Choice("w8a8-dynamic")
BROKEN = "model.layers.1.mlp.down_proj"
SIZES = {"tokens": 128, "calibration_tokens": 256}
FLAGS = ["--tokens=128", "--calibration-tokens=256", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A huge weight on a channel that is always zero spoils one layer, whatever its activations."""
    model = tiny_model()
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0] = 0
        model.get_submodule(BROKEN).weight[:, 0] = 300
    return saved(model.bfloat16(), tmp_path_factory.mktemp("model"))


def menu(size, static_kl, dynamic_kl):
    quantized = [Option(STATIC, size, 0, static_kl), Option(DYNAMIC, size, size, dynamic_kl)]
    return [Option(None, 2 * size, 0, 0), *quantized]


def test_bytes_come_first_and_then_static_before_dynamic():
    menus = {"a": menu(10, 5, 1), "b": menu(10, 2, 1), "c": menu(1, 9, 8)}
    chosen = cheapest(menus, budget=3.5)
    assert [option.choice for option in chosen.values()] == [DYNAMIC, STATIC, None]


def test_the_search_keeps_its_budget_and_is_near_the_fewest_bytes():
    draw = random.Random(0)
    for _ in range(30):
        menus = {n: menu(draw.randint(1, 9), 1 + draw.random(), draw.random()) for n in range(6)}
        budget = 2 * draw.random()
        plans = itertools.product(*menus.values())
        fewest = min(sum(o.size for o in p) for p in plans if sum(o.kl for o in p) <= budget)
        chosen = cheapest(menus, budget).values()
        assert sum(option.kl for option in chosen) <= budget
        assert sum(option.size for option in chosen) <= 1.1 * fewest


def test_a_plan_is_written_and_read_back_with_the_same_kl(folder, tmp_path, capsys):
    out = tmp_path / "plan.yaml"
    assert main(["tune", str(folder), "--max-kl=0.01", f"--out={out}", *FLAGS]) == 0
    tuned = json.loads(capsys.readouterr().out)
    assert tuned["met"] and tuned["kl"] <= 0.01
    # A block has two 32 x 64 layers and five 64 x 64, and only the broken one is left in float.
    assert tuned["float_share"] == pytest.approx(1 / 12)
    steps = yaml.safe_load(out.read_text())["spec"]["process"][-1]["configs"]
    quantized = [name for step in steps for name in step["include"]]
    assert len(quantized) == 13 and BROKEN not in quantized

    assert main(["survey", str(folder), f"--plan={out}", "--tokens=128", "--json"]) == 0
    surveyed = json.loads(capsys.readouterr().out)
    assert surveyed["kl"] == pytest.approx(tuned["kl"])
    assert not surveyed["unservable"]


def test_a_target_out_of_reach_says_so_and_gives_the_nearest(folder, tmp_path, capsys):
    out = tmp_path / "plan.yaml"
    assert main(["tune", str(folder), "--max-kl=1e-12", f"--out={out}", *FLAGS]) == 1
    tuned = json.loads(capsys.readouterr().out)
    assert not tuned["met"] and out.exists()
    assert tuned["kl"] == min(point["kl"] for point in tuned["points"])


def test_experts_get_only_what_the_server_has_for_them():
    model = tiny_model("qwen3_moe").bfloat16()
    tuned = labkit.tune(model, max_kl=10, tokenizer=byte_tokenizer(), **SIZES)
    groups = tuned.points[tuned.chosen].groups
    assert {label[:4] for name, label in groups.items() if "experts" in name} == {"w4a8"}
    assert {label for name, label in groups.items() if "attn" in name} == {"w8a8-static"}


def test_survey_prints_a_count_and_leaves_a_pattern_in_float(folder, tmp_path, capsys):
    options = ["--exclude=1", "--exclude=*.0.*", f"--out={tmp_path / 'a.png'}"]
    assert main(["survey", str(folder), *options, *FLAGS]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["exclude"] == found["ranking"][0]["layers"] == [BROKEN]
    assert found["quantized_share"] == 0.5
    assert main(["run", str(tmp_path / "a.json"), f"--out={tmp_path / 'b.png'}"]) == 0
    for kind in ("png", "yaml"):
        assert (tmp_path / f"a.{kind}").read_bytes() == (tmp_path / f"b.{kind}").read_bytes()


@pytest.mark.parametrize("max_kl", [0, -1, float("nan"), "0.02"])
def test_a_bad_target_is_refused(max_kl):
    with pytest.raises(labkit.LabError, match="above 0"):
        labkit.tune("no model is opened", max_kl=max_kl)
