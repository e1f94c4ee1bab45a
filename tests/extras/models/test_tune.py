"""Tuning: the search against brute force, and the commands from a model to its plan."""

import itertools
import json
import random

import pytest
import torch
import yaml

import labkit
from labkit.ascend.backends import backend
from labkit.cli import main
from labkit.extras.models.loading import open_model
from labkit.extras.models.options import servable_choices
from labkit.extras.models.quantize import Target
from labkit.extras.models.search import Option, eight_bit, fastest, limited, smallest
from labkit.extras.models.tune import _choose, _Selection
from labkit.quant.layer_config import LayerConfig
from tests.support.models import byte_tokenizer, saved, tiny_model

FAST, SLOW = LayerConfig("w8a8-dynamic"), LayerConfig("w8a16")
BROKEN = "model.layers.1.mlp.down_proj"
SIZES = {"tokens": 128, "calibration_tokens": 256}
SENTENCE = "A ferry left the harbour at dawn, with mail for three islands and a piano for one."
FLAGS = ["--tokens=128", "--calibration-tokens=256", "--json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A huge weight on a channel that is always zero spoils one layer, whatever its activations."""
    model = tiny_model()
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight[0] = 0
        model.get_submodule(BROKEN).weight[:, 0] = 300
    return saved(model.bfloat16(), tmp_path_factory.mktemp("model"))


def menu(size, fast_kl, slow_kl):
    quantized = [Option(FAST, size, 0, fast_kl), Option(SLOW, size, size / 100, slow_kl)]
    return [Option(None, 2 * size, 0, 0), *quantized]


def test_bytes_come_first_and_then_accuracy_or_speed():
    menus = {"a": menu(10, 5, 1), "b": menu(10, 2, 1), "c": menu(1, 9, 8)}
    assert [option.choice for option in smallest(menus, 3.5).values()] == [SLOW, SLOW, None]
    assert [option.choice for option in fastest(menus, smallest(menus, 3.5), 3.5).values()] == [
        SLOW,
        FAST,
        None,
    ]


def test_weight_only_goes_where_it_removes_the_most_harm_for_each_weight():
    # For each weight: a removes 4/50, b 3/20, c 2/20 and d 0.1/10.
    menus = {"a": menu(50, 5, 1), "b": menu(20, 4, 1), "c": menu(20, 3, 1), "d": menu(10, 1.1, 1)}

    def slow(share):
        return "".join(g for g, o in eight_bit(limited(menus, share)).items() if o.choice == SLOW)

    assert [slow(share) for share in (0, 0.2, 0.4, 0.5, 1)] == ["", "b", "bc", "bcd", "abcd"]


def test_the_search_keeps_its_budget_and_is_near_the_fewest_bytes():
    draw = random.Random(0)
    for _ in range(30):
        menus = {n: menu(draw.randint(1, 9), 1 + draw.random(), draw.random()) for n in range(6)}
        budget = 2 * draw.random()
        plans = itertools.product(*menus.values())
        fewest = min(sum(o.size for o in p) for p in plans if sum(o.kl for o in p) <= budget)
        chosen = smallest(menus, budget).values()
        assert sum(option.kl for option in chosen) <= budget
        assert sum(option.size for option in chosen) <= 1.1 * fewest


def test_a_plan_is_written_and_read_back_with_the_same_kl(folder, tmp_path, capsys):
    out = tmp_path / "plan.yaml"
    assert main(["tune", str(folder), "--max-kl=0.01", f"--out={out}", *FLAGS]) == 0
    tuned = json.loads(capsys.readouterr().out)
    assert tuned["met"] and tuned["kl"] <= 0.01
    assert any(note.startswith("Rotation was") for note in tuned["notes"])
    # A block has two 32 x 64 layers and five 64 x 64, and only the broken one is left in float.
    assert tuned["float_share"] == pytest.approx(1 / 12)
    steps = [s for s in yaml.safe_load(out.read_text())["spec"]["process"] if "qconfig" in s]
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
    tried = [point.groups.items() for point in tuned.points]
    assert "w8a16" not in {label for each in tried for name, label in each if "experts" in name}


def test_survey_prints_a_count_and_leaves_a_pattern_in_float(folder, tmp_path, capsys):
    options = ["--exclude=1", "--exclude=*.0.*", f"--out={tmp_path / 'a.png'}"]
    assert main(["survey", str(folder), *options, *FLAGS]) == 0
    found = json.loads(capsys.readouterr().out)
    *of_first_block, last = found["exclude"]
    assert [last] == found["ranking"][0]["layers"] == [BROKEN]
    assert len(of_first_block) == 7 and all(".0." in name for name in of_first_block)
    assert found["quantized_share"] == 0.5
    assert main(["run", str(tmp_path / "a.json"), f"--out={tmp_path / 'b.png'}"]) == 0
    for kind in ("png", "yaml"):
        assert (tmp_path / f"a.{kind}").read_bytes() == (tmp_path / f"b.{kind}").read_bytes()


@pytest.mark.parametrize("max_kl", [0, -1, float("nan"), "0.02"])
def test_a_bad_target_is_refused(max_kl):
    with pytest.raises(labkit.LabError, match="above 0"):
        labkit.tune("no model is opened", max_kl=max_kl)


@pytest.mark.parametrize("share", [-0.1, 10, float("nan"), "0.1"])
def test_a_bad_share_is_refused(share):
    with pytest.raises(labkit.LabError, match=r"share in 0\.\.1"):
        labkit.tune("no model is opened", max_kl=1, weight_only=share)


def test_no_plan_passes_the_weight_only_share(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path / "empty"))
    out = tmp_path / "plan.yaml"
    main(["tune", str(folder), "--max-kl=0.01", "--weight-only=0.2", f"--out={out}", *FLAGS])
    tuned = json.loads(capsys.readouterr().out)
    assert max(point["weight_only_share"] for point in tuned["points"]) <= 0.2
    steps = [s for s in yaml.safe_load(out.read_text())["spec"]["process"] if "qconfig" in s]
    slow = [name for step in steps if "act" not in step["qconfig"] for name in step["include"]]
    # Of the 24 halves of a 64 x 64 layer that the model has, k_proj and v_proj are one each.
    halves = sum(1 if name.endswith(("k_proj", "v_proj")) else 2 for name in slow)
    assert 0 < tuned["weight_only_share"] == pytest.approx(halves / 24)
    assert "labkit tools install msmodelslim" in " ".join(tuned["notes"])


def test_every_plan_quantizes_something_where_no_8_bit_scheme_is_left():
    # In float16, A2 serves no dense w8a8-dynamic.
    model, options = tiny_model(num_hidden_layers=1).half(), {"tokenizer": byte_tokenizer()}
    tuned = labkit.tune(model, SENTENCE, max_kl=1e-9, weight_only=0, **options, **SIZES)
    assert not tuned.met and all(point.plan.steps for point in tuned.points)


def test_a_tied_head_counts_in_the_size():
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=True)
    tuned = labkit.tune(model, SENTENCE, max_kl=1000, tokenizer=byte_tokenizer(), **SIZES)
    floats, linear = 2 * (2 * 256 * 64 + 3 * 64), 6 * 64 * 64
    assert tuned.points[0].size_bytes == floats + linear / 2


@pytest.mark.parametrize(("size", "plain_kl", "wins"), [(96, 1, 100), (94, 1, 94), (96, 3, 96)])
def test_the_8_bit_plan_stays_unless_it_misses_or_another_saves_5_percent(size, plain_kl, wins):
    plain, other = (_Selection(None, {"a": Option(FAST, n, 0, 0)}) for n in (100, size))
    assert _choose({plain: plain_kl, other: 2}, plain, budget=2).size == wins


def test_a_latent_model_keeps_kv_b_proj_in_float_and_4_bits_for_names_that_load():
    latent = {"q_lora_rank": 64, "kv_lora_rank": 64, "num_key_value_heads": 4}
    model = open_model(tiny_model("deepseek_v3", num_hidden_layers=1, **latent), byte_tokenizer())
    offered = servable_choices(model, Target(backend("A2"), torch.bfloat16))
    recipes = {name.split(".")[-1]: {c.recipe for c in own} for name, own in offered.items()}
    assert "kv_b_proj" not in recipes and "w4a8" in recipes["o_proj"]
    assert recipes["kv_a_proj_with_mqa"] == {"w8a8-dynamic", "w8a16"}


def test_the_judged_text_has_no_part_in_the_choice(folder):
    first, second = (
        labkit.tune(folder, text, max_kl=0.01, **SIZES)
        for text in ("aaaa " * 30, "你好，世界。" * 9)
    )
    assert first.plan == second.plan and first.kl != second.kl
    within = [p for p in first.points if p.calibration_kl and p.calibration_kl <= 0.01 * 2 / 3]
    assert len(within) > 1 and first.points[first.chosen] == min(within, key=lambda p: p.size_bytes)
    assert not any("w8a8-static" in point.shares for point in first.points)
    with pytest.raises(labkit.LabError, match="no plan 9"):
        first.plan_at(9)


def test_smoothing_is_chosen_where_a_channel_of_x_is_large():
    model = tiny_model(num_hidden_layers=1)
    with torch.no_grad():
        block = model.model.layers[0]
        block.post_attention_layernorm.weight[::16] *= 64
        block.mlp.up_proj.weight[:, ::16] /= 64
        block.mlp.gate_proj.weight[:, ::16] /= 64
    assert labkit.tune(model, max_kl=1, tokenizer=byte_tokenizer(), **SIZES).plan.smooth > 0


def test_text_that_calibration_saw_is_not_judged_even_after_small_edits(folder):
    seen = "The lighthouse keeper wound the clock, trimmed the wick and wrote up his log. " * 2
    new = "".join(random.Random(0).choices("abcdefgh ", k=128))
    edited = seen.replace("wound", "found").replace("log", "dog")[:128]
    partly = labkit.tune(folder, [edited, new], calibration=seen, max_kl=1, tokens=256)
    assert partly.tokens == 128 and "overlap" in partly.notes[0]
    wholly = labkit.tune(folder, edited, calibration=seen, max_kl=1, tokens=128)
    assert wholly.kl == labkit.tune(folder, calibration=seen, max_kl=1, tokens=128).kl
    assert "labkit's own text" in wholly.notes[0]
    assert "overlap" in repr(labkit.survey(folder, edited, calibration=seen))


def test_a_plan_may_use_only_two_thirds_of_the_target_on_the_calibration_text(folder):
    loose = labkit.tune(folder, max_kl=1000, **SIZES)
    smallest_plan = loose.points[loose.chosen]
    max_kl = 1.2 * smallest_plan.calibration_kl
    tight = labkit.tune(folder, max_kl=max_kl, **SIZES)
    assert tight.points[0].plan == smallest_plan.plan and tight.chosen > 0
    assert tight.points[tight.chosen].calibration_kl <= 2 / 3 * max_kl


def test_the_estimate_counts_the_kv_cache():
    model = tiny_model(num_hidden_layers=1)
    # One short text, so that both runs cut it into the same windows.
    options = {"tokenizer": byte_tokenizer(), "calibration": SENTENCE, **SIZES}
    plain, cached = (labkit.tune(model, max_kl=1, kv_cache=on, **options) for on in (False, True))
    of_cache = labkit.survey(model, plan=cached, **options).kv_cache_kl
    assert any("windows of up to 128 tokens" in note for note in cached.notes)
    added = cached.points[0].estimated_kl - plain.points[0].estimated_kl
    assert of_cache > 0 and added == pytest.approx(of_cache, rel=1e-3)
