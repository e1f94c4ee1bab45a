"""The survey and tune explorers, on tiny random models and on stored results."""

import csv
import json
import shutil

import pytest
import torch
import transformers
import yaml

import labkit
from labkit.cli import main
from labkit.explorer.view import View
from labkit.extras.models.survey_result import Survey
from labkit.studies import study_named
from tests.support.figures import misplaced_words, words_of
from tests.support.models import byte_tokenizer
from tests.support.needs import ROOT
from tests.support.page import Page

STORED = ROOT / "tests" / "stored"
SURVEY, TUNING = STORED / "survey-v3.json", STORED / "tuning-v1.json"
# The calibration text lacks most letters of the other, so static scales clip.
TEXT, CALIBRATION = "The quick brown fox jumps over the lazy dog. " * 3, "abba cab, " * 10
LAYER = "model.layers.1.mlp.down_proj"


def save_tiny(folder, kind="Llama", **sizes):
    byte_tokenizer().save_pretrained(folder)
    sizes |= {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 256}
    config = getattr(transformers, f"{kind}Config")(
        num_attention_heads=2, num_key_value_heads=2, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    getattr(transformers, f"{kind}ForCausalLM")(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def surveyed(folder, **options):
    return labkit.survey(folder, TEXT, calibration=CALIBRATION, chip="A2", **options)


def sheet_of(study, **values):
    return View(study_named(study), **values).sheet()


def big_moe(blocks=61, experts=256):
    """A survey in which harm grows with the block, and is greatest in the experts."""
    ranking = []
    for block in range(blocks):
        prefix = f"model.layers.{block}"
        routed = [
            f"{prefix}.mlp.experts.{expert}.{part}_proj"
            for expert in range(experts)
            for part in ("gate", "up", "down")
        ]
        ranking.append(
            {"name": f"{prefix}.mlp.experts", "layers": routed, "kl": 1e-4 * (block + 1)}
        )
        attention = ["fused_qkv_a", "q_b", "kv_b", "o"]
        kinds = [f"self_attn.{part}_proj" for part in attention]
        kinds += [f"mlp.shared_experts.{part}_proj" for part in ("gate_up", "down")]
        for name in (f"{prefix}.{kind}" for kind in kinds):
            ranking.append({"name": name, "layers": [name], "kl": 1e-6 * (block + 1)})
    ranking.sort(key=lambda group: -group["kl"])
    layers = [
        {"name": name, "sqnr_db": 30 + len(name) % 7, "median_token_sqnr_db": 28}
        for group in ranking
        for name in group["layers"]
    ]
    curve = [
        {
            "layers_in_float": sum(len(group["layers"]) for group in ranking[:count]),
            "kl": sum(group["kl"] for group in ranking[count:]),
            "perplexity": 6 - count / 500,
            "size_bytes": (671 + 11 * min(count, blocks)) * 10**9,
        }
        for count in (0, 1, 2, 4, 8, 16, 32, 64, 128, len(ranking))
    ]
    changes = {"ranking": ranking, "layers": layers, "fallback": curve}
    return json.loads(SURVEY.read_text()) | changes | {"estimated_kl": curve[0]["kl"]}


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "w8a8-static"},
        {"recipe": "w8a8-static", "asymmetric": True},
        {"recipe": "w8a8-static", "asymmetric": True, "smooth": 0.5},
        {"recipe": "w8a8-dynamic", "smooth": 0.9},
        {"smooth": 0.95},
        {"smooth": 1},
        {"recipe": "w8a8-static", "rotate": True},
        {"recipe": "w4a16", "group_size": 32, "method": "gptq"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_layer_opens_with_the_surveys_numbers(folder, options):
    found = surveyed(folder, **options)
    for name in (LAYER, "model.layers.0.self_attn.k_proj"):
        values = found.layer(name)
        assert values["smooth"] == options.get("smooth", 0)
        numbers = sheet_of("matmul", **values).numbers
        assert numbers["sqnr_db"] == pytest.approx(found.sqnr_db[name], abs=0.1)
        median = found.median_token_sqnr_db[name]
        assert numbers["median_token_sqnr_db"] == pytest.approx(median, abs=0.1)


def test_calibration_rows_set_the_static_scale_and_the_smoothing():
    # The scale is 1, so 254 clips to 127: the error is half of the signal, 6.02 dB.
    x, weight = torch.full((4, 32), 254.0), torch.ones(32, 32)
    for smooth in (0, 0.5):
        numbers = sheet_of("matmul", x=x, weight=weight, calibration=x / 2, smooth=smooth).numbers
        assert numbers["sqnr_db"] == pytest.approx(6.02, abs=0.02)
        assert numbers["largest_cause"] == "activation clipping"
    with pytest.raises(labkit.LabError, match=r"must be \[T, 32\]"):
        sheet_of("matmul", x=x, weight=weight, calibration=x.T)


def test_a_bias_counts_in_the_signal():
    # As above, each output lacks 32 * 127. With this bias it should have been four times that.
    x, weight, bias = torch.full((4, 32), 254.0), torch.ones(32, 32), torch.full((32,), 32 * 254.0)
    values = {"calibration": x / 2, "bias": bias, "dtype": "float16"}
    numbers = sheet_of("matmul", x=x, weight=weight, **values).numbers
    assert numbers["sqnr_db"] == pytest.approx(12.04, abs=0.02)
    assert numbers["activation_clipping_share"] == pytest.approx(1, abs=0.01)


def test_a_preview_takes_its_scale_from_all_the_calibration_rows():
    x, weight = torch.full((100, 2048), 254.0), torch.full((1056, 2048), 2**-10)
    calibration = torch.zeros(500, 2048)
    calibration[333, 7] = 127
    sheet = sheet_of("matmul", x=x, weight=weight, calibration=calibration)
    assert sheet.preview and sheet.numbers["sqnr_db"] == pytest.approx(6.02, abs=0.02)


def test_the_model_runs_only_when_a_layer_is_asked_for(folder, tmp_path, monkeypatch):
    found, opened, layer = surveyed(folder, recipe="w8a8-static"), [], Survey.layer
    found.save(tmp_path / "saved.json")
    monkeypatch.setattr(Survey, "layer", lambda *args: opened.append(args[1]) or layer(*args))
    explorer = labkit.explore("survey", survey=tmp_path / "saved.json")
    assert opened == []
    Page(explorer).move("layer", LAYER)
    assert explorer.numbers["sqnr_db"] == pytest.approx(found.sqnr_db[LAYER], abs=0.1)
    Page(explorer).back()
    explorer.set(exclude=1)
    explorer.set(survey=found)  # which has that layer too
    assert opened == [LAYER] and explorer.numbers["kl"] == found.kl


def test_a_layer_that_cannot_open_says_why_and_leaves_the_figure():
    explorer = labkit.explore("survey", survey=SURVEY, layer="model.layers.0.mlp.down_proj")
    page = Page(explorer)
    page.ask("open", "figure", name="layer")
    assert "a model in memory" in page.errors["figure"] and "Perplexity" in repr(explorer)


def test_the_figure_follows_harm_and_not_sqnr(tmp_path):
    explorer = labkit.explore("survey", survey=SURVEY, exclude=1)
    explorer.export(tmp_path / "a.svg")
    assert yaml.safe_load((tmp_path / "a.yaml").read_text()) == {
        "exclude": ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"]
    }
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    curve = [(r["groups_in_float"], r["layers_in_float"]) for r in rows if r["table"] == "fallback"]
    assert curve == [("0", "0"), ("1", "2"), ("2", "3")]
    words = words_of(explorer._view.sheet())
    for part in (
        "1 of 2 groups, which is 2 of 3 layers, with 75.0% of the estimate",
        "75.0%;  SQNR 30.0 dB, median token 2.0 dB",
        "sum to 0.04, and a full pass gives 0.045",
        "60.0% of the weights",
        "The model is float32",
    ):
        assert part in words


def test_a_large_moe_stays_readable():
    view = View(study_named("survey"), survey=big_moe(experts=16))
    assert misplaced_words(view.sheet()) == [] and "60.mlp.experts" in words_of(view.sheet())
    assert len(view.menus["layer"]) == 61 * (4 + 6)


@pytest.mark.parametrize(
    ("study", "name", "stored"), [("survey", "survey", SURVEY), ("tune", "tuning", TUNING)]
)
def test_the_json_buttons_file_opens_without_the_original(study, name, stored, tmp_path):
    original, download = shutil.copy(stored, tmp_path / "mine.json"), tmp_path / "download.json"
    firsts = [
        labkit.explore(study, **{name: source})
        for source in (original, json.loads(stored.read_text()))
    ]
    records = [Page(first).download_one("json") for first in firsts]
    original.unlink()
    for record in records:
        download.write_bytes(record)
        assert labkit.explore(study, **{name: download}).numbers == firsts[0].numbers


def test_the_slider_starts_on_the_chosen_plan_and_downloads_the_one_it_is_on():
    explorer = labkit.explore("tune", tuning=TUNING)
    slider = Page(explorer).controls["point"]
    assert (slider["low"], slider["value"], slider["high"]) == (0, 1, 1) and "It meets" in repr(
        explorer
    )
    Page(explorer).move("point", 0)
    assert "It misses" in repr(explorer) and misplaced_words(explorer._view.sheet()) == []
    files = Page(explorer).download("yaml", inputs=True)
    spec = yaml.safe_load(next(data for name, data in files.items() if name.endswith(".yaml")))[
        "spec"
    ]
    assert json.loads(files[spec["dataset"]]) == ["One text.", "Another."]
    (group,) = spec["process"]
    assert [step["qconfig"]["act"]["scope"] for step in group["configs"]] == ["per_tensor"]
    with pytest.raises(labkit.LabError, match=r"must lie in 0\.\.1"):
        labkit.explore("tune", tuning=TUNING, point=2)


def test_an_exported_plan_surveys_as_its_point_was_measured(folder, tmp_path):
    tuned = labkit.tune(folder, TEXT, calibration=CALIBRATION, max_kl=0.002, chip="A2")
    explorer = labkit.explore("tune", tuning=tuned)
    explorer.export(tmp_path / "plan.svg")
    other = 0 if tuned.chosen else len(tuned.points) - 1
    explorer.set(point=other)
    explorer.export(tmp_path / "plan.svg", inputs=True)
    found = labkit.survey(folder, TEXT, plan=tmp_path / "plan.yaml")
    assert found.kl == pytest.approx(tuned.points[other].kl, rel=1e-3)
    assert found.kl != pytest.approx(tuned.kl, rel=1e-3)
    assert main(["run", str(tmp_path / "plan.json")]) == 0


def test_an_export_replaces_no_texts_of_the_users(tmp_path):
    (tmp_path / "b.calibration.json").write_text('["mine"]')
    with pytest.raises(labkit.LabError, match=r"b\.calibration\.json exists"):
        labkit.explore("tune", tuning=TUNING).export(tmp_path / "b.svg", inputs=True)
    assert not (tmp_path / "b.svg").exists()


@pytest.mark.parametrize(
    "keys",
    [
        ["perplexity", "float"],
        ["settings", "dtype"],
        ["estimated_kl"],
        ["ranking"],
        ["inputs", "judged"],
    ],
)
def test_a_stored_survey_that_lacks_a_key_names_it(keys):
    document = json.loads(SURVEY.read_text())
    del (document[keys[0]] if keys[1:] else document)[keys[-1]]
    with pytest.raises(labkit.LabError, match=keys[-1]):
        sheet_of("survey", survey=document)
