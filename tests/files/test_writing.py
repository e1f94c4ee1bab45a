"""Writes are all or nothing, and never replace a user's own file."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import matplotlib.image
import pytest
import torch

import labkit
from labkit.extras.models.survey_result import as_survey
from labkit.files.writing import SEAL, write_files
from tests.support.needs import ROOT

STORED = ROOT / "tests" / "stored"


def contents(folder):
    return {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir()}


@contextmanager
def full_disk(room):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        with pytest.raises(labkit.LabError, match="Nothing was changed"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_disk_that_fills_after_the_figure_leaves_the_old_export(tmp_path):
    labkit.explore("error", bits=4).export(tmp_path / "a.png")
    old, new = contents(tmp_path), labkit.explore("error", x=torch.rand(512, 1024))
    with full_disk(2**20):  # the figure fits, and the copy of x does not
        new.export(tmp_path / "a.png", inputs=True)
    assert contents(tmp_path) == old


def test_a_case_that_did_not_fit_does_not_block_the_retry(tmp_path):
    x = torch.rand(64, 16384).half()
    found = labkit.diagnose("npu_dynamic_quant", (x,), {}, labkit.backend().npu_dynamic_quant(x))
    with full_disk(2**14):
        found.save(tmp_path / "new" / "case")
    assert contents(tmp_path) == {}
    assert (found.save(tmp_path / "new" / "case") / "case.json").is_file()


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_an_interrupt_between_renames_puts_the_old_set_back(tmp_path, monkeypatch, renames):
    write_files({tmp_path / "a": b"old", tmp_path / "c": SEAL.encode()})
    old = contents(tmp_path)
    done, replace = [], Path.replace

    def interrupted(source, target):
        done.append(replace(source, target))
        if len(done) == renames:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_files({tmp_path / name: b"new" for name in "abc"})
    assert contents(tmp_path) == old


def test_writers_at_once_leave_the_set_of_one_of_them(tmp_path):
    def write(number):
        write_files({tmp_path / str(n): f"{number}{SEAL}".encode() for n in range(12)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(8)))
    assert len(contents(tmp_path)) == 12
    assert len({data[0] for data in contents(tmp_path).values()}) == 1


@pytest.mark.parametrize("kind", ["png", "svg", "pdf", "html"])
def test_an_export_replaces_an_earlier_one(tmp_path, kind):
    for count in (1, 2):
        view = labkit.explore("survey", survey=STORED / "survey-v3.json", exclude=count)
        view.export(tmp_path / f"a.{kind}")
    assert json.loads((tmp_path / "a.json").read_bytes())["settings"]["exclude"] == 2


@pytest.mark.parametrize("name", ["a.png", "a.csv", "a.json", "a.yaml"])
def test_a_users_own_file_stops_the_whole_export(tmp_path, name):
    (tmp_path / name).write_text("exclude:\n  - mine\n")
    if name == "a.png":
        matplotlib.image.imsave(tmp_path / name, [[0, 1]])
    mine = contents(tmp_path)
    with pytest.raises(labkit.LabError, match=f"{name} exists"):
        labkit.explore("survey", survey=STORED / "survey-v3.json").export(tmp_path / "a.png")
    assert contents(tmp_path) == mine


@pytest.mark.parametrize("name", ["a.svg", "a.csv", "a.json", "a.yaml"])
def test_an_export_that_was_edited_is_never_lost(tmp_path, name):
    view = labkit.explore("survey", survey=STORED / "survey-v3.json", exclude=1)
    view.export(tmp_path / "a.svg")
    with (tmp_path / name).open("a") as file:
        file.write("\n")
    edited = contents(tmp_path)
    view.set(exclude=2)
    with pytest.raises(labkit.LabError, match="exists"):
        view.export(tmp_path / "a.svg")
    assert contents(tmp_path) == edited


def test_a_report_replaces_an_earlier_one_unless_that_was_edited(tmp_path):
    for bits in (4, 5):
        page = labkit.report([labkit.explore("error", bits=bits)], tmp_path / "a.html")
    page.write_text(page.read_text().replace("labkit report", "My report"))
    with pytest.raises(labkit.LabError, match="exists"):
        labkit.report([labkit.explore("error")], page)


def test_a_users_figure_beside_a_first_version_record_stays(tmp_path):
    shutil.copy(STORED / "record-v1" / "figure.json", tmp_path / "a.json")
    matplotlib.image.imsave(tmp_path / "a.png", [[0, 1]])
    old = contents(tmp_path)
    with pytest.raises(labkit.LabError, match=r"a\.png exists"):
        labkit.explore("tiles").export(tmp_path / "a.png")
    assert contents(tmp_path) == old


def test_a_survey_is_saved_at_home_and_only_over_a_survey(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    survey = as_survey(STORED / "survey-v3.json")
    as_survey(STORED / "survey-v1.json").save("~/s.json")
    survey.save("~/s.json")
    assert as_survey(tmp_path / "s.json").ranking == survey.ranking
    shutil.copy(STORED / "survey-record-v1.json", tmp_path / "s.json")  # it holds a survey
    with pytest.raises(labkit.LabError, match=r"s\.json is the record of a figure"):
        survey.save("~/s.json")
