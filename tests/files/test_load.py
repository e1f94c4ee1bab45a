"""Every format that labkit.load reads, and what it says about a bad file."""

import argparse
import collections
import gzip
import json
import os
import pickle
import random
import sys
import types
import warnings
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import labkit
from labkit.files.loading import open_shelf
from labkit.files.readers import safetensors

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
    "protocol 4": lambda path: torch.save({"a": X}, path, pickle_protocol=4),
    "sparse": lambda path: torch.save(X.to_sparse(), path),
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
        ((2**60).to_bytes(8, "little") + b'{"weight":{}}', "header too large"),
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


def test_a_six_bit_tensor_is_named_and_does_not_spoil_its_file(tmp_path):
    entries = {
        "narrow": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]},
        "x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [3, 27]},
    }
    header, path = json.dumps(entries).encode(), tmp_path / "x.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(3) + X.numpy().tobytes())
    assert labkit.load(path, "x").equal(X)
    with pytest.raises(labkit.LabError, match=r"6-bit floats.*another tensor"):
        labkit.load(path, "narrow")


@pytest.mark.parametrize("kind", WRITERS)
def test_no_reader_follows_torchs_defaults(tmp_path, kind):
    WRITERS[kind](tmp_path / "x")
    expected = labkit.load(tmp_path / "x")
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            found = [get() for get in open_shelf(tmp_path / "x").values()]
    finally:
        torch.set_default_dtype(torch.float32)
    assert [(each.dtype, each.tolist()) for each in found] == [(expected.dtype, X.tolist())]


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


class Settings(dict):
    def __setstate__(self, state):
        raise AssertionError("code from the file ran")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint_gives_its_tensors(tmp_path, protocol, is_zip):
    settings = Settings(rate=0.1)
    settings.itself = settings
    content = {
        "args": argparse.Namespace(folder=tmp_path, mean=X + 1),
        "best": np.float64(0.5),
        "random": np.random.RandomState(0).get_state(),
        "losses": collections.deque([1.0, 2.0]),
        "settings": settings,
        "state": collections.defaultdict(dict, w=X),
    }
    path = tmp_path / "x.pt"
    torch.save(content, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    with pytest.raises(labkit.LabError, match=r"one of: args\.mean, state\.w\.$"):
        labkit.load(path)
    assert labkit.load(path, "state.w").equal(X) and labkit.load(path, "args.mean").equal(X + 1)


def test_no_key_hides_another(tmp_path):
    shared = {"w": X}
    content = {"a.b": X, "a": {"b": -X}, "model": shared, "ema": shared}
    content["loop"] = content
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(labkit.LabError, match=r"\['a'\]\['b'\]"):
        labkit.load(tmp_path / "x.pt", "a.b")
    for name, expected in {"['a.b']": X, "['a']['b']": -X, "model.w": X, "ema.w": X}.items():
        assert labkit.load(tmp_path / "x.pt", name).equal(expected)


def archive(member):
    def write(path):
        with zipfile.ZipFile(path, "w") as file:
            file.writestr(member, "1,2")

    return write


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        (b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
        (b"\x89HDF\r\n\x1a\n" + bytes(8), "HDF5"),
        (b"PAR1\x15\x04\x15\x20", "Parquet"),
        (b"MATLAB 5.0 MAT-file, Platform: posix", "MATLAB"),
        (b"IMOD\0\1\0\0", "Ascend model"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel"),
        (gzip.compress(b"1,2\n", mtime=0), "gzip"),
        (pickle.dumps({"a": [1.0]}, protocol=4), "plain pickle"),
        (archive("xl/workbook.xml"), "Excel"),
        (archive("x.csv"), "zip archive"),
        (
            lambda path: torch.jit.CompilationUnit("def f(x): return x\n").f.save(str(path)),
            "TorchScript",
        ),
    ],
)
def test_other_formats_are_named(tmp_path, content, kind):
    path = tmp_path / "x.bin"
    content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(labkit.LabError, match=kind):
        labkit.load(path, dtype="uint8", shape=-1)


def test_an_index_opens_a_shard_once_and_sees_it_rewritten(tmp_path, monkeypatch):
    save_file({"a": X, "b": -X}, tmp_path / "m.safetensors")
    index = tmp_path / "m.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys("ab", "m.safetensors")}))
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(
        safetensors, "safe_open", lambda *a, **k: opened.append(a) or safe_open(*a, **k)
    )
    shelf = safetensors.read_folder(tmp_path)
    assert shelf["a"]().equal(X) and shelf["b"]().equal(-X) and len(opened) == 1
    save_file({"a": 2 * X}, tmp_path / "m.safetensors")
    os.utime(tmp_path / "m.safetensors", (1, 1))
    assert shelf["a"]().equal(2 * X)
    index.write_text(json.dumps({"weight_map": {"a": 3}}))
    with pytest.raises(labkit.LabError, match=r"weight_map\.a"):
        labkit.load(tmp_path)


def test_a_mutated_file_gives_a_tensor_or_a_lab_error(tmp_path):
    rng, path, seeds = random.Random(0), tmp_path / "x.bin", []
    for write in WRITERS.values():
        write(path)
        seeds.append(path.read_bytes())
    seeds += [b"$Version=1\ndtype=2\ndims=0,3\ndata=x.bin\n$End=1\n"] * 3
    pieces = [b"", b"\0", b"\xff", b"\n", b"-", b",", b"=", b"0", b"9" * 20, b"a" * 300]
    options = [{}, {}, {"dtype": "int4", "shape": -1}, {"dtype": "fp16"}, {"shape": "3x2"}]
    outcomes = set()
    for _ in range(400):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.choice([*pieces, rng.randbytes(1)])
        path.write_bytes(data)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                outcomes.add(type(labkit.load(path, **rng.choice(options))))
        except labkit.LabError as error:
            outcomes.add(type(error))
    assert outcomes == {torch.Tensor, labkit.LabError}
