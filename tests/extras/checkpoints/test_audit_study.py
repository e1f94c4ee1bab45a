"""An audit as a result: its figure, the click on a finding, and its file."""

import json
import shutil

import pytest
import torch

import labkit
from labkit.cli import main
from labkit.explorer.layout import on_screen
from labkit.extras.checkpoints.census import LayerCount, block_of, kind_of
from labkit.extras.checkpoints.finding_map import MAX_ROWS, map_findings
from labkit.extras.checkpoints.report import AuditReport, Coverage, Finding, Subject, as_audit
from tests.support.faulty_exports import Export
from tests.support.figures import misplaced_words
from tests.support.page import Page
from tests.support.studies import view

EXPERT, O_PROJ = "model.layers.1.mlp.experts.2.up_proj", "model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    """It has a stray file, an untagged head, and a fault in each of three layers."""
    export = Export("qwen3_moe").untag("lm_head").beside("x.safetensors", {"x": torch.ones(1)})
    export.change(f"{EXPERT}.weight_scale", torch.zeros_like)
    export.change(f"{O_PROJ}.weight_offset", torch.ones_like)
    export.change("1.self_attn.k_proj.weight_scale", lambda scale: scale * torch.nan)
    folder = export.write(tmp_path_factory.mktemp("secret-team") / "secret-model")
    return labkit.audit(folder, chip="A3", tp=2, ep=True)


@pytest.mark.parametrize(
    ("layer", "block", "kind"),
    [
        (EXPERT, 1, "experts.up_proj"),
        ("model.language_model.layers.12.mlp.shared_experts.w1", 12, "shared_experts.w1"),
        ("model.layers.3.mlp.experts", 3, "experts"),
        ("model.layers.3.self_attn.q_norm", 3, "norms"),
        ("model.layers.7", 7, "the whole block"),
        ("visual.blocks.3.attn.qkv", None, "outside the blocks"),
        ("mtp.layers.0.mlp.up_proj", None, "outside the blocks"),
        ("config.json", None, "whole files"),
    ],
)
def test_a_layer_has_a_block_and_a_kind(layer, block, kind):
    assert (block_of(layer), kind_of(layer)) == (block, kind)


def test_each_finding_is_on_the_map_and_opens_where_its_layer_runs(audit):
    explorer = audit.explore()
    page = Page(explorer)
    assert page.state["title"] == "Audit for A3 in bfloat16, tp 2, ep on: 4 error(s)"
    found = {s.values[0]: (s.label, s.opens) for s in page.spots() if "Cause and fix" in s.values}
    assert found == {
        "x.safetensors": ("error (fails to load)", False),
        O_PROJ: ("error (wrong numbers)", True),
        EXPERT: ("error (wrong numbers)", True),
        "model.layers.1.self_attn.k_proj": ("error (wrong numbers)", False),
        "lm_head": ("warning", False),
    }
    for layer in (O_PROJ, EXPERT):
        page.click(layer)
        assert page.state["study"] == "checkpoint" and page.errors == {}
        assert explorer.settings == {"layer": layer, "dtype": "bfloat16", "chip": "A3"}
        page.back()
    explorer.set(fault=2)
    assert [spot.values[0] for spot in page.spots() if "Cause and fix" in spot.values] == [O_PROJ]
    assert list(explorer.tables["findings"]["fault"]) == [1, 2, 3, 4, 5]


def test_a_saved_audit_names_no_folder_and_finds_its_export(audit, tmp_path):
    (file,) = audit.save(tmp_path / "audit.json")
    files = [file, *audit.explore().export(tmp_path / "figure.html")]
    assert not [each for each in files if "secret" in each.read_text()]
    for stored in (file, tmp_path / "figure.json"):
        again = labkit.open_result(stored)
        assert isinstance(again, list) and again == audit and repr(again) == repr(audit)
        assert again.folder == audit.folder

    (tmp_path / "elsewhere").mkdir()
    page = Page(labkit.open_result(shutil.copy(file, tmp_path / "elsewhere")).explore())
    page.click(O_PROJ)
    assert page.state["study"] == "audit" and "no longer where" in page.errors["figure"]


def test_a_folder_of_links_is_found_again_itself(tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in labkit.example_checkpoint(tmp_path / "blobs").iterdir():
        (snapshot / file.name).symlink_to(file)
    (file,) = labkit.audit(snapshot).save(tmp_path / "audit.json")
    assert labkit.open_result(file).folder == snapshot


def test_the_report_has_every_fault_and_what_was_not_checked(audit, tmp_path):
    page = labkit.report(audit, tmp_path / "report.html").read_text()
    for words in ("Move it out of", "Export symmetric weights.", "as FLOAT", "NaN value(s)"):
        assert words in page
    assert "Not checked: Memory beyond the weights" in page and "No server was run" in page


@pytest.mark.long
def test_a_clean_audit_is_no_empty_report(tmp_path, capsys):
    folder, figure = Export().write(tmp_path / "sound"), tmp_path / "figure.svg"
    assert main(["audit", str(folder), "--out", str(figure)]) == 0
    assert f"Wrote {figure}" in capsys.readouterr().out
    for words in ("no error found", "self_attn.q_proj", "Checked: ", "Not checked: "):
        assert words in figure.read_text()
    clean = labkit.open_result(tmp_path / "figure.json")
    assert clean == [] and "14 quantized" in labkit.report(clean, tmp_path / "r.html").read_text()


def test_two_audits_with_the_same_findings_are_not_the_same_data(audit):
    other = as_audit(audit.to_dict() | {"subject": {"tp": 1, "ep": False}})
    pair = view("audit", audit=audit)
    pair.pin()
    pair.update(audit=other)
    assert other == audit and pair.sheet().title.endswith("the data differ")


@pytest.mark.long
def test_an_audit_that_stopped_at_the_config_draws(tmp_path):
    folder = labkit.example_checkpoint(tmp_path)
    (folder / "config.json").write_text('{"dtype": 5}')
    sheet = view("audit", audit=labkit.audit(folder)).sheet()
    assert "any chip" in sheet.title and misplaced_words(sheet) == []


def test_layers_of_a_lost_shard_are_not_shown_as_checked(tmp_path):
    export = Export()
    shards = dict.fromkeys(export.tensors, "quant_model_weights-1.safetensors")
    shards |= {name: "lost.safetensors" for name in shards if ".layers.1." in name}
    export.beside("quant_model_weights.safetensors.index.json", {"weight_map": shards})
    folder = export.remove(r"layers\.1\.").write(tmp_path)
    (folder / "quant_model_weights.safetensors").rename(folder / shards["lm_head.weight"])
    states = view("audit", audit=labkit.audit(folder)).compute().map.states
    assert {state for (block, _), state in states.items() if block == 1} == {"unread"}
    assert {state for (block, _), state in states.items() if block == 0} == {"quantized", "float"}


@pytest.mark.long
def test_hundreds_of_experts_in_61_blocks_and_too_many_kinds(tmp_path):
    blocks = tuple(range(61))
    layers = [LayerCount(f"attn.kind_{n}", "float", 1, blocks) for n in range(30)]
    layers.append(LayerCount("experts.w2", "quantized", 256, blocks))
    names = [f"model.layers.60.mlp.experts.{n}.w2" for n in range(256)]
    names.append("model.layers.5.mlp.experts.9.w2")
    findings = [Finding("warning", name, "Odd.") for name in names]
    findings.append(Finding("error", names[200], "Wrong.", effect="numbers"))
    found = map_findings(layers, findings[:-1], "")
    assert len(found.rows) == MAX_ROWS and found.rows[-1] == "other layers"
    cells = {(c.block, found.rows[c.row]): c.is_whole for c in found.cells}
    assert cells == {(60, "experts.w2"): True, (5, "experts.w2"): False}
    worst = map_findings(layers, findings, "").cells[0]
    assert (worst.findings[0].layer, worst.is_whole) == (names[200], False)

    subject = Subject(16, True, "A2", "bfloat16", "deepseek_v3", tuple(layers))
    sheet = view("audit", audit=AuditReport(findings, Coverage(), subject, tmp_path)).sheet()
    assert misplaced_words(on_screen(sheet), None) == []


def test_an_edited_file_is_refused_by_its_fault(audit, tmp_path):
    document = audit.to_dict()
    document["findings"][0]["effect"] = None
    (tmp_path / "audit.json").write_text(json.dumps(document))
    with pytest.raises(labkit.LabError, match="each error must have an effect"):
        labkit.open_result(tmp_path / "audit.json")
