import re
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pytest
from nbclient import NotebookClient

import labkit
from tests.support.needs import ROOT

NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/extras/*.ipynb")])
# Explorers that wait for a device, an extra, a download or files, and so may show no picture.
MAY_WAIT = ('"diagnose"', '"timing"', '"profile"', '"simulation"', '"survey"', '"tune"')


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stripped_and_runs_offline_with_a_picture_for_each_explorer(
    path, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("LABKIT_TOOLS", str(tmp_path))
    # This hides g++. The simulation takes a minute, and has tests of its own.
    monkeypatch.setenv("PATH", str(tmp_path))
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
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
