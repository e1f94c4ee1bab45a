"""Pointing and clicking in real JupyterLab."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, command, jupyter_lab, press, write_notebook
from tests.support.needs import tool
from tests.support.planted import (
    PLANTED_CHANNEL,
    PLANTED_LAYER,
    planted_comparison,
    planted_survey,
)

CELLS = [
    "import labkit\nlabkit.explore('channels', x='x.npy')",
    "labkit.sweep('error', over={'bits': [4, 6, 8]})",
    "labkit.explore('survey', survey='survey.json')",
    "labkit.open_result('exports/comparison.json').explore()",
]
OUTLIER = np.ones((8, 16), np.float32)
OUTLIER[5, 11] = -37.5
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The explorers of CELLS, and what the page has sent to the kernel."""
    tool(CHROMIUM, "needs Chromium on the PATH")
    folder, sent = tmp_path_factory.mktemp("lab"), []
    np.save(folder / "x.npy", OUTLIER)
    planted_survey(folder)
    planted_comparison(folder / "exports")
    write_notebook(folder / "pointing.ipynb", *CELLS)
    with jupyter_lab(folder) as (page, visit):
        page.on("websocket", lambda line: line.on("framesent", lambda data: sent.append(data)))
        page.set_default_timeout(40_000)
        visit("lab/tree/pointing.ipynb")
        command(page, "notebook:run-all-cells")
        page.locator(".jp-CodeCell").last.locator(".labkit-picture").wait_for()
        yield page.locator(".jp-CodeCell"), sent


def figure_of(cell):
    """The figure, in view, once its spots have arrived."""
    cell.scroll_into_view_if_needed()
    figure = cell.locator(".labkit-pointable")
    figure.scroll_into_view_if_needed()
    return figure


def find(cell, words, *keys):
    """Go from mark to mark, pressing these keys on each, until the read-out has the words."""
    figure, heard = figure_of(cell), []
    for _ in range(12):
        for key in ("PageDown", *keys):
            figure.press(key)
        heard.append(cell.locator(".labkit-spoken[aria-live]").text_content())
        if re.search(words, heard[-1]):
            return heard[-1]
    raise AssertionError(heard)


def middle(part):
    box = part.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def click(cell, words, *keys):
    find(cell, words, *keys)
    cell.page.mouse.click(*middle(cell.locator(".labkit-spot")))


def blue_top(figure):
    """Where the highest blue dot of the first panel is on screen, by its pixels alone."""
    x, y = figure.locator("img").evaluate(
        """picture => {
          const {naturalWidth: width, naturalHeight: height} = picture;
          const pen = new OffscreenCanvas(width, height).getContext("2d");
          pen.drawImage(picture, 0, 0);
          const {data} = pen.getImageData(0, 0, width, height);
          const isBlue = at => data[4 * at] < 40 && data[4 * at + 2] > 160;
          // The legend's dot is higher, at the panel's left.
          const inPanel = at => at % width > 0.25 * width && at % width < 0.5 * width;
          let at = 0;
          while (at < width * height && !(isBlue(at) && inPanel(at))) at++;
          return [(at % width) / width, at / width / height];
        }"""
    )
    box = figure.bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def test_the_pointer_reads_a_value_at_any_zoom_without_the_kernel(notebook):
    cells, sent = notebook
    cell, mouse = cells.nth(0), cells.page.mouse
    figure, tip = figure_of(cell), cell.locator(".labkit-tip")
    for zoom in (1, 0.6):
        figure.evaluate("(frame, zoom) => frame.style.zoom = zoom", zoom)
        before = len(sent)
        mouse.move(*blue_top(figure))
        assert re.search(r"channel: 11\n.*: 37\.5\b", tip.inner_text()), tip.inner_text()
        mouse.move(0, 0)
        assert tip.is_hidden()
        assert not [data for data in sent[before:] if "comm_msg" in str(data)]
    assert any("comm_msg" in str(data) for data in sent)


def test_a_sweeps_point_opens_by_mouse_and_by_keyboard_and_goes_back(notebook):
    cell = notebook[0].nth(1)
    code, keyboard = cell.locator(".labkit-code"), cell.page.keyboard
    swept = "labkit.sweep('error', over={'bits': [4, 6, 8]})"
    find(cell, "Enter to", "Home")
    cell.page.mouse.move(*middle(cell.locator(".labkit-spot")))
    expect(figure_of(cell)).to_have_css("cursor", "pointer")
    cell.page.mouse.down()
    cell.page.mouse.up()
    expect(code).to_have_text("labkit.explore('error', bits=4)")
    press(cell, "Back")
    expect(code).to_have_text(swept)

    for back in ("Escape", "Backspace"):
        find(cell, "Enter to", "Home", "ArrowRight")
        keyboard.press("Enter")
        expect(code).to_have_text("labkit.explore('error', bits=6)")
        expect(figure_of(cell)).to_be_focused()
        keyboard.press(back)
        expect(code).to_have_text(swept)
        expect(cell.locator(".labkit-spoken")).to_contain_text(": 6.")
    assert cell.get_by_role("button", name="Back", exact=True).is_hidden()


def test_three_clicks_lead_from_a_survey_to_the_channel_that_does_the_damage(notebook):
    cell = notebook[0].nth(2)
    code = cell.locator(".labkit-code")
    click(cell, f"most harmful.*{PLANTED_LAYER}.*Enter to", "h")
    expect(code).to_contain_text("labkit.explore('matmul'")
    click(cell, "(?i)token: .*Enter to", "l")
    expect(code).to_contain_text("labkit.explore('output'")
    click(cell, "largest parts of the error.*Enter to", "Home")
    expect(code).to_contain_text(re.compile(rf"explore\('channels'.*channel={PLANTED_CHANNEL}\b"))
    for study in ("output", "matmul", "survey"):
        figure_of(cell).press("Escape")
        expect(code).to_contain_text(f"labkit.explore('{study}'")


def test_a_click_on_a_suspect_opens_its_damage(notebook):
    cell = notebook[0].nth(3)
    code = cell.locator(".labkit-code")
    expect(cell.locator(".labkit-listings")).to_contain_text("Where damaged departs most")
    click(cell, f"Suspect: {PLANTED_LAYER}.*Enter to", "End")
    expect(code).to_contain_text(re.compile(rf"explore\('suspect'.*layer='{PLANTED_LAYER}'"))
    assert f"channel: {PLANTED_CHANNEL}." in find(cell, "Error by output channel", "l")
    figure_of(cell).press("Escape")
    expect(code).to_contain_text("labkit.explore('evaluation'")
