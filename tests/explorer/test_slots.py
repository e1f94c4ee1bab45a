"""Your own files."""

import gc
import io
import json

import numpy as np
import pytest
import torch

import labkit
from labkit.cli import main
from labkit.data.samples import LAYERS


def upload(slot, name, data):
    if isinstance(data, np.ndarray):
        np.save(stream := io.BytesIO(), data)
        data = stream.getvalue()
    for start, piece in ((0, data[:8]), (8, data[8:])):
        slot.upload._receive(None, {"name": name, "size": len(data), "start": start}, [piece])


def status(explorer):
    return explorer._display.status.value


def test_a_slot_takes_a_path_and_names_stay_text(tmp_path):
    path = tmp_path / "<b>激活 $1$.npz"
    np.savez(path, a=np.ones((2, 3)), b=np.ones((4, 5), np.int8))
    explorer = labkit.explore("error")
    slot = explorer._slots.by_name["x"]
    slot.path.value = f'"{path}"'
    slot.load.click()
    assert "&lt;b&gt;" in status(explorer) and "a, b" in status(explorer)
    slot.options["name"].value = "b"
    slot.load.click()
    assert "&lt;b&gt;激活 $1$.npz b (int8 4x5)" in slot.holds.value
    assert explorer._display.sheet.data.endswith("(int8 4x5)")
    slot.transpose.click()
    assert eval(explorer.code).numbers["rows"] == 5 and "<b>" not in explorer._display.code.value
    explorer.export(tmp_path / "a.png")
    assert main(["run", str(tmp_path / "a.json"), "--out", str(tmp_path / "b.png")]) == 0
    assert (tmp_path / "a.png").read_bytes() == (tmp_path / "b.png").read_bytes()
    slot.upload._receive(None, {"name": "huge.pt", "size": 2**40, "start": 0}, [b"0"])
    assert "upload limit" in status(explorer)


def test_x_then_a_transposed_weight_and_the_code_line_opens_that_data_or_none():
    explorer = labkit.explore("matmul")
    slots = explorer._slots.by_name
    upload(slots["x"], "a.npy", np.ones((2, 32)))
    assert "needs weight too" in status(explorer) and "labkit-error" not in status(explorer)
    upload(slots["weight"], "a.npy", np.ones((32, 16)))
    assert "Transpose" in status(explorer) and "2x32" in slots["x"].holds.value
    slots["weight"].transpose.click()
    code, others = (
        explorer.code,
        {"labkit": labkit, "x": torch.ones(9, 8), "weight": torch.ones(9, 8)},
    )
    again = eval(code, others)
    assert (again.numbers["tokens"], again.numbers["channels"]) == (2, 16)
    explorer.close(), again.close(), gc.collect()
    with pytest.raises(labkit.LabError, match="Pass the tensor or its file"):
        eval(code, others)


def test_one_files_dtype_and_shape_reach_no_other_file():
    explorer = labkit.explore("compare")
    observed, golden = (explorer._slots.by_name[name] for name in ("observed", "golden"))
    observed.options["dtype"].value, observed.options["shape"].value = "fp16", "2x4"
    upload(observed, "y.bin", np.full(8, 1000, np.float16).tobytes())
    upload(golden, "g.npy", np.full((2, 4), 1000.2, np.float32))
    assert "(float32 2x4)" in golden.holds.value and explorer.numbers["rules_failed"] > 0
    upload(observed, "y.npy", np.ones((2, 4), np.float32))
    assert "(float32 2x4)" in observed.holds.value


def test_reset_brings_back_a_cleared_tensor():
    explorer = labkit.explore("error", x=torch.ones(3, 2))
    explorer._slots.by_name["x"].clear.click()
    assert explorer.code == "labkit.explore('error')"
    explorer.reset()
    assert explorer.numbers["rows"] == 3


def test_the_record_of_an_upload_replays_that_upload(tmp_path, capsys):
    explorer = labkit.explore("profile")
    slot = explorer._slots.by_name["path"]
    upload(slot, "k.csv", b"Type,Duration(us)\nAdd,3\n")
    for name, data in explorer._files("json").items():
        (tmp_path / name).write_bytes(data)
    upload(slot, "k.csv", b"Type,Duration(us)\nAdd,4\n")
    assert explorer.numbers["total_us"] == 4
    assert main(["run", str(tmp_path / "profile.json"), "--json"]) == 0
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
    assert layer not in dict(explorer._controls.by_name["layer"].options)
