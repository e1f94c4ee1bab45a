import csv
import json
import os
import shutil

import matplotlib
import numpy as np
import pytest
import torch

import labkit
from labkit.cli import main
from labkit.explorer.exports import download_name
from labkit.explorer.view import View
from labkit.studies import study_named
from tests.support.figures import misplaced_words, words_of


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("kind", "start"),
    [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF"), ("html", b"<!DOC")],
)
def test_the_command_the_explorer_and_a_replay_give_the_same_bytes(tmp_path, kind, start):
    with matplotlib.rc_context({"axes.facecolor": "black", "font.size": 30}):
        labkit.explore("scales", bits=4, group_size=32).export(f"a.{kind}")
    assert (
        main(["run", "scales", "--set", "bits=4", "--set", "group_size=32", "--out", f"b.{kind}"])
        == 0
    )
    assert main(["run", "a.json", "--out", f"c.{kind}"]) == 0
    for suffix in (kind, "csv", "json"):
        assert len({(tmp_path / f"{stem}.{suffix}").read_bytes() for stem in "abc"}) == 1
    assert (tmp_path / f"a.{kind}").read_bytes().startswith(start)


def test_a_record_of_tensors_in_memory_replays_after_a_move(tmp_path, capsys):
    explorer = labkit.explore(
        "matmul", x=torch.randn(5, 16).bfloat16(), weight=np.eye(16), smooth=0.5
    )
    explorer.export("here/fig.png", inputs=True)
    shutil.move("here", "there")
    assert main(["run", "there/fig.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["numbers"] == explorer.numbers


def test_a_record_refuses_an_input_that_has_changed(capsys):
    np.arange(6, dtype=np.float16).tofile("x.bin")
    given = ["--set", "x=x.bin", "--set", "x.dtype=fp16", "--set", "x.shape=2x3"]
    assert main(["run", "error", *given, "--out", "fig.png"]) == main(["run", "fig.json"]) == 0
    np.ones(6, dtype=np.float16).tofile("x.bin")
    assert main(["run", "fig.json"]) == 2 and "has changed" in capsys.readouterr().err
    assert main(["run", "fig.json", *given]) == 0


def test_an_export_never_replaces_the_users_own_file(tmp_path):
    (tmp_path / "x.csv").write_text("1,2\n3,4\n")
    assert main(["run", "error", "--set", "x=x.csv", "--out", "x.png"]) == 2
    assert [file.read_text() for file in tmp_path.iterdir()] == ["1,2\n3,4\n"]
    assert [main(["run", "tiles", "--out", "y.png"]) for _ in range(2)] == [0, 0]


def test_names_stay_text_in_figures_and_in_csv(tmp_path):
    (tmp_path / "k.csv").write_text(
        "Type,Duration(us)\n=1+1,3\n$\\frac$ 矩阵,2\n", encoding="utf-8"
    )
    labkit.explore("profile", path="k.csv").export("out.pdf")
    rows = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [row["type"] for row in rows if row["table"] == "operators"] == [
        "'=1+1",
        "$\\frac$ 矩阵",
    ]


@pytest.mark.parametrize(
    "name",
    ["error", "scales", "channels", "matmul", "recipes", "fixpipe", "tiles", "chips", "faults"],
)
def test_figures_state_their_origin_and_data_and_no_words_collide_or_leave_the_page(name):
    sheet = View(study_named(name)).sheet()
    assert "odelled" in words_of(sheet) and sheet.data in words_of(sheet)
    assert misplaced_words(sheet) == []


def test_a_figure_and_its_csv_name_the_settings_that_had_an_effect(tmp_path):
    explorer = labkit.explore("matmul", clip=0.5)
    assert "clip=0.5" in words_of(explorer._session.sheet)
    assert "settings,clip,0.5" in explorer.export("a.png")[1].read_text()
    explorer.set(recipe="w8a16")
    assert "clip=" not in words_of(explorer._session.sheet)


def test_a_record_refuses_a_profile_that_has_changed(tmp_path, capsys):
    (tmp_path / "k.csv").write_text("Type,Duration(us)\nAdd,3\n")
    explorer = labkit.explore("profile", path="k.csv")
    (tmp_path / "k.csv").write_text("Type,Duration(us)\nAdd,4\n")
    explorer.export("fig.png")
    assert main(["run", "fig.json"]) == 2 and "has changed" in capsys.readouterr().err
    assert main(["run", "fig.json", "--set", "path=k.csv"]) == 0


def test_a_file_name_in_another_encoding_exports_and_replays(tmp_path):
    name = os.fsdecode("激活.csv".encode("gbk"))
    (tmp_path / name).write_text("1,2\n3,4\n")
    assert (
        main(["run", "error", "--set", f"x={name}", "--out", "a.svg"])
        == main(["run", "a.json"])
        == 0
    )


def test_a_record_names_a_tensor_by_its_hash_and_replays_when_given_it(tmp_path, capsys):
    x = torch.randn(8, 32)
    written = labkit.explore("error", x=x).export("a.png")
    assert [file.name for file in written] == ["a.png", "a.csv", "a.json"]
    assert main(["run", "a.json"]) == 2 and "--set x=FILE" in capsys.readouterr().err
    np.save("again.npy", x.numpy())
    assert main(["run", "a.json", "--set", "x=again.npy", "--out", "b.png"]) == 0
    assert (tmp_path / "b.png").read_bytes() == (tmp_path / "a.png").read_bytes()


@pytest.mark.parametrize("kind", ["png", "svg", "pdf", "html"])
def test_no_tensor_or_folder_name_is_in_a_default_export(tmp_path, kind):
    marker = b"MARKMARKMARKMARK"  # as float32, four values of about 13 million
    x = torch.cat([torch.frombuffer(bytearray(marker), dtype=torch.float32), torch.ones(60)])
    folder = tmp_path / marker.decode()
    folder.mkdir()
    np.save(folder / "x.npy", np.ones((4, 16), np.float32))
    explorer = labkit.explore("error", x=x.view(4, 16))
    explorer.pin()
    explorer.set(x=folder / "x.npy")
    written = explorer.export(f"out/a.{kind}")
    assert sorted(os.listdir("out")) == sorted(file.name for file in written)
    for file in written:
        assert marker not in file.read_bytes() and bytes(tmp_path) not in file.read_bytes()
    assert any(marker in file.read_bytes() for file in explorer.export("b.png", inputs=True))


def test_a_record_finds_a_file_in_another_folder_after_both_have_moved(tmp_path):
    (tmp_path / "project" / "data").mkdir(parents=True)
    np.save("project/data/x.npy", np.ones((4, 16), np.float32))
    assert main(["run", "error", "--set", "x=project/data/x.npy", "--out", "project/f/a.png"]) == 0
    shutil.move("project", "moved")
    assert main(["run", "moved/f/a.json"]) == 0


def test_an_export_is_no_more_open_than_its_source(tmp_path):
    np.save("x.npy", np.ones((4, 16), np.float32))
    os.chmod("x.npy", 0o600)
    written = labkit.explore("error", x="x.npy").export("a.png")
    written += labkit.explore("error", x=labkit.load("x.npy")).export("b.png", inputs=True)
    assert {file.stat().st_mode & 0o777 for file in written} == {0o600}


def test_figures_of_two_views_under_one_name_each_keep_a_record(tmp_path):
    def bits_in(name):
        return json.loads((tmp_path / name).read_text())["settings"]["bits"]

    labkit.explore("error", bits=4).export("k.png")
    labkit.explore("error", bits=4).export("k.pdf")
    for bits in (5, 6):
        labkit.explore("error", bits=bits).export("k.svg")
    assert (bits_in("k.json"), bits_in("k.svg.json")) == (4, 6)
    for kind in ("png", "pdf"):
        labkit.explore("error", bits=7).export(f"k.{kind}")
    assert (bits_in("k.png.json"), bits_in("k.json"), bits_in("k.svg.json")) == (7, 7, 6)


def test_downloads_of_two_views_have_different_names():
    views = [View(study_named("error"), bits=4, x=torch.full((2, 2), n)) for n in (1.0, 2.0)]
    names = {download_name(view, "png") for view in views}
    assert len(names) == 2 and all(name.startswith("error_bits-4_") for name in names)


def test_a_record_gives_each_side_of_a_pin_its_own_numbers_and_sweep(tmp_path):
    pinned = labkit.sweep("tiles", over={"m": [64, 128]}, n=64)
    labkit.explore("tiles", m=256, n=256, pinned=pinned).export("a.png")
    record = json.loads((tmp_path / "a.json").read_text())
    assert (record["numbers"]["fits"], record["pinned"]["numbers"]["fits"]) == (False, True)
    assert main(["run", "a.json", "--out", "b.png"]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
