"""A saved notebook is a record: the save hook alone, then in JupyterLab and Chromium."""

import base64
import html
import json

import ipywidgets as w
import nbformat
import pytest
from ipywidgets.embed import dependency_state
from jupyter_server.services.contents.filemanager import FileContentsManager
from nbconvert import HTMLExporter
from nbformat.sign import NotebookNotary

from labkit.jupyter.saving import keep_figures
from tests.support.browser import CHROMIUM, command, jupyter_lab, write_notebook
from tests.support.needs import tool

VIEW = "application/vnd.jupyter.widget-view+json"
STATE = "application/vnd.jupyter.widget-state+json"
RUN = "Run the cell for the sliders."
LAST = [b"last", f"explore(x='<a>')\n{RUN}"]


def explorer(png=b"last", status="", stale=False, inner=()):
    """The parts of an explorer that the hook reads."""
    picture = w.Image(value=png).add_class("labkit-picture")
    if stale:
        picture.add_class("labkit-stale")
    code = w.HTML(html.escape("explore(x='<a>')")).add_class("labkit-code")
    notes = w.HBox([code, w.HTML(status).add_class("labkit-status")])
    return w.VBox([picture, notes, *inner]).add_class("labkit-explorer")


def displayed(widget):
    data = {VIEW: {"model_id": widget.model_id}, "text/plain": "widget"}
    if "labkit-explorer" in widget._dom_classes:
        data["application/vnd.labkit.explorer+json"] = {}
        data["image/png"] = base64.b64encode(b"first").decode()
    return {"output_type": "display_data", "data": data, "metadata": {}}


def with_state(notebook, *widgets):
    """The notebook as a page sends it, when these are the widgets that its kernel has."""
    models = dependency_state(widgets) if widgets else {}
    state = {"version_major": 2, "version_minor": 0, "state": models}
    return json.loads(json.dumps(notebook | {"metadata": {"widgets": {STATE: state}}}))


def page_of(*widgets):
    cell = nbformat.v4.new_code_cell() | {"outputs": [displayed(widget) for widget in widgets]}
    cells = [cell, nbformat.v4.new_markdown_cell("Notes")]
    return with_state(nbformat.v4.new_notebook() | {"cells": cells}, *widgets)


def seen(notebook):
    """Each output of the first cell, as a widget's id, a figure's bytes, or text."""
    found = []
    for output in notebook["cells"][0]["outputs"]:
        if VIEW in output["data"]:
            found.append(output["data"][VIEW]["model_id"])
        elif "image/png" in output["data"]:
            found.append(base64.b64decode(output["data"]["image/png"]))
        else:
            found.append(output["data"]["text/plain"])
    return found


@pytest.fixture
def manager(tmp_path):
    notary = NotebookNotary(db_file=":memory:", secret=b"test")
    manager = FileContentsManager(root_dir=str(tmp_path), notary=notary)
    manager.register_pre_save_hook(keep_figures)
    return manager


@pytest.fixture
def save(manager, tmp_path):
    def save(notebook):
        manager.save({"type": "notebook", "content": json.loads(json.dumps(notebook))}, "a.ipynb")
        saved = nbformat.read(tmp_path / "a.ipynb", 4)
        nbformat.validate(saved)
        return saved

    return save


def test_the_last_figure_outlives_a_restart_and_repeated_saves(save):
    twice = explorer()
    page = page_of(twice, twice)
    first = save(page)
    assert seen(first) == LAST + LAST and "widgets" not in first.metadata
    assert save(page) == first
    assert save(with_state(page)) == first  # the kernel restarted under the open page
    assert save(with_state(first, twice)) == first  # reloaded with the kernel alive
    assert save(with_state(first)) == first  # reopened without it


def test_a_file_written_without_the_hook_keeps_its_last_figure(save, tmp_path):
    page = page_of(explorer())
    (tmp_path / "a.ipynb").write_text(json.dumps(page))
    assert seen(save(with_state(page))) == LAST


@pytest.mark.parametrize("file", ["", "{", "[]", '{"nbformat": 4}'])
def test_with_no_state_and_no_earlier_save_the_opening_figure_is_named(save, tmp_path, file):
    (tmp_path / "a.ipynb").write_text(file)
    figure, note = seen(save(with_state(page_of(explorer()))))
    assert figure == b"first" and "as it opened" in note


@pytest.mark.parametrize("picture", [{"stale": True}, {"png": b""}])
def test_a_stale_or_waiting_explorer_saves_its_message_and_no_figure(save, picture):
    page = page_of(explorer(status='<div role="alert">No &lt;b&gt;.npy</div>', **picture))
    expected = [f"explore(x='<a>')\nNo <b>.npy\nNo figure was saved. {RUN}"]
    assert seen(save(page)) == seen(save(with_state(page))) == expected


def test_an_explorer_below_another_has_its_own_figure(save):
    page = page_of(explorer(inner=[w.VBox([explorer(b"layer")])]))
    assert seen(save(page)) == [*LAST, b"layer", LAST[1]]


def test_boxes_that_hold_only_explorers_become_their_figures(save):
    left, right = explorer(), explorer(b"right")
    tabs = w.Tab([left, w.Output(outputs=[displayed(right)])])
    page = with_state(page_of(tabs), tabs, right)
    saved = save(page)
    assert seen(saved) == [*LAST, b"right", LAST[1]] and "widgets" not in saved.metadata
    assert save(with_state(page)) == saved


def test_other_widgets_and_their_state_stay(save):
    ours = explorer()
    slider = w.IntSlider(42, layout=ours.layout)
    page = page_of(ours, slider)
    saved = save(page)
    assert seen(saved) == [*LAST, slider.model_id]
    assert saved.metadata == page_of(slider)["metadata"]
    for theirs in (page_of(slider), with_state(page_of(slider)), page_of()):
        assert save(theirs) == theirs


def test_a_box_with_other_widgets_stays_and_its_figure_follows_it(save):
    ours, slider = explorer(), w.IntSlider(42)
    box = w.VBox([slider, ours])
    saved = save(page_of(box))
    assert seen(saved) == [box.model_id, *LAST]
    models = saved.metadata.widgets[STATE].state
    assert models[slider.model_id].state.value == 42
    assert models[ours.model_id].model_name == "LabelModel" and len(models) == 6
    ours.children[0].value = b"later"  # after a reload, the box and its explorer are still live
    later = save(with_state(saved, box))
    assert seen(later) == seen(save(with_state(saved))) == [box.model_id, b"later", LAST[1]]


def test_a_fault_in_the_hook_saves_the_notebook_as_it_came(save, monkeypatch):
    monkeypatch.setattr("labkit.jupyter.stills.without_explorers", lambda *_: 1 / 0)
    page = page_of(explorer(), w.IntSlider())
    assert save(page) == page


def test_a_users_own_hook_still_runs_and_other_files_pass(save, manager, tmp_path):
    paths = []
    manager.pre_save_hook = lambda path, **_: paths.append(path)
    assert seen(save(page_of(explorer()))) == LAST
    manager.save({"type": "file", "format": "text", "content": "mine"}, "b.txt")
    assert paths == ["a.ipynb", "b.txt"] and (tmp_path / "b.txt").read_text() == "mine"


def test_move_save_shut_down_reopen_save_and_reopen(tmp_path):
    tool(CHROMIUM, "needs Chromium on the PATH")
    file = tmp_path / "try.ipynb"
    write_notebook(file, "import labkit\nlabkit.explore('error', bits=4)")
    session = "window.jupyterapp.shell.currentWidget.sessionContext"
    with jupyter_lab(tmp_path) as (page, visit):
        visit("lab/tree/try.ipynb")
        command(page, "notebook:run-all-cells")
        picture = page.locator(".labkit-picture")
        first = _figure(picture)
        opening = picture.get_attribute("src")
        page.locator(".labkit-bits .noUi-handle").press("ArrowLeft")
        page.locator(f".labkit-picture:not([src='{opening}'])").wait_for()
        page.locator(".labkit-code", has_text="bits=3").wait_for()
        last = _figure(picture)
        assert last != first

        command(page, "docmanager:save")
        for ending in ("restartKernel", "shutdown"):
            page.evaluate(f"{session}.{ending}().then(() => null)")
            command(page, "docmanager:save")
        for _ in range(2):
            visit("lab/tree/try.ipynb")
            assert _figure(page.locator(".jp-OutputArea img")) == last
            text = page.locator(".jp-OutputArea").inner_text().strip()
            assert text == f"labkit.explore('error', bits=3)\n{RUN}"
            command(page, "docmanager:save")

    assert seen(nbformat.read(file, 4))[0] == last
    exported, _ = HTMLExporter().from_filename(file)
    assert f"data:image/png;base64,{base64.b64encode(last).decode()}" in exported
    assert "bits=3" in exported and RUN in exported
    assert "vnd.jupyter.widget" not in exported and "unpkg.com" not in exported


def _figure(image):
    read = """async image => {
      const bytes = new Uint8Array(await (await fetch(image.src)).arrayBuffer());
      return bytes.join(" ");
    }"""
    image.wait_for()
    return bytes(map(int, image.evaluate(read).split()))
