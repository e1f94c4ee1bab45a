"""Your own files."""

import gc
import json
import stat

import numpy as np
import pytest
import torch

import labkit
from labkit.cli import main
from labkit.files.samples import LAYERS
from tests.support.page import Page


def test_a_slot_takes_a_path_and_its_options(tmp_path):
    path = tmp_path / "<b>激活 $1$.npz"
    np.savez(path, a=np.ones((2, 3)), b=np.ones((4, 5), np.int8))
    page = Page(explorer := labkit.explore("error"))
    page.load("x", path=f'"{path}"')
    assert "a, b" in page.errors["slot:x"]
    page.load("x", name="b")
    assert page.holds["x"] == "<b>激活 $1$.npz b (int8 4x5)" and not page.errors
    assert page.session.sheet.data.endswith("(int8 4x5)")
    page.press("transpose", "x")
    assert eval(explorer.code).numbers["rows"] == 5
    explorer.export(tmp_path / "a.png")
    assert main(["run", str(tmp_path / "a.json"), "--out", str(tmp_path / "b.png")]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    page.press("upload", "x", file="huge.pt", size=2**40, start=0, buffers=[b"0"])
    assert "upload limit" in page.errors["slot:x"]


def test_a_failed_load_stays_until_it_is_dismissed_and_the_last_figure_is_saved(tmp_path):
    np.save(good := tmp_path / "good.npy", np.ones((2, 3)))
    page = Page(labkit.explore("error", x=good))
    page.load("x", path=tmp_path / "absent.npy")
    page.move("bits", 4)
    assert "absent.npy" in page.errors["slot:x"] and not page.state["current"]
    assert page.channel.picture and "last good figure" in page.state["saved"]["text"]
    page.ask("dismiss", "slot:x")
    assert page.state["current"] and not page.errors and page.fields("x")["path"] == str(good)
    assert "last good" not in page.state["saved"]["text"]


def test_the_fields_follow_an_input_that_python_gives(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((2, 3)))
    page = Page(explorer := labkit.explore("error"))
    page.load("x", path=tmp_path / "a.npy", shape="3x2")
    explorer.set(x=torch.ones(4, 4))
    assert set(page.fields("x").values()) == {""} and page.holds["x"] == "your x (float32 4x4)"


def test_a_doubtful_table_is_refused_until_its_header_is_settled():
    page = Page(labkit.explore("error"))
    page.upload("x", "x.csv", b"0,1,2,3\n-7,99,5,-128\n")
    assert "header=" in page.errors["slot:x"]
    page.load("x", header="False")
    assert page.holds["x"] == "x.csv (int64 2x4)" and not page.errors


def test_what_was_left_out_of_a_file_is_shown():
    page = Page(labkit.explore("error"))
    with pytest.warns(labkit.LabWarning):
        page.upload("x", "x.csv", b"q,1,2\nk,3,4\n")
    assert "column 1" in page.channel.private["slots"]["x"]["doubts"][0]


def test_x_then_a_transposed_weight_and_the_code_line_opens_that_data_or_none():
    page = Page(explorer := labkit.explore("matmul"))
    page.upload("x", "a.npy", np.ones((2, 32)))
    assert not page.errors
    page.upload("weight", "a.npy", np.ones((32, 16)))
    assert "Transpose" in page.errors["slot:weight"] and "2x32" in page.holds["x"]
    page.press("transpose", "weight")
    code, others = explorer.code, {"labkit": labkit, "x": torch.ones(9, 8)}
    again = eval(code, others)
    assert (again.numbers["tokens"], again.numbers["channels"]) == (2, 16)
    del page
    explorer.close(), again.close(), gc.collect()
    with pytest.raises(labkit.LabError, match="Pass the tensor or its file"):
        eval(code, others)


def test_a_raw_files_dtype_and_shape_reach_no_file_that_has_its_own():
    page = Page(explorer := labkit.explore("compare"))
    page.upload("observed", "y.bin", np.full(8, 1000, "f2").tobytes(), dtype="fp16", shape="2x4")
    page.upload("golden", "g.npy", np.full((2, 4), 1000.2, np.float32))
    assert "(float32 2x4)" in page.holds["golden"] and explorer.numbers["rules_failed"] > 0
    page.upload("observed", "y.npy", np.ones((2, 4), np.float32))
    assert "(float32 2x4)" in page.holds["observed"]


def test_an_upload_is_private_and_goes_with_its_explorer(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    explorer = labkit.explore("error")
    Page(explorer).upload("x", "a.npy", np.ones((2, 2)))
    (file,) = tmp_path.rglob("a.npy")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    explorer.close()
    assert not file.exists()


def test_reset_brings_back_a_cleared_tensor():
    explorer = labkit.explore("error", x=torch.ones(3, 2))
    Page(explorer).press("clear", "x")
    assert explorer.code == "labkit.explore('error')"
    explorer.reset()
    assert explorer.numbers["rows"] == 3


def test_a_download_brings_an_upload_only_when_asked_and_then_replays_it(tmp_path, capsys):
    page = Page(explorer := labkit.explore("profile"))
    page.upload("path", "k.csv", b"Type,Duration(us)\nAdd,3\n")
    assert len(page.download("json")) == 1
    for name, data in page.download("json", inputs=True).items():
        (tmp_path / name).write_bytes(data)
    page.upload("path", "k.csv", b"Type,Duration(us)\nAdd,4\n")
    assert explorer.numbers["total_us"] == 4
    assert main(["run", str(*tmp_path.glob("*.json")), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["numbers"]["total_us"] == 3


def test_another_checkpoint_starts_with_its_own_layer_and_dtype(tmp_path):
    first = labkit.example_checkpoint(tmp_path / "first")
    second = labkit.example_checkpoint(tmp_path / "second", "float16")
    for file in second.glob("quant_model_*"):
        file.write_bytes(file.read_bytes().replace(b"layers.15", b"layers.16"))
    layer = LAYERS["outlier-channels"]
    explorer = labkit.explore("checkpoint", folder=first, layer=layer, dtype="bfloat16")
    explorer.set(folder=second)
    assert explorer.settings == {"layer": "", "dtype": "config", "chip": "auto"}
    assert "served in float16" in repr(explorer)
    assert layer not in Page(explorer).controls["layer"]["entries"]
