"""Pins, sweeps and reports."""

import csv
import json
import math
import re

import pytest
import torch

import labkit
from labkit.cli import main
from labkit.explorer.drawing.canvas import Canvas
from tests.support.figures import misplaced_words, words_of
from tests.support.page import Page

# With clip 1 the step is 14 / 7 = 2, and the errors are 0.25 and 0.5. With 0.5, 14 clips to 7.
X, ENERGY = [[14, 0.25, 2.5, 0]], 202.3125
WHOLE_DB, HALF_DB = 10 * math.log10(ENERGY / 0.3125), 10 * math.log10(ENERGY / 49.3125)


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_a_pin_is_one_figure_on_shared_scales_and_every_export_holds_both(tmp_path):
    explorer = labkit.explore("error", x=X, bits=4)
    explorer.pin()
    explorer.set(clip=0.5, bits=4)
    assert "Clip 1 → 0.5" in words_of(explorer._session.sheet)
    assert "SQNR: 28.1 dB → 6.1 dB (−22.0 dB)" in repr(explorer) and "_share" not in repr(explorer)
    explorer.export("a.svg", inputs=True)
    sides = {
        r["side"]: float(r["value"]) for r in rows_of(tmp_path / "a.csv") if r["name"] == "sqnr_db"
    }
    assert sides == pytest.approx({"pinned": WHOLE_DB, "now": HALF_DB})
    assert main(["run", "a.json", "--out", "b.svg"]) == 0
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
    explorer.set(bits=8, x=[[1.0, 100.0]] * 3)
    axes = Canvas().draw(explorer._session.sheet).axes
    for first, second in zip(axes[::2], axes[1::2], strict=True):
        assert (first.get_xlim(), first.get_ylim()) == (second.get_xlim(), second.get_ylim())
        assert first.bbox.x1 < second.bbox.x0
    explorer.pin()
    assert "pinned" not in words_of(explorer._session.sheet)


def test_both_sides_of_a_pin_are_previews_or_both_are_whole():
    explorer = labkit.explore("error", x=torch.randn(1100, 1024))
    Page(explorer).ask("compute all")
    explorer.pin()
    explorer.set(bits=4)
    assert explorer._session.sheet.preview == "128 of 1,100 rows"
    assert Page(explorer).download_one("csv").count(b"summary,rows,1100") == 2


def test_a_sweep_has_a_row_for_each_point_and_marks_the_best(tmp_path):
    sweep = labkit.sweep("error", over={"clip": torch.tensor([0.5, 1])}, x=X, bits=4)
    assert (sweep.numbers["best_point_clip"], sweep.numbers["sqnr_db"]) == (
        1,
        pytest.approx(WHOLE_DB),
    )
    rows = rows_of(sweep.export("a.png")[1])
    assert [(r["clip"], float(r["sqnr_db"]), r["best"]) for r in rows] == [
        ("0.5", pytest.approx(HALF_DB), "False"),
        ("1.0", pytest.approx(WHOLE_DB), "True"),
    ]
    words = words_of(sweep._session.sheet)
    assert "highest at clip=1: 28.1 dB" in words and "6.1 dB" in words and "bits=4" in words
    assert (
        misplaced_words(
            labkit.sweep("error", over={"bits": [3, 4], "symmetric": [0, 1]}, x=X)._session.sheet
        )
        == []
    )
    assert repr(eval(sweep.code)) == repr(sweep)


def test_the_command_the_form_and_the_function_sweep_alike(tmp_path, capsys):
    sweep = labkit.sweep(
        "scales", over={"bits": [4, 6], "group_size": [32, 64]}, granularity="group"
    )
    sweep.export("a.png")
    flags = "--set granularity=group --sweep bits=4,6 --sweep group-size=32,64 --out b.png --json"
    assert main(["run", "scales", *flags.split()]) == 0
    points = json.loads(capsys.readouterr().out)["points"]
    assert [point["bits_per_value"] for point in points] == [5, 4.5, 7, 6.5]
    assert main(["run", "a.json", "--out", "c.png"]) == 0
    page = Page(explorer := labkit.explore("scales", granularity="group"))
    usual = {setting["name"]: setting["values"] for setting in page.state["sweep"]["settings"]}
    assert usual["bits"] == ", ".join(map(str, range(2, 17)))
    assert usual["group_size"] == "16, 32, 64, 128, 256"
    page.ask("sweep", over={"bits": "4, 6", "group_size": "32, 64"})
    explorer.export("d.png")
    assert len({(tmp_path / f"{stem}.png").read_bytes() for stem in "abcd"}) == 1
    assert page.percents == [0, 25, 50, 75] and set(map(len, page.state["table"].values())) == {4}
    assert misplaced_words(explorer._session.sheet) == []
    page.ask("sweep", over=None)
    assert explorer.code == "labkit.explore('scales', granularity='group')"


def test_a_sweep_says_what_it_left_out_and_what_had_no_effect():
    small = {"x": torch.randn(4, 32), "weight": torch.randn(16, 32), "chip": "A2"}
    sweep = labkit.sweep("matmul", over={"recipe": ["fp8", "w8a16"], "clip": [0.5, 1]}, **small)
    assert "2 of 4 points are refused" in repr(sweep) and "clip has no effect" in repr(sweep)
    with pytest.raises(labkit.ContractError):
        labkit.sweep("matmul", over={"recipe": ["fp8"]}, **small)


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({}, "one or two settings"),
        (["bits"], "one or two settings"),
        ({"bits": [4], "clip": [1], "seed": [1]}, "one or two settings"),
        ({"bits": []}, "no values"),
        ({"bits": 4}, "no values"),
        ({"x": ["a.npy"]}, "has no 'x'"),
        ({"bits": [4, 99]}, "bits is 99"),
        ({"seed": range(999), "bits": [2, 3]}, "up to 1,000 points"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_runs(over, message):
    with pytest.raises(labkit.LabError, match=message):
        labkit.sweep("error", over=over)


def test_a_report_is_one_offline_file_in_which_names_stay_text(tmp_path):
    name = "<img src=x onerror=alert(1)>.csv"
    (tmp_path / name).write_text("Type,Duration(us)\n<script>,3\n")
    views = [labkit.explore("profile", path=name), labkit.sweep("tiles", over={"m": [64, 128]})]
    page = labkit.report(views, "review.html").read_text()
    assert re.findall(r'<img alt="[^"]*" src="(data:image/png)', page) == ["data:image/png"] * 2
    assert (
        page.count("<img") == 2
        and "<script" not in page
        and "http" not in re.sub(r'src="[^"]*"', "", page)
    )
    for text in ("&lt;script&gt; takes 100%", "measured by the profiler", "<td>top</td>", "torch "):
        assert text in page
    (tmp_path / "mine.html").write_text("<html>mine")
    for views_given, path, message in [
        (views, "mine.html", "written by another program"),
        (views, "review.pdf", "must end in .html"),
        ([], "a.html", "empty"),
        ([torch.ones(1)], "a.html", "got a Tensor"),
    ]:
        with pytest.raises(labkit.LabError, match=message):
            labkit.report(views_given, path)


def test_a_pair_calls_the_pinned_side_a_in_its_panels_settings_and_table():
    explorer = labkit.explore("error", x=X, bits=4)
    explorer.pin()
    explorer.set(clip=0.5, x=[[28, 0.5, 5, 0]])
    sheet = explorer._session.sheet
    assert sheet.settings["clip"] == "1 (A) | 0.5 (B)"
    row = sheet.overview["Measure"].index("SQNR")
    assert [sheet.overview[f"Value, {side}"][row] for side in "AB"] == ["28.1 dB", "6.1 dB"]
    titles = [axes.get_title("left") for axes in Canvas().draw(sheet).axes]
    assert [title[:2] for title in titles] == ["A:", "B:"] * (len(titles) // 2)
