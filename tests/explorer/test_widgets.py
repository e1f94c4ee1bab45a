import gc
import io
import json
import threading
import weakref
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ipywidgets
import numpy as np
import pytest
import torch
from PIL import Image

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.study import Remedy
from labkit.explorer.widgets import advice
from tests.support.page import Page


def pixels(explorer):
    return np.asarray(Image.open(io.BytesIO(explorer._channel.picture)))


def open_widgets():
    return len(ipywidgets.widgets.widget._instances)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture
def in_cell(monkeypatch):
    """Make what follows a new run of a cell, which may have been saved with these views."""

    def run(cell, *views):
        metadata = {"cellId": cell, "labkit": {"views": json.loads(json.dumps(views))}}
        request = {"metadata": metadata, "header": {"msg_id": object()}}
        shell = SimpleNamespace(get_parent=lambda: request)
        monkeypatch.setattr("labkit.explorer.widgets.explorer.get_ipython", lambda: shell)

    return run


@pytest.mark.parametrize(
    ("study", "moves"),
    [
        ("error", [("bits", 7), ("bits", 6), ("data", "outlier-tokens"), ("bits", 5)]),
        ("scales", [("format", "e5m2"), ("granularity", "mx"), ("tensor", "weight")]),
        ("matmul", [("smooth", 0.5), ("recipe", "fp8"), ("data", "mild")]),
    ],
)
def test_after_any_moves_the_picture_is_that_of_a_fresh_explorer(study, moves):
    explorer = labkit.explore(study)
    first = pixels(explorer)
    for name, value in moves:
        Page(explorer).move(name, value)
    assert np.array_equal(pixels(explorer), pixels(eval(explorer.code)))
    assert not np.array_equal(pixels(explorer), first)
    explorer.reset()
    assert np.array_equal(pixels(explorer), first)


def test_set_draws_once_and_moves_the_controls():
    page, drawn = Page(explorer := labkit.explore("error")), []
    page.channel.observe(drawn.append, "picture")
    explorer.set(format="e4m3", clip=0.875)
    assert len(drawn) == 1 and page.controls["clip"]["value"] == 0.875
    assert "bits" not in page.controls


def test_bad_settings_raise_and_change_nothing():
    explorer = labkit.explore("error")
    with pytest.raises(labkit.LabError, match="bits is 17"):
        explorer.set(clip=0.5, bits=17)
    with pytest.raises(labkit.LabError, match="Did you mean bits"):
        explorer.set(bit=4)
    assert explorer.code == "labkit.explore('error')"


def test_the_first_failure_raises_and_later_ones_grey_the_picture():
    with pytest.raises(labkit.ContractError):
        labkit.explore("matmul", chip="310P", dtype=torch.bfloat16)
    page = Page(explorer := labkit.explore("matmul", chip="310P", dtype="float16"))
    page.move("dtype", "bfloat16")
    assert not page.state["current"] and "no bfloat16" in page.errors["control:dtype"]
    assert "image/png" not in explorer._repr_mimebundle_()[0]
    assert page.state["saved"]["text"].startswith(
        "labkit.explore('matmul', dtype='float16', chip='310P')\nThis is the last good figure."
    )
    page.move("chip", "A2")
    assert page.state["current"] and not page.errors
    assert "image/png" in explorer._repr_mimebundle_()[0]


def test_a_study_that_waits_for_a_file_says_so():
    page = Page(labkit.explore("compare"))
    assert "Give observed and golden" in page.state["status"] and not page.errors


def test_one_click_computes_a_previewed_tensor_whole():
    page = Page(explorer := labkit.explore("error", x=torch.randn(1100, 1024)))
    assert "preview" in page.state["status"] and explorer.numbers["rows"] == 1100
    assert b"summary,rows,1100" in page.download_one("csv")
    fresh = Page(labkit.explore("error", x=torch.randn(1100, 1024)))
    fresh.ask("compute all")
    assert fresh.state["status"] == "" and len(fresh.percents) > 1
    assert fresh.percents == sorted(fresh.percents)


def test_two_views_download_under_two_names():
    page = Page(labkit.explore("error", bits=4))
    names = [*page.download("csv")]
    page.ask("pin")
    names += page.download("csv")
    page.move("bits", 5)
    names += page.download("csv")
    assert len(set(names)) == 3 and names[2].startswith("error_bits-5")


def test_a_pin_stays_through_a_sweep_and_is_in_the_code_line_until_reset():
    page = Page(explorer := labkit.explore("error", bits=4))
    explorer.pin()
    explorer.set(bits=6)
    page.ask("sweep", over={"clip": "0.5, 1"})
    assert page.state["pinned"] and page.state["current"]
    page.ask("sweep", over=None)
    again = eval(explorer.code)
    assert np.array_equal(pixels(again), pixels(explorer))
    page.ask("preset", name=next(p.name for p in explorer._view.study.presets if p.against))
    explorer.reset()
    assert explorer.code == "labkit.explore('error', bits=4)"
    again.pin()
    again.reset()
    assert again.code.endswith("pinned=labkit.explore('error', bits=4))")
    with pytest.raises(labkit.LabError, match="same study"):
        labkit.explore("scales", pinned=again)


def test_editing_a_tensor_afterwards_does_not_reach_the_explorer():
    x = torch.tensor([[127.0, 1.0]])
    explorer = labkit.explore("error", x=x)
    x *= 2
    explorer.set(rounding="away")
    assert explorer.numbers["sqnr_db"] == float("inf")


def test_caches_stay_bounded():
    explorer = labkit.explore("scales", x=torch.randn(8, 64))
    sizes = []
    for step in range(80):
        explorer.set(percentile=90 + step / 10)
        sizes.append(sum(map(len, explorer._view.context._slots.values())))
    assert sizes[-1] == sizes[40]


def test_an_explorer_is_three_widgets_and_closing_frees_them_with_its_figure_and_tensors():
    before, explorer = open_widgets(), labkit.explore("error", x=torch.randn(2048, 2048))
    assert open_widgets() == before + 3
    explorer.pin()
    figure = weakref.ref(explorer._session._canvas.figure)
    tensor = weakref.ref(explorer._view.context.inputs["x"].value)
    explorer.close()
    gc.collect()
    assert open_widgets() == before and figure() is None and tensor() is None


def test_an_interrupt_stops_a_loop_of_set(monkeypatch):
    page = Page(explorer := labkit.explore("error"))
    monkeypatch.setattr(Canvas, "render", interrupt)
    with pytest.raises(KeyboardInterrupt):
        explorer.set(bits=4)
    assert page.errors == {"figure": "Interrupted."} and not page.state["current"]


def test_an_interrupted_opening_frees_its_widgets_and_tensors(monkeypatch):
    clone, copies, before = torch.Tensor.clone, [], open_widgets()

    def watched(tensor):
        copy = clone(tensor)
        copies.append(weakref.ref(copy))
        return copy

    monkeypatch.setattr(Canvas, "render", interrupt)
    monkeypatch.setattr(torch.Tensor, "clone", watched)
    with pytest.raises(KeyboardInterrupt) as kept:  # as IPython keeps it
        labkit.explore("error", x=torch.ones(4, 4))
    gc.collect()
    assert kept.tb and open_widgets() == before and copies[0]() is None


def test_running_a_cell_again_ends_its_earlier_explorers_only(in_cell):
    def run(cell):
        in_cell(cell)
        return [labkit.explore("tiles") for _ in range(2)]

    other, first = run("a"), Page(run("b")[0])
    run("b")
    assert "cell was run again" in first.messages[-1][0]["ended"]
    before = open_widgets()
    latest = run("b")
    assert open_widgets() == before and all(explorer.settings for explorer in other + latest)


def test_a_saved_view_comes_back_with_its_pin_once_it_has_each_upload(in_cell):
    first, second, weight = np.ones((2, 3)), np.ones((4, 3)), torch.eye(3)
    page = Page(explorer := labkit.explore("error", weight=weight))
    assert page.state["saved"]["view"] is None
    page.upload("x", "first.npy", first)
    page.ask("pin")
    page.upload("x", "second.npy", second)
    page.move("bits", 3)
    saved, picture = page.state["saved"]["view"], pixels(explorer)
    explorer.close()

    in_cell("c", saved)
    page = Page(explorer := labkit.explore("error", weight=weight))
    assert page.state["offer"] and page.state["saved"]["view"] == saved
    page.ask("restore", "offer")
    assert "needs second.npy as x and first.npy as x" in page.errors["offer"]
    page.upload("x", "second.npy", second)
    page.ask("restore", "offer")
    assert "needs first.npy as x" in page.errors["offer"]
    page.upload("x", "first.npy", first)
    page.ask("restore", "offer")
    assert np.array_equal(pixels(explorer), picture) and not page.state["offer"]


def test_the_view_in_a_stored_notebook_is_restored(in_cell):
    stored = Path(__file__).parents[1] / "stored" / "notebook-v2.ipynb"
    in_cell("d", *json.loads(stored.read_text())["cells"][0]["metadata"]["labkit"]["views"])
    explorer = labkit.explore("error", bits=4)
    Page(explorer).ask("restore", "offer")
    assert (
        explorer.code == "labkit.explore('error', bits=3, pinned=labkit.explore('error', bits=4))"
    )


def test_a_stored_view_of_a_lower_level_is_restored(in_cell):
    stored = Path(__file__).parents[1] / "stored" / "saved-level-v3.json"
    in_cell("f", json.loads(stored.read_text()))
    explorer = labkit.explore("matmul", data="mild")
    Page(explorer).ask("restore", "offer")
    assert explorer.code == "labkit.explore('output', data='mild', token=0)"


def test_a_damaged_saved_view_is_named_and_can_be_forgotten(in_cell):
    in_cell("e", {"study": "error"})
    page = Page(labkit.explore("error"))
    page.ask("restore", "offer")
    assert "The saved view" in page.errors["offer"]
    page.ask("forget saved", "offer")
    assert not page.errors and page.state["saved"]["view"] is None


def test_widget_state_holds_no_folder_and_no_error(tmp_path):
    (folder := tmp_path / "MARKER").mkdir()
    np.save(folder / "x.npy", np.ones((2, 2)))
    page = Page(labkit.explore("error", x=folder / "x.npy"))
    page.load("weight", path=folder / "absent.npy")
    assert "MARKER" in page.errors["slot:weight"] and "MARKER" not in json.dumps(page.state)


def finish_advice():
    advice._WORKER.submit(int).result()


def test_each_remedy_has_a_button_that_gives_its_gain():
    torch.manual_seed(0)
    x, weight = torch.randn(32, 64), torch.randn(32, 64)
    x[:, 7] *= 30
    page = Page(explorer := labkit.explore("matmul", x=x, weight=weight))
    before, best = explorer.numbers["sqnr_db"], explorer.advice[0]
    assert page.state["advice"]["stage"] == "wanted"
    page.ask("advise", "advice")
    finish_advice()
    shown = page.state["advice"]["remedies"][0]
    page.ask("remedy", "advice", label=best.label)
    assert shown["gain"] == f"+{explorer.numbers['sqnr_db'] - before:.1f} dB"
    assert page.state["advice"] == {"stage": "wanted", "remedies": []}


def test_no_move_waits_for_advice_and_late_advice_is_dropped():
    started, released = threading.Event(), threading.Event()

    def slow(context, settings):
        started.set()
        released.wait(60)
        return [Remedy("Stale", {"bits": 2}, 1.0)]

    page = Page(explorer := labkit.explore("error"))
    explorer._view.study = replace(explorer._view.study, remedies=slow)
    page.move("bits", 4)
    page.ask("advise", "advice")
    assert started.wait(60) and page.state["advice"]["stage"] == "working"
    page.move("bits", 5)
    released.set()
    finish_advice()
    page.ask("remedy", "advice", label="Stale")
    assert page.state["advice"]["remedies"] == [] and explorer.settings["bits"] == 5
    explorer.set(x=torch.ones(1100, 1024))
    assert page.state["advice"]["stage"] == "on request"
