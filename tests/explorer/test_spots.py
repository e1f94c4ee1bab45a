"""Spots, and the levels that a click opens, without a browser."""

import numpy as np

import labkit
from labkit.errors import LabError
from labkit.explorer.drawing.canvas import Canvas
from tests.support.page import Page
from tests.support.studies import inputs_of

SWEPT = "labkit.sweep('error', over={'bits': [4, 8]})"


def test_a_maps_cell_gives_the_place_of_its_largest_value():
    x = np.zeros((300, 500), np.float32)
    x[0, 0], x[200, 401] = 127, 0.25  # the step is 1, so only the second has an error
    spots = Page(labkit.explore("error", x=x)).spots()
    cells = [tuple(spot.values.values()) for spot in spots if "Where" in spot.panel]
    assert [cell for cell in cells if cell[-1]] == [(200, 401, 0.25)]


def test_a_click_on_an_old_picture_opens_nothing():
    explorer = labkit.sweep("error", over={"bits": [4, 8]})
    page = Page(explorer)
    old = next(spot for spot in page.spots() if spot.opens)
    page.move("clip", 0.5)
    page.ask("open", "figure", **old.place)
    assert page.state["trail"] == [] and page.errors == {}


def test_each_side_of_a_pair_opens_its_own_data_and_back_gives_the_very_picture():
    explorer = labkit.explore("matmul", data="mild")
    explorer.pin()
    explorer.set(data="outlier-tokens")
    page, code = Page(explorer), explorer.code
    picture = page.channel.picture
    for side, data in (("A: ", "mild"), ("B: ", "outlier-tokens")):
        if not any(spot.opens for spot in page.spots()):
            page.ask("more panels")
            picture = page.channel.picture
        page.click(panel=side)
        assert (page.state["study"], explorer.settings["data"]) == ("output", data)
        page.back()
        assert (explorer.code, page.channel.picture) == (code, picture)


def test_a_level_that_cannot_be_drawn_leaves_the_one_above(monkeypatch):
    explorer, render = labkit.sweep("error", over={"bits": [4, 8]}), Canvas.render

    def only_sweeps(canvas, sheet):
        if not sheet.swept:
            raise LabError("No ink.")
        return render(canvas, sheet)

    monkeypatch.setattr(Canvas, "render", only_sweeps)
    page = Page(explorer)
    page.click("4")
    assert page.errors == {"figure": "No ink."}
    assert explorer.code == SWEPT and page.state["current"]


def test_a_lower_level_of_another_study_is_saved_and_restored():
    explorer, again = labkit.explore("matmul"), labkit.explore("matmul")
    page = Page(explorer)
    page.click()
    again._session.settle_in("cell", 0, page.state["saved"]["view"])
    Page(again).ask("restore", "offer")
    assert again.code == explorer.code and again.code.startswith("labkit.explore('output'")
    again.reset()
    assert again.code == "labkit.explore('matmul')"


def test_a_simulated_task_gives_its_core_and_time(tmp_path, monkeypatch):
    inputs_of("simulation", tmp_path, monkeypatch)
    spots = Page(labkit.explore("simulation", size=512, m=128, k=128, n=128, beside="")).spots()
    # The stand-in takes 512 x 512 values over the tiles' volume of 128 cubed.
    tasks = [spot.values for spot in spots if "tasks" in spot.panel]
    assert tasks == [{"Core": "AIC_0", "Start (µs)": 0, "Time (µs)": 0.125}]
