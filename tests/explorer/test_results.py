"""What all results share: they are explored, saved, reopened and reported alike."""

from dataclasses import replace

import pytest
from ipywidgets.widgets.widget import _instances

import labkit
from labkit.cli import main
from labkit.explorer.exports import export
from labkit.explorer.result import Listing
from labkit.explorer.view import View
from labkit.explorer.widgets.explorer import Explorer
from labkit.studies import study_named
from tests.support.page import Page
from tests.support.studies import STORED

SAMPLES = ["survey-v4", "tuning-v2", "audit-v1", "evaluation-v1", "comparison-v1"]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_result_is_saved_reopened_and_reported_as_it_is(name, tmp_path):
    result = labkit.open_result(STORED / f"{name}.json")
    (file,) = result.save(tmp_path / "result.json")
    again = labkit.open_result(file)
    assert type(again) is type(result) and repr(again) == repr(result)
    widgets = set(_instances)
    page = labkit.report(again, tmp_path / "report.html").read_text()
    assert page.count("<section>") == 1 and set(_instances) <= widgets


@pytest.mark.parametrize(
    ("file", "words"),
    [("case-v1/case.json", "none of these results"), ("record-v1/figure.json", "labkit run")],
)
def test_another_file_is_refused(file, words):
    with pytest.raises(labkit.LabError, match=words):
        labkit.open_result(STORED / file)


def test_a_private_listing_is_on_screen_and_exported_only_when_asked(tmp_path):
    study = study_named("audit")
    listings = (Listing("Passage", {"Token": ["<b>my secret"]}, marked=(0,), private=True),)
    quoting = replace(study, run=lambda *given: replace(study.run(*given), listings=listings))
    explorer = Explorer(View(quoting, audit=STORED / "audit-v1.json"), None)
    page = Page(explorer)
    assert "my secret" in str(page.channel.private) and "my secret" not in str(page.state)
    assert b"my secret" not in page.download_one("html")
    assert "my secret" not in labkit.report(explorer, tmp_path / "shared.html").read_text()
    own = labkit.report(explorer, tmp_path / "own.html", inputs=True)
    assert '<tr class="marked"><td>&lt;b&gt;my secret' in own.read_text()
    assert own.stat().st_mode & 0o077 == 0


def test_a_figure_and_a_saved_result_of_one_name_leave_each_other_alone(tmp_path):
    result = labkit.open_result(STORED / "audit-v1.json")
    (saved,) = result.save(tmp_path / "first.json")
    before = saved.read_bytes()
    written = export(View(study_named("audit"), audit=result), tmp_path / "first.svg")
    assert saved.read_bytes() == before and written[-1].name == "first.svg.json"
    for file, words in zip(written, ["end in .json", "end in .json", "record of"], strict=True):
        with pytest.raises(labkit.LabError, match=words):
            result.save(file)


@pytest.mark.parametrize(
    "words", ["evaluate absent --out file/a.svg", "tune ./absent --max-kl 1 --out file/a.yaml"]
)
def test_a_place_that_cannot_be_written_is_refused_first(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert main(words.split()) == 2 and "Cannot write in" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["survey-v4", "tuning-v2", "comparison-v1"])
def test_a_result_from_a_private_record_is_saved_as_privately(name, tmp_path):
    view = labkit.open_result(STORED / f"{name}.json").explore()
    *_, record = view.export(tmp_path / "figure.html", inputs=True)
    (file,) = labkit.open_result(record).save(tmp_path / "again.json")
    assert file.stat().st_mode & 0o077 == 0
