"""Every format that labkit.load reads, and what it says about a bad file."""

import json
import os
import pickle
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import labkit

X = torch.tensor([[1.5, -2.0, 0.25], [1000.0, 5.0, -0.125]])


def atb(path, tensor, dims="2,3", number=0):
    header = f"$Version=1.0\n$Object.Count=1\ndtype={number}\nformat=2\ndims={dims}\n$End=1\n"
    path.write_bytes(header.encode() + tensor.numpy().tobytes())


def written(save, *args, **options):
    def write(path):
        with path.open("wb") as file:
            save(file, *args, **options)

    return write


WRITERS = {
    "safetensors": lambda path: save_file({"权重": X}, path),
    "torch": lambda path: torch.save(X, path),
    "legacy torch": lambda path: torch.save({"a": X}, path, _use_new_zipfile_serialization=False),
    "parameter": lambda path: torch.save({"m": {"w": torch.nn.Parameter(X)}, "step": 3}, path),
    "npy": written(np.save, X.numpy()),
    "big-endian Fortran npy": written(np.save, np.asfortranarray(X.numpy().astype(">f4"))),
    "npz": written(np.savez_compressed, x=X.numpy()),
    "atb": lambda path: atb(path, X),
    "savetxt": written(np.savetxt, X.numpy(), header="activations"),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", ["张量 1.bin", "misleading.npy"])
def test_formats_are_told_by_content(tmp_path, kind, name):
    WRITERS[kind](tmp_path / name)
    assert labkit.load(tmp_path / name).tolist() == X.tolist()


@pytest.mark.parametrize("kind", [kind for kind in WRITERS if kind != "savetxt"])
@pytest.mark.parametrize("kept", [0.5, 0.97])
def test_truncated_files_are_named_as_such(tmp_path, kind, kept):
    path = tmp_path / "cut.pt"
    WRITERS[kind](path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(labkit.LabError, match="truncated"):
        labkit.load(path)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("1.5,-2,0.25\r\n1000,5,-0.125\r\n", "utf-8-sig"),
        ("1,5;-2;0,25\n1.000,0;5;-0,125\n", "utf-8"),
        ("1.5\t-2\t0.25\n\n1E+03\t5\t−0.125\n", "utf-16"),
        ("激活值,,\n甲,乙,丙\n1.5,-2,0.25\n1000,5,-0.125\n,,\n", "gbk"),
        ("a,b,c,note\n1.5,2-,0.25,checked\n1000,5,0.125-,\n", "utf-8"),
        (",0,1,2\n0,1.5,-2.0,0.25\n1,1000.0,5.0,-0.125\n", "utf-8"),
        ('sep=,\n"1.5","(2)","0.25",\n"1,000.00","5","-0.125",\n', "utf-8"),
    ],
)
def test_tables_as_spreadsheets_and_pandas_save_them(tmp_path, text, encoding):
    (tmp_path / "x.csv").write_bytes(text.encode(encoding))
    assert labkit.load(tmp_path / "x.csv").tolist() == X.tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"1,2\n3,x\n", "line 2, column 2"),
        (b"#DIV/0!,2\n3,4\n5,6\n", "line 1, column 1"),
        (b"a,b,c\n1,2,\n3,4,\n", "line 2, column 3 is empty"),
        (b"1,2\n3\n", "line 2, column 2 is empty"),
        (b"1,234;2\n3;4\n", "decimals or thousands"),
        (bytes(range(24)), "give dtype and shape"),
        ((2**60).to_bytes(8, "little") + b'{"weight":{}}', "claims a header"),
        (b"dims=999999,999999,999999\ndtype=0\n$End=1\n", "limit is 16 GiB"),
    ],
)
def test_bad_files_name_their_cause(tmp_path, content, message):
    (tmp_path / "bad.bin").write_bytes(content)
    with pytest.raises(labkit.LabError, match=message):
        labkit.load(tmp_path / "bad.bin")


def test_an_absurd_npy_header_is_refused_before_any_allocation(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**9)}
    written(np.lib.format.write_array_header_1_0, header)(tmp_path / "x.npy")
    with pytest.raises(labkit.LabError, match="limit is 16 GiB"):
        labkit.load(tmp_path / "x.npy")


def test_raw_bytes_need_the_right_count(tmp_path):
    X.half().numpy().tofile(tmp_path / "x.bin")
    assert labkit.load(tmp_path / "x.bin", dtype="fp16", shape="-1x3").equal(X.half())
    with pytest.raises(labkit.LabError, match=r"12 bytes.*needs 24"):
        labkit.load(tmp_path / "x.bin", dtype=torch.float32, shape=(2, 3))


def test_bfloat16_survives_numpy(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy().astype(ml_dtypes.bfloat16))
    assert labkit.load(tmp_path / "x.npy", dtype="bfloat16").equal(X.bfloat16())


def test_several_tensors_are_listed_and_chosen_by_their_path(tmp_path):
    torch.save({"model": {"a": X, "层": [X * 2]}}, tmp_path / "x.pth")
    with pytest.raises(labkit.LabError, match=r"model\.a, model\.层\.0"):
        labkit.load(tmp_path / "x.pth")
    assert labkit.load(tmp_path / "x.pth", "model.层.0").equal(X * 2)


def test_only_the_shard_that_is_needed_is_read(tmp_path):
    save_file({"a": X}, tmp_path / "m-1.safetensors")
    index = {"weight_map": {"a": "m-1.safetensors", "b": "m-2.safetensors"}}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    assert labkit.load(tmp_path, "a").equal(X)
    with pytest.raises(labkit.LabError, match=r"m-2\.safetensors is missing"):
        labkit.load(tmp_path, "b")


def test_a_tensor_saved_on_an_npu_loads_without_torch_npu(tmp_path, monkeypatch):
    def _rebuild_npu_tensor(*_):
        raise AssertionError("labkit has its own")

    class OnDevice:
        def __reduce__(self):
            return _rebuild_npu_tensor, (X._typed_storage(), 0, (2, 3), (3, 1), False, {}, None, 2)

    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = (
        "torch_npu.utils.storage",
        "_rebuild_npu_tensor",
    )
    with monkeypatch.context() as saving:
        for name in ("torch_npu", "torch_npu.utils", "torch_npu.utils.storage"):
            saving.setitem(
                sys.modules, name, types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor)
            )
        saving.setattr(torch.serialization, "location_tag", lambda _: "npu:0")
        torch.save({"old": OnDevice(), "new": X}, tmp_path / "x.pt")
    assert all(labkit.load(tmp_path / "x.pt", name).equal(X) for name in ("old", "new"))


@pytest.mark.parametrize(
    "save", [torch.save, pickle.dump, lambda item, file: np.save(file, np.array([item]))]
)
def test_no_code_in_a_file_is_run(tmp_path, save):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with (tmp_path / "x.pt").open("wb") as file:
        save(MakesAFolder(), file)
    with pytest.raises(labkit.LabError, match=r"Python object|could run code|more than tensors"):
        labkit.load(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "dtype", [torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.half]
)
def test_a_saved_view_keeps_its_dtype_and_values(tmp_path, dtype):
    torch.save(torch.arange(-3, 3).to(dtype).view(3, 2)[1:].T, tmp_path / "x.pt")
    found = labkit.load(tmp_path / "x.pt")
    assert (found.dtype, found.tolist()) == (dtype, [[-1, 1], [0, 2]])
