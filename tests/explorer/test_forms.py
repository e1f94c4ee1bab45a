"""The controls of a quantizer, the sweep form and the download options, without a browser."""

import re

import pytest

import labkit
from labkit.explorer.layout import on_screen, screen_count
from tests.support.figures import misplaced_words
from tests.support.page import Page
from tests.support.studies import small_layer, view


def halved(weight):
    return weight.half().float()


def test_a_quantizer_has_its_controls_under_its_operand_and_takes_a_typed_format():
    explorer = labkit.explore("matmul", weight_quantizer=halved, **small_layer())
    page = Page(explorer)
    parts = [control for control in page.controls.values() if control["group"]]
    shown = [(control["group"], control["title"], control["value"]) for control in parts]
    assert shown == [("x", "format", "none"), ("Weight", "format", "halved()")]
    assert "halved()" in parts[1]["entries"]

    page.move("x_quantizer.format", "e2m3")
    assert page.controls["x_quantizer.mantissa_bits"]["value"] == 3
    heads = [name for name, control in page.controls.items() if control["heads"]]
    assert heads == ["x_quantizer.format", "weight_quantizer.format"]
    page.move("x_quantizer.format", "-1, 0, 0.5, 1")
    assert page.controls["x_quantizer.levels"]["value"] == "-1 0 0.5 1"
    page.move("x_quantizer.format", "e9")
    assert "e9" in page.errors["control:x_quantizer.format"]
    assert page.controls["x_quantizer.format"]["value"] == "levels"


def test_a_case_keeps_the_choices_that_were_on_screen():
    explorer = labkit.explore("error", data="normal")
    page = Page(explorer)
    for name, bits in (("four", 4), ("slip", 5), ("eight", 8)):
        page.move("bits", bits)
        page.ask("add case", "sweep", name=name)
    page.ask("remove case", "sweep", name="slip")
    page.ask("add case", "sweep", name=" ")
    assert "needs a name" in page.errors["sweep"]
    page.ask("sweep", "sweep", over={"clip": "1"}, seeds="2", y="sqnr_db")
    means = explorer.table.groupby("case")["sqnr_db"].mean()
    assert sorted(means.index) == ["eight", "four"] and len(explorer.table) == 4
    assert means["eight"] - means["four"] == pytest.approx(25.2, abs=0.5)  # 20 log10(127 / 7)
    page.ask("sweep", "sweep", over=None)
    assert [case["name"] for case in page.state["sweep"]["cases"]] == ["four", "eight"]


def test_a_download_takes_a_panel_and_a_width_and_refuses_a_width_that_is_no_number():
    page = Page(labkit.explore("error"))
    layout = {"panel": page.state["panels"][0], "width": "3.5", "text": False}
    page.ask("download", "downloads", kind="svg", inputs=False, layout=layout)
    ((figure,),) = (message[1] for message in page.messages if "files" in message[0])
    assert re.search(rb'<svg[^>]* width="252pt"', figure) and b"Settings:" not in figure
    page.ask("download", "downloads", kind="svg", inputs=False, layout={"width": "wide"})
    assert "number of inches" in page.errors["downloads"]


@pytest.mark.parametrize(
    "study",
    ["error", "scales", "channels", "matmul", "output", "recipes", "attention", "fixpipe", "chips"],
)
def test_no_words_collide_in_the_screens_narrower_picture(study):
    sheet = view(study).sheet()
    for screen in range(screen_count(sheet)):
        assert misplaced_words(on_screen(sheet, screen), None) == []


def test_a_control_that_every_case_replaces_shows_no_value():
    cases = {"int6": {"x_quantizer": labkit.Quantizer(bits=6)}, "fp8": {"recipe": "fp8"}}
    sweep = labkit.sweep("matmul", over={"smooth": [0, 0.5]}, cases=cases, **small_layer())
    controls = Page(sweep).controls
    swept = {name for name in controls if controls[name]["swept"]}
    assert {"smooth", "recipe", "clip"} <= swept and "rotate" not in swept
