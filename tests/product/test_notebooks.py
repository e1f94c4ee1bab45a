import re
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
from nbclient import NotebookClient

import labkit
from tests.support.exports import export_of
from tests.support.models import saved, tiny_model
from tests.support.needs import ROOT
from tests.support.page import Page

NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/extras/*.ipynb")])
EXPORTING = ROOT / "notebooks" / "extras" / "17-checkpoints.ipynb"  # it runs on stand-ins
# Explorers that wait for a device, an extra, a download or files, and so may show no picture.
MAY_WAIT = ('"diagnose"', '"timing"', '"profile"', '"simulation"', '"survey"', '"tune"')


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stripped(path):
    cells = nbformat.read(path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.parametrize("path", sorted({*NOTEBOOKS} - {EXPORTING}), ids=lambda path: path.stem)
def test_it_runs_offline_with_a_picture_for_each_explorer(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path))
    # This hides g++. The simulation takes a minute, and has tests of its own.
    monkeypatch.setenv("PATH", str(tmp_path))
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for cell in cells:  # setting the exporter up takes minutes, and has tests of its own
        cell.source = cell.source.replace('tools(install="msmodelslim")', "tools()")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()
    for cell in cells:
        if re.search(r"labkit.(explore|sweep)\(", cell.source) and not any(
            name in cell.source for name in MAY_WAIT
        ):
            assert "image/png" in cell.outputs[-1].data, cell.source
        if 'explore("simulation"' in cell.source:
            assert re.search(r"needs the pypto extra|with g\+\+", str(notebook.metadata.widgets))
        if "HuggingFaceTB/SmolLM2-135M" in cell.source and re.search(
            r"survey\(|tune\(", cell.source
        ):
            assert "hf download HuggingFaceTB/SmolLM2-135M" in str(cell.outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_points_to_nothing_that_only_a_clone_has(path):
    text = path.read_text(encoding="utf-8")
    assert re.findall(r"\./lab\b|\b(?:docs|scripts|benchmarks)/[\w./]*", text) == []


@pytest.mark.parametrize("failure", [KeyboardInterrupt, labkit.LabError, MemoryError])
@pytest.mark.parametrize(
    ("stem", "function", "name"), [("15-survey", "survey", "found"), ("16-tune", "tune", "tuned")]
)
def test_a_run_that_fails_keeps_the_earlier_result(stem, function, name, failure, capsys):
    cells = nbformat.read(ROOT / "notebooks" / "extras" / f"{stem}.ipynb", 4).cells
    source = next(cell.source for cell in cells if f"{name} = labkit.{function}(" in cell.source)
    failing = Mock(**{f"{function}.side_effect": failure})
    names = {"labkit": failing, "Path": Path, name: "earlier"}
    exec(source, names)
    assert names[name] == "earlier" and "EARLIER result" in capsys.readouterr().out


def test_the_paper_notebook_makes_one_column_that_shows_its_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in nbformat.read(ROOT / "notebooks" / "07-a-figure-for-your-paper.ipynb", 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    table = names["sweep"].table
    assert len(table) == 3 * 4 * 5
    mean = table.pivot_table("sqnr_db", index="k", columns="case")
    loss = mean.loc[64] - mean.loc[4096]
    assert abs(loss["int5, by 32"]) < 0.3 < loss["squares, by row"] < 0.6 * loss["int5, by row"]
    assert b"/MediaBox [ 0 0 237.6 " in (tmp_path / "out" / "error-against-k.pdf").read_bytes()


def test_the_checkpoints_notebook_exports_once_opens_its_suspect_and_saves_a_report(
    tmp_path, monkeypatch
):
    """A tiny model stands in for SmolLM2, and plain rounding for the exporter."""
    monkeypatch.chdir(tmp_path)
    model, tops = tiny_model().bfloat16(), iter([63, 100, 127])
    saved(model, tmp_path / "tiny")
    export = Mock(side_effect=lambda _, __, out, **___: export_of(model, out, next(tops)))
    monkeypatch.setattr(labkit, "export", export, raising=False)
    monkeypatch.setattr(labkit, "tools", Mock(), raising=False)
    smaller = {"HuggingFaceTB/SmolLM2-135M": "./tiny", "layers.17": "layers.1", "100:164": "8:16"}
    smaller |= {"tokens=1536": "tokens=96, window=32", "tokens=256": "tokens=32"}
    smaller["labkit.evaluate(damaged"] = "explorer = labkit.evaluate(damaged"
    cells = [cell.source for cell in nbformat.read(EXPORTING, 4).cells if cell.cell_type == "code"]
    names = {}
    for source in [*cells[:2], *cells]:
        exec(re.sub("|".join(map(re.escape, smaller)), lambda m: smaller[m[0]], source), names)
    assert export.call_count == 3 and export.call_args.kwargs["calibration"].is_file()
    Page(names["explorer"]).click("model.layers.1.mlp.down_proj")
    channels = names["explorer"].tables["channels"]
    assert channels.query("sqnr_db < 0")["index"].tolist() == list(range(8, 16))
    page = (tmp_path / "comparison.html").read_text()
    assert page.count("<img") == 2 and "w8a16 less rotated" in page and "departs most" not in page
