"""What a notebook holds once JupyterLab has saved it, and what comes back from that."""

import base64
import json
import urllib.parse
from pathlib import Path

import nbformat
import pytest

from labkit.jupyter.sanitizing import clean_html
from tests.support.browser import (
    CHROMIUM,
    command,
    jupyter_lab,
    kernel,
    press,
    settle,
    write_notebook,
)
from tests.support.needs import tool

STORED = Path(__file__).parents[1] / "stored"
RUN = "Run the cell for the sliders."
# A word and a number, which the notebook's own code does not spell out.
MARKERS = ("xyzzy", "31337")
PRIVATE = """import os, ipywidgets, labkit, torch
folder = "yzzyx"[::-1]
os.mkdir(folder)
torch.save(torch.eye(3), f"{folder}/w.pt")
x = torch.tensor([[31000 + 337, 1e6, 2.0]])
display(ipywidgets.Password(description="Secret"))
display(labkit.explore("error", x=x, weight=f"{folder}/w.pt"))
ipywidgets.VBox([ipywidgets.Label("Boxed"), labkit.explore("tiles")])"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    tool(CHROMIUM, "needs Chromium on the PATH")
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_lab(folder) as (page, visit):
        yield folder, page, visit


def saved(page, file):
    command(page, "docmanager:save")
    nbformat.validate(notebook := nbformat.read(file, 4))
    return notebook


def stills(notebook):
    """Return what labkit saved in the first cell, as bytes for a figure or else as text."""
    bundles = [output.data for output in notebook.cells[0].outputs if "labkit" in output.metadata]
    return [
        base64.b64decode(data["image/png"]) if "image/png" in data else data["text/plain"]
        for data in bundles
    ]


def figure_of(image):
    read = """async image => {
      const bytes = new Uint8Array(await (await fetch(image.src)).arrayBuffer());
      return bytes.join(" ");
    }"""
    image.wait_for()
    return bytes(map(int, image.evaluate(read).split()))


def test_move_save_shut_down_reopen_run_and_restore(lab):
    folder, page, visit = lab
    write_notebook(file := folder / "try.ipynb", "import labkit\nlabkit.explore('error', bits=4)")
    visit("lab/tree/try.ipynb")
    command(page, "notebook:run-all-cells")
    explorer, picture = page.locator(".labkit-explorer"), page.locator(".labkit-picture")
    first = figure_of(picture)
    assert "labkit" not in saved(page, file).cells[0].metadata
    press(explorer, "Pin")
    explorer.get_by_role("slider", name="Bits").press("ArrowLeft")
    settle(explorer)
    last = figure_of(picture)
    code = "labkit.explore('error', bits=3, pinned=labkit.explore('error', bits=4))"
    assert last != first and page.locator(".lm-TabBar-tab.jp-mod-dirty").count()

    page.keyboard.press("Control+s")
    page.locator(".lm-TabBar-tab.jp-mod-dirty").wait_for(state="detached")
    assert stills(nbformat.read(file, 4))[0] == last

    kernel(page, "shutdown")
    explorer.get_by_text("has stopped or restarted").wait_for()
    notebook = saved(page, file)
    words = f"{code}\nThis figure has more panels than the picture shows.\n{RUN}"
    assert stills(notebook) == [last, words] and "widget" not in json.dumps(notebook)
    visit("lab/tree/try.ipynb")
    assert figure_of(page.locator(".jp-OutputArea img")) == last
    assert page.locator(".jp-OutputArea").inner_text().strip() == words
    assert saved(page, file).cells == notebook.cells

    command(page, "notebook:run-all-cells")
    assert figure_of(picture) == first
    assert saved(page, file).cells[0].metadata.labkit == notebook.cells[0].metadata.labkit
    press(explorer, "Restore saved view")
    settle(explorer)
    assert figure_of(picture) == last
    kernel(page, "shutdown")


def test_no_password_tensor_or_folder_is_saved_and_a_failed_load_keeps_the_figure(lab):
    folder, page, visit = lab
    write_notebook(file := folder / "private.ipynb", PRIVATE)
    visit("lab/tree/private.ipynb")
    command(page, "notebook:run-all-cells")
    explorer, boxed = map(page.locator(".labkit-explorer").nth, range(2))
    page.get_by_label("Secret").fill(MARKERS[0])
    page.get_by_label("Secret").press("Enter")
    explorer.get_by_role("slider", name="Bits").press("ArrowLeft")
    explorer.get_by_text("Your own files").click()
    slot = explorer.locator(".labkit-slot-weight")
    slot.get_by_label("Path").fill(f"{MARKERS[0]}/absent.npy")
    press(slot, "Load")
    slot.get_by_role("alert").get_by_text(MARKERS[0]).wait_for()
    assert MARKERS[0] in explorer.locator(".labkit-code").inner_text()

    notebook = saved(page, file)
    figure, text, inner, _ = stills(notebook)
    assert figure == figure_of(explorer.locator("img")) and "last good figure" in text
    assert inner == figure_of(boxed.locator("img")) and notebook.cells[0].metadata.labkit
    for _ in range(2):
        written = json.dumps(notebook, default=str)
        for output in notebook.cells[0].outputs:  # any five letters can turn up in base64
            written = written.replace(output.data.get("image/png", "?"), "")
        assert not any(marker in written for marker in MARKERS)
        assert "widgets" not in notebook.metadata
        command(page, "notebook:clear-all-cell-outputs")
        notebook = saved(page, file)
    kernel(page, "shutdown")


def test_a_released_notebook_and_a_colleagues_widgets_are_left_as_they_were_and_export(lab):
    folder, page, visit = lab
    notebook = nbformat.read(STORED / "notebook-v1.ipynb", 4)
    slider = {
        "model_name": "IntSliderModel",
        "model_module": "@jupyter-widgets/controls",
        "model_module_version": "2.0.0",
        "state": {"value": 42},
    }
    state = {"version_major": 2, "version_minor": 0, "state": {"theirs": slider}}
    notebook.metadata["widgets"] = {"application/vnd.jupyter.widget-state+json": state}
    notebook.cells.append(nbformat.v4.new_markdown_cell("# Heading\n\nProse"))
    nbformat.write(notebook, file := folder / "theirs.ipynb")
    visit("lab/tree/theirs.ipynb")
    assert figure_of(page.locator(".jp-OutputArea img")) == stills(notebook)[0]
    again = saved(page, file)
    assert again.metadata.widgets == notebook.metadata.widgets and stills(again) == stills(notebook)

    address = urllib.parse.urljoin(page.url, "/nbconvert/html/theirs.ipynb?sanitize_html=true")
    exported = page.evaluate("async address => (await fetch(address)).text()", address)
    assert base64.b64encode(stills(notebook)[0]).decode() in exported and RUN in exported
    assert "<p>Prose</p>" in exported and "&lt;h1" not in exported
    kernel(page, "shutdown")


def test_the_sanitizer_keeps_prose_and_no_script():
    cleaned = clean_html('<p onclick="go()">a</p><script>go()</script><a href="javascript:go()">')
    assert cleaned == "<p>a</p>&lt;script&gt;go()&lt;/script&gt;<a></a>"
