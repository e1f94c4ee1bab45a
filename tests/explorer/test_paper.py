"""A figure for a paper: one panel at a column's width or in the user's axes, and its data."""

import base64
import io
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
from cycler import cycler
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

import labkit
from labkit.cli import main
from labkit.errors import LabError
from labkit.explorer.drawing import marks
from labkit.explorer.figures import figure_in, figure_of
from labkit.explorer.layout import Layout, on_screen
from labkit.studies import study_names
from tests.support.figures import misplaced_words, smallest_points, words_of
from tests.support.studies import inputs_of, small_layer, view

COLUMN = 3.3


@pytest.fixture(scope="module")
def matmul():
    return labkit.explore("matmul", **small_layer())


def looks_in_grey(axes):
    curves = [line for line in axes.lines if not line.get_label().startswith("_")]
    curves = [line for line in curves if line.get_label()]
    return [(c.get_linestyle(), c.get_marker(), c.get_mfc() == "none") for c in curves]


@pytest.mark.parametrize("name", study_names())
def test_every_panel_is_legible_in_a_column_and_draws_into_axes(name, tmp_path, monkeypatch):
    sheet = view(name, **inputs_of(name, tmp_path, monkeypatch)).sheet()
    assert len(sheet.panels) == sum(map(len, sheet.rows))
    screen = on_screen(sheet)
    assert misplaced_words(screen, None) == [] and "…" not in words_of(screen, None)
    whole = Layout(width=COLUMN)
    assert misplaced_words(sheet, whole) == [] and smallest_points(sheet, whole) >= 7
    for panel in sheet.panels:
        alone = Layout(panel, COLUMN, text=False)
        assert misplaced_words(sheet, alone) == [] and "…" not in words_of(sheet, alone), panel
        axes = Figure().subplots()
        figure_in(axes, sheet, Layout(panel)).draw_without_rendering()
        assert len(set(looks_in_grey(axes))) == len(looks_in_grey(axes)), panel
        assert not axes.artists and axes.get_title()


@pytest.mark.parametrize("look", [{}, {"marker": "o"}, {"marker": "o", "ls": ""}])
def test_twelve_curves_of_one_look_differ_in_greyscale(look):
    axes = Figure().subplots()
    for curve in range(12):
        marks.line(axes, [0, 1], [0, curve], "black", label=str(curve), **look)
    assert len(set(looks_in_grey(axes))) == 12


@pytest.mark.parametrize(("width", "columns"), [(2.5, 1), (3.3, 1), (6.75, 2), (12, 2)])
def test_a_figure_has_its_width_and_reflows(matmul, width, columns):
    figure, stream = matmul.figure(width=width), io.BytesIO()
    rows = {round(axes.get_position().y0, 1) for axes in figure.axes}
    assert len(figure.axes) == len(matmul.panels) == columns * len(rows)
    figure.savefig(stream, dpi=100, bbox_inches="tight", pad_inches=0)
    assert figure.get_figwidth() == width and Image.open(stream).width == round(100 * width)


def test_an_svg_holds_text_and_without_the_words_still_its_origin(matmul, tmp_path):
    def read(text):
        file = matmul.export(tmp_path / f"{text}.svg", panel="budget", width=COLUMN, text=text)[0]
        root = ElementTree.parse(file).getroot()
        assert root.get("width") == "237.6pt"
        words = " ".join(node.text or "" for node in root.findall(".//{*}text"))
        return words, root.find(".//{*}description").text

    (full, _), (bare, description) = read(True), read(False)
    assert "weight rounding" in bare and "Token" not in bare
    assert "Data:" in full and "Data:" not in bare and "odelled" not in bare
    assert "modelled" in description
    assert "modelled" in json.loads((tmp_path / "False.json").read_text())["origin"]


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's tools")
def test_a_pdf_holds_truetype_text(matmul, tmp_path):
    file = matmul.export(tmp_path / "f.pdf", panel="budget", width=COLUMN, text=False)[0]
    assert "weight rounding" in subprocess.check_output(["pdftotext", file, "-"], text=True)
    fonts = subprocess.check_output(["pdffonts", file], text=True)
    assert "TrueType" in fonts and "Type 3" not in fonts
    facts = subprocess.check_output(["pdfinfo", file], text=True)
    assert "modelled" in facts and "237.6 x" in facts


@pytest.mark.parametrize("kind", ["png", "svg", "pdf", "html"])
def test_a_replay_keeps_the_layout(kind, tmp_path):
    first, again, wide = (tmp_path / f"{name}.{kind}" for name in ("first", "again", "wide"))
    shape = ["--panel", "buffer_use", "--width", "3.3", "--no-text"]
    assert main(["run", "tiles", *shape, "--out", str(first)]) == 0
    record = first.with_suffix(".json")
    layout = json.loads(record.read_text())["layout"]
    assert layout == {"panel": "buffer_use", "width": 3.3, "text": False}
    assert main(["run", str(record), "--out", str(again)]) == 0
    assert main(["run", str(record), "--width", "5", "--out", str(wide)]) == 0
    assert again.read_bytes() == first.read_bytes() != wide.read_bytes()


def test_the_users_axes_take_the_users_style_and_nothing_else_changes(matmul):
    style = {"font.family": "serif", "font.size": 6, "axes.prop_cycle": cycler(color=["#123456"])}
    with matplotlib.rc_context(style):
        before, figure = dict(matplotlib.rcParams), Figure()
        ours, other = figure.subplots(1, 2)
        place, children = other.get_position().bounds, other.get_children()
        assert matmul.figure("by_token", ax=ours) is figure
        assert dict(matplotlib.rcParams) == before
        assert (other.get_position().bounds, other.get_children()) == (place, children)
        figure.savefig(io.BytesIO(), format="pdf")
    assert to_hex(ours.lines[0].get_color()) == "#123456" and len(ours.lines[0].get_xdata()) == 16
    assert ours.get_xlabel() == "Token" and "modelled" in ours.get_title()
    texts = [ours.title, ours.xaxis.label, *ours.get_xticklabels(), *ours.texts]
    assert ours.texts and {tuple(text.get_family()) for text in texts} == {("serif",)}
    assert ours.xaxis.label.get_size() == 6
    ours.set_xlim(100, 200)
    assert "200" in [label.get_text() for label in ours.get_xticklabels()]


def test_a_pin_and_a_sweep_give_one_panel_too():
    pair = labkit.explore("error", x=small_layer()["x"], bits=4)
    pair.pin()
    pair.set(bits=8)
    stacked = pair.figure("clipping_curve", width=COLUMN, text=False).axes
    assert [axes.get_title("left")[:2] for axes in stacked] == ["A:", "B:"]
    left, right = Figure().subplots(1, 2)
    pair.figure("clipping_curve", ax=(left, right))
    assert left.get_ylim() == right.get_ylim()
    with pytest.raises(LabError, match="two, for the pinned"):
        pair.figure("clipping_curve", ax=left)
    assert set(pair.tables["summary"].side) == {"pinned", "now"}

    grid = {"bits": [4, 6, 8], "symmetric": [False, True]}
    sheet = view("error", grid, x=small_layer()["x"]).sheet()
    layout = Layout("sqnr_db", COLUMN)
    (axes,) = figure_of(sheet, layout).axes
    assert misplaced_words(sheet, layout) == []
    assert len(set(looks_in_grey(axes))) == len(looks_in_grey(axes)) >= 2


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"panel": "bars"}, "no panel 'bars'. Choose from budget"),
        *[({"width": width}, "inches from 2.5 to 30") for width in (0, 1000, np.nan, "3in", True)],
        ({"text": "no"}, "True or False"),
        ({"ax": Figure().subplots()}, "ax takes one panel"),
        ({"ax": Figure(), "panel": "budget"}, "Give matplotlib axes"),
        ({"ax": Figure().subplots(), "panel": "budget", "width": 3}, "Leave width out"),
    ],
)
def test_a_bad_layout_is_refused_and_writes_nothing(matmul, asked, message, tmp_path):
    with pytest.raises(LabError, match=message):
        matmul.figure(**asked)
    if "ax" not in asked:
        with pytest.raises(LabError, match=message):
            matmul.export(tmp_path / "f.png", **asked)
    assert not list(tmp_path.iterdir())


def test_tables_and_tensors_hold_the_data_and_are_the_users_to_change():
    x = torch.tensor([[1.0, -7.0, 2.0], [-3.0, 4.0, 0.5]])
    found = labkit.explore("channels", x=x)
    assert found.tables["channels"].peak.tolist() == [3, 7, 2]
    found.tensors["token_peak"].zero_()
    assert found.tensors["token_peak"].tolist() == [7, 4]
    sweep = labkit.sweep("error", over={"bits": [4, 8]}, x=x)
    assert sweep.table.bits.tolist() == [4, 8]
    with pytest.raises(LabError, match="keeps no tensors"):
        sweep.tensors  # noqa: B018


def test_the_fixpipes_and_the_chips_tensors_agree_with_plain_arithmetic():
    stages = labkit.explore("fixpipe", depth=32).tensors
    sums = stages["x_codes"].long() @ stages["weight_codes"].long().T
    assert stages["accumulator"].long().equal(sums)
    codes = labkit.explore("chips", x=torch.tensor([[127.0, 3.2, -5.7, 0] * 8])).tensors
    assert codes["A2 model"].tolist() == [[127, 3, -6, 0] * 8]


def test_a_report_takes_the_users_figures_and_words_in_order(matmul, tmp_path):
    own = Figure(figsize=(2, 1), facecolor="#ff0000")
    parts = ["<script>first</script> {{ 1 + 1 }}\n\nsecond", own, matmul, "last"]
    page = labkit.report(parts, tmp_path / "review.html").read_text(encoding="utf-8")
    marks_in_order = [
        "<p>&lt;script&gt;first",
        "{{ 1 + 1 }}",
        "<p>second",
        "<img",
        "<h2>",
        "<p>last",
    ]
    assert sorted(marks_in_order, key=page.index) == marks_in_order and "<script" not in page
    picture = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', page)[1])))
    assert picture.size == (400, 200) and picture.getpixel((5, 5))[:3] == (255, 0, 0)
    with pytest.raises(LabError, match="but got a int"):
        labkit.report([matmul, 3], tmp_path / "other.html")
