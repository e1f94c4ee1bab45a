"""The figure of an evaluation or a comparison, and the view that a click on a suspect opens."""

import math
import shutil

import numpy as np
import pytest
import torch

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.layout import Layout, on_screen
from labkit.extras.models.evaluation.comparison import compare
from labkit.extras.models.evaluation.result import Suspect
from tests.extras.models import test_evaluate as smoothed
from tests.extras.models import test_rotated_export as rotated
from tests.support.exports import ascend, export_of
from tests.support.faulty_exports import MODELS, Export
from tests.support.figures import misplaced_words, words_of
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.page import Page
from tests.support.planted import (
    PLANTED_CHANNEL,
    PLANTED_LAYER,
    PLANTED_NORM,
    TEXT,
    shared_comparison,
)
from tests.support.studies import view

long = pytest.mark.long
HALF_DB = 20 * math.log10(2)  # the SQNR of an error that is half its signal


@pytest.fixture(scope="module")
def file():
    return shared_comparison()


@pytest.fixture(scope="module")
def found(file):
    return labkit.open_result(file)


def judged(folder, source, **options):
    return labkit.evaluate(folder, source, text=TEXT, tokenizer=byte_tokenizer(), **options)


def damage_in(evaluation, name):
    assert [suspect.name for suspect in evaluation.suspects] == [name]
    return view("suspect", evaluation=evaluation).compute()


def test_a_comparison_draws_each_number_and_stands_alone(found):
    sheet = view("evaluation", evaluation=found).sheet()
    by_export, differences, drift, *_ = Canvas().draw(sheet).axes
    lines = [line.get_xdata().tolist() for line in by_export.lines]
    assert lines == [x for e in found.exports for x in (list(e.kl_interval), [e.kl])]
    # The pairs with the damaged export would dwarf this one.
    gap = found["int7"].kl - found["int8"].kl
    assert differences.lines[-1].get_xdata() == pytest.approx([gap]) and gap > 0
    assert drift.lines[1].get_ydata() == pytest.approx(
        [100 * error for error in found["int7"].drift.values()]
    )
    words = words_of(sheet)
    for part in ("int7 − int8", "1 of 3 pairs", "Modelled", "bfloat16", "against model"):
        assert part in words
    assert "152 tokens in 8 windows" in words and f"{found['int7'].top1:.1%}" in words


def test_the_tables_hold_every_export_pair_block_window_and_suspect(found):
    tables = found.explore().tables
    sizes = {"exports": 3, "differences": 9, "drift": 6, "windows": 24, "suspects": 2}
    assert {name: len(tables[name]) for name in sizes} == sizes
    windows = tables["windows"].query("export == 'int7'")
    assert np.average(windows.kl, weights=windows.predictions) == pytest.approx(found["int7"].kl)


def test_a_click_shows_the_planted_row_and_no_earlier_damage(file):
    explorer = labkit.explore("evaluation", evaluation=file)
    page = Page(explorer)
    page.click(PLANTED_LAYER, panel="Drift")
    assert page.errors == {} and explorer.numbers["output"] == PLANTED_LAYER
    channels = explorer.tables["channels"].sqnr_db
    # A row that is 9 times too large has an error of 8 times its signal.
    assert channels[PLANTED_CHANNEL] == pytest.approx(-20 * math.log10(8), abs=0.2)
    assert channels.drop(PLANTED_CHANNEL).min() > 25
    assert eval(explorer.code).numbers == explorer.numbers
    page.back()
    page.click("damaged", panel="KL")
    page.click(PLANTED_NORM, panel="Suspects")
    # A norm that is 3 times too large leaves its reader an error of twice the signal.
    outputs = explorer.tables["outputs"].set_index("output").sqnr_db
    assert explorer.numbers["output"] == "model.layers.0.mlp.gate_proj"
    assert outputs["model.layers.0.mlp.gate_proj"] == pytest.approx(-HALF_DB, abs=0.1)
    assert outputs["model.layers.0.self_attn.o_proj"] > 25


@long
def test_the_menu_opens_a_suspect_and_a_wrong_name_is_refused(found):
    page = Page(found.explore())
    page.move("suspect", PLANTED_LAYER)
    assert page.state["title"] == f"{PLANTED_LAYER} in damaged"
    page.move("export", "int8")
    assert page.session.sheet.numbers["sqnr_db"] > 25 and "no suspect" in page.session.sheet.summary
    with pytest.raises(labkit.LabError, match="Choose from 'int8', 'int7', 'damaged'"):
        found.explore(export="int4")
    with pytest.raises(labkit.LabError, match="not among the suspects"):
        found.explore(suspect="lm_head")


@pytest.mark.parametrize(
    ("gone", "words"), [("damaged", "the export damaged"), ("model", "the float model model")]
)
def test_a_folder_that_moved_is_named_and_the_figure_stays(file, tmp_path, gone, words):
    copy = shutil.copytree(file.parent, tmp_path / "copy")
    (copy / gone).rename(copy / "elsewhere")
    page = Page(labkit.open_result(copy / file.name).explore())
    page.click(PLANTED_LAYER)
    assert f"runs {words} again, and its folder is no longer" in page.errors["figure"]
    assert page.state["study"] == "evaluation" and page.state["current"]


@long
def test_passages_are_on_screen_and_in_files_only_when_asked(found, tmp_path):
    explorer, context = found.explore(), found["damaged"].passages[0].context
    listings = Page(explorer).channel.private["listings"]
    assert any(context in listing["title"] for listing in listings)
    assert "departs most" not in repr(Page(explorer).state)
    for inputs in (False, True):
        files = explorer.export(tmp_path / f"{inputs}.html", inputs)
        holds = {f.suffix for f in files if context[-10:] in f.read_text()}
        assert holds == ({".html", ".json"} if inputs else set())


@long
def test_a_comparison_pins_beside_one_of_its_exports(found):
    explorer = found.explore()
    explorer.pin()
    explorer.set(export="damaged")
    assert {"differences", "suspects"} <= set(explorer.panels)


def overflowing(found):
    """It has 702 suspects, and inf from block 40 on."""
    experts = [f"model.layers.{n % 61}.mlp.experts.{n}.up_proj" for n in range(700)]
    names = ["model.embed_tokens", "lm_head", *experts]
    changes = {"suspects": [Suspect(name=name, message="It is wrong.") for name in names]}
    changes["drift"] = {
        f"model.layers.{n}": (n + 1) / 50 if n < 40 else math.inf for n in range(61)
    }
    changes["windows"] = found["damaged"].windows.model_copy(update={"kl": [math.inf] * 8})
    return found["damaged"].model_copy(update=changes | {"kl": math.inf, "kl_interval": None})


def oddly_named(found):
    names = ["_$x$ <b>", "=cmd()", "模型", *(f"{'long-' * 30}{n}{'-long' * 30}" for n in range(3))]
    exports = zip(found.exports * 2, names, strict=True)
    return compare([each.model_copy(update={"checkpoint": name}) for each, name in exports])


def of_one_window(found):
    return judged(
        [each.sources.export for each in found.exports[:2]], found["int8"].sources.against
    )


def without_float(found):
    return judged([each.sources.export for each in found.exports[:2]], None, window=20)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (overflowing, "The worst 8 of 702 suspects"),
        pytest.param(lambda f: compare([f["int8"], overflowing(f)]), "inf at the top", marks=long),
        pytest.param(oddly_named, "#2 − #1", marks=long),
        pytest.param(of_one_window, "one window gives no interval", marks=long),
        pytest.param(without_float, "Perplexity in each window", marks=long),
        pytest.param(lambda f: without_float(f)["int8"], "with no float model", marks=long),
    ],
)
def test_odd_results_are_legible(found, make, words):
    sheet = view("evaluation", evaluation=make(found)).sheet()
    assert words in words_of(sheet, Layout(width=8))
    assert misplaced_words(on_screen(sheet), None) == []


def test_each_block_with_suspects_has_one_ring_and_the_ends_have_their_own(found):
    spots = [spot for spot in Page(overflowing(found).explore()).spots() if spot.opens]
    rings = [spot.values for spot in spots if "Drift" in spot.panel]
    assert len(rings) == 61 + 2 and sum(ring["Suspects here"] for ring in rings) == 702


@pytest.mark.parametrize(
    ("name", "part", "output"),
    [
        (smoothed.UP, "weight_scale", smoothed.DOWN),
        pytest.param(smoothed.V, "deq_scale", smoothed.OUT, marks=long),
        pytest.param(smoothed.K, "kv_cache_scale", smoothed.OUT, marks=long),
    ],
)
def test_what_smoothing_may_scale_shows_in_the_next_output(tmp_path, name, part, output):
    source = smoothed.smoothed(smoothed.llama())
    layers = smoothed.layers_of(source, byte_tokenizer())
    layers[name][1][part].mul_(127)
    config = source.config.to_dict() | {"dtype": "bfloat16"}
    folder = ascend(tmp_path, layers, config, {"kv_cache_type": "C8"})
    damage = damage_in(judged(folder, smoothed.llama()), name)
    before = damage.outputs.sqnr_db[: damage.outputs.output.index(output)]
    assert damage.output == output and damage.sqnr_db < 10 < 20 < min(before)


@pytest.mark.parametrize(
    ("name", "output"),
    [
        (smoothed.Q, smoothed.Q),
        pytest.param("model.embed_tokens", "model.embed_tokens", marks=long),
        pytest.param("model.norm", "lm_head", marks=long),
        pytest.param("lm_head", "lm_head", marks=long),
    ],
)
def test_a_rotated_export_shows_just_the_planted_factor(tmp_path, name, output):
    exact = rotated.source()
    model = rotated.rotated(exact)
    model.get_submodule(name).weight.mul_(1.5)
    damage = damage_in(judged(export_of(model, tmp_path), exact), name)
    assert damage.output == output and damage.sqnr_db == pytest.approx(HALF_DB, abs=0.2)


@long
def test_an_expert_ruins_only_the_tokens_that_are_routed_to_it(tmp_path):
    name = "model.layers.1.mlp.experts.2.down_proj"
    source = tiny_model("qwen3_moe", **MODELS["qwen3_moe"]).bfloat16().float()
    export = Export("qwen3_moe").change(f"{name}.weight_scale", lambda scale: 100 * scale)
    damage = damage_in(judged(export.write(tmp_path), source), name)
    with torch.no_grad():
        ids = byte_tokenizer()(TEXT, return_tensors="pt").input_ids
        logits = source(ids, output_router_logits=True).router_logits[1]
    routed = (logits.topk(2).indices == 2).any(1).numpy()
    assert damage.output == "model.layers.1.mlp" and 0.2 < routed.mean() < 0.8
    assert ((damage.tokens.sqnr_db < 0) == routed).mean() > 0.95  # a near tie may go either way


@long
def test_a_routers_bias_shows_in_the_sum_of_its_experts(tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    source = tiny_model("deepseek_v3", **MODELS["deepseek_v3"]).bfloat16()
    source.get_buffer(name).copy_(torch.tensor([0.5, 0, -0.5, 0]))
    sheet = view(
        "suspect", evaluation=judged(Export("deepseek_v3").write(tmp_path), source)
    ).sheet()
    assert sheet.numbers["output"] == "model.layers.1.mlp" and sheet.numbers["sqnr_db"] < 10
    assert misplaced_words(on_screen(sheet), None) == []


@long
def test_a_scale_of_nan_is_drawn_as_the_worst(tmp_path):
    source = tiny_model("qwen3", **MODELS["qwen3"]).bfloat16()
    export = Export().change(f"{PLANTED_LAYER}.weight_scale", lambda scale: scale * math.nan)
    explorer = judged(export.write(tmp_path), source, window=20).explore()
    page = Page(explorer)
    page.click(PLANTED_LAYER, panel="inf at the top")
    assert page.errors == {} and explorer.numbers["output"] == PLANTED_LAYER
    assert explorer.numbers["sqnr_db"] == -math.inf and explorer.numbers["ruined_share"] == 1


@long
def test_without_a_float_model_what_the_server_drops_shows(tmp_path):
    export = Export().add(f"{PLANTED_LAYER}.bias", torch.full((128,), 100.0))
    damage = damage_in(judged(export.write(tmp_path), None), PLANTED_LAYER)
    assert damage.output == PLANTED_LAYER and damage.sqnr_db == pytest.approx(0, abs=0.1)


@long
def test_a_float_model_that_was_in_memory_is_asked_for_after_reopening(tmp_path):
    model = tiny_model().requires_grad_(False)
    model.get_submodule(PLANTED_LAYER).weight.mul_(3)
    judged(export_of(model, tmp_path / "export"), tiny_model()).save(tmp_path / "found.json")
    with pytest.raises(labkit.LabError, match="only in memory"):
        labkit.explore("suspect", evaluation=tmp_path / "found.json")
