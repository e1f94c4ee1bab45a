import gc
import io
import weakref
from types import SimpleNamespace

import ipywidgets
import numpy as np
import pytest
import torch
from PIL import Image

import labkit
from labkit.explorer.widgets import lifetime


def control(explorer, name):
    return explorer._controls.by_name[name]


def pixels(explorer):
    return np.asarray(Image.open(io.BytesIO(explorer._display.picture.value)))


def is_stale(explorer):
    return "labkit-stale" in explorer._display.picture._dom_classes and explorer._downloads.disabled


def open_widgets():
    return len(ipywidgets.widgets.widget._instances)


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
        control(explorer, name).value = value
    assert np.array_equal(pixels(explorer), pixels(eval(explorer.code)))
    assert not np.array_equal(pixels(explorer), first)
    explorer.reset()
    assert np.array_equal(pixels(explorer), first)


def test_set_draws_once_and_moves_the_controls():
    explorer, drawn = labkit.explore("error"), []
    explorer._display.picture.observe(drawn.append, "value")
    explorer.set(format="e4m3", clip=0.875)
    assert len(drawn) == 1 and control(explorer, "clip").value == 0.875
    assert control(explorer, "bits").layout.display == "none"


def test_bad_settings_raise_and_change_nothing():
    explorer = labkit.explore("error")
    with pytest.raises(labkit.LabError, match="bits is 9"):
        explorer.set(clip=0.5, bits=9)
    with pytest.raises(labkit.LabError, match="Did you mean bits"):
        explorer.set(bit=4)
    assert explorer.code == "labkit.explore('error')"


def test_the_first_failure_raises_and_later_ones_grey_the_picture():
    with pytest.raises(labkit.ContractError):
        labkit.explore("matmul", chip="310P", dtype=torch.bfloat16)
    explorer = labkit.explore("matmul", chip="310P")
    control(explorer, "dtype").value = "bfloat16"
    assert is_stale(explorer) and "no bfloat16" in explorer._display.status.value
    assert "image/png" not in explorer._repr_mimebundle_()
    control(explorer, "chip").value = "A2"
    assert not is_stale(explorer) and "image/png" in explorer._repr_mimebundle_()


def test_a_study_that_waits_for_a_file_opens_its_picker():
    explorer = labkit.explore("compare")
    assert (
        explorer._slots.selected_index == 0
        and "Give observed and golden" in explorer._display.status.value
    )


def test_one_click_computes_a_previewed_tensor_whole():
    explorer = labkit.explore("error", x=torch.randn(1100, 1024))
    assert "preview" in explorer._display.status.value and explorer.numbers["rows"] == 1100
    assert b"summary,rows,1100" in explorer._files("csv")["error.csv"]
    fresh, shares = labkit.explore("error", x=torch.randn(1100, 1024)), []
    fresh._display.progress.observe(lambda change: shares.append(change["new"]), "value")
    fresh._buttons["compute all"].click()
    assert fresh._display.status.value == "" and len(shares) > 1 and shares == sorted(shares)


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


def test_closing_frees_widgets_figures_and_tensors():
    before, explorer = open_widgets(), labkit.explore("error", x=torch.randn(2048, 2048))
    explorer.pin()
    held = [
        weakref.ref(item)
        for item in (explorer._display._canvas.figure, explorer._view.context.inputs["x"].value)
    ]
    explorer.close()
    gc.collect()
    assert open_widgets() == before and [pointer() for pointer in held] == [None, None]


def test_running_a_cell_again_closes_its_earlier_explorers_only(monkeypatch):
    def run(cell, number):
        request = {"metadata": {"cellId": cell}, "header": {"msg_id": number}}
        monkeypatch.setattr(
            lifetime, "get_ipython", lambda: SimpleNamespace(get_parent=lambda: request)
        )
        return [labkit.explore("tiles") for _ in range(2)]

    other, _ = run("a", 0), run("b", 1)
    before = open_widgets()
    for number in range(2, 6):
        latest = run("b", number)
    assert open_widgets() == before and all(e.comm is not None for e in other + latest)
