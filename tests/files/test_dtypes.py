"""Every dtype by name, conversions, and tensors that are not plain."""

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import labkit
from labkit.files.readers.binary import read_bytes

HAS_FLOAT4 = hasattr(torch, "float4_e2m1fn_x2")  # from torch 2.8
BYTES = bytes([0x21, 0xF8, 0x07, 0x80])
NIBBLES = [1, 2, 8, 15, 7, 0, 0, 8]  # the low one first
SIGNED = [1, 2, -8, -1, 7, 0, 0, -8]
CODES = [
    ("qint8", torch.int8, [33, -8, 7, -128]),
    (torch.quint8, torch.uint8, [33, 248, 7, 128]),
    ("qint32", torch.int32, [0x8007F821 - 2**32]),
    (torch.int4, torch.int8, SIGNED),
    *[
        (name, torch.uint8, NIBBLES)
        for name in ("uint4", "quint4x2", "fp4", "e2m1", "e1m2", "float4_e2m1fn_x2")
    ],
]
W = torch.randn(32, 128, generator=torch.Generator().manual_seed(0))


def saved(folder, array):
    np.save(folder / "x.npy", array)
    return folder / "x.npy"


@pytest.mark.parametrize(("name", "dtype", "codes"), CODES)
def test_narrow_types_give_their_codes(tmp_path, name, dtype, codes):
    (tmp_path / "x.bin").write_bytes(BYTES)
    for found in (
        labkit.load(tmp_path / "x.bin", dtype=name, shape=len(codes)),
        labkit.load(tmp_path / "x.bin", dtype=name, shape=-1),
        labkit.load(saved(tmp_path, torch.tensor(codes, dtype=dtype).numpy()), dtype=name),
    ):
        assert (found.dtype, found.tolist()) == (dtype, codes)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_name_in_torch_is_read_or_refused(tmp_path):
    (tmp_path / "x.bin").write_bytes(bytes(16))
    refused = set()
    for dtype in {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}:
        assert read_bytes(tmp_path / "x.bin", 0, dtype, (-1,)).nbytes == 16  # as a case does
        try:
            raw = labkit.load(tmp_path / "x.bin", dtype=dtype, shape=-1)
            converted = labkit.load(saved(tmp_path, np.ones(2)), dtype=dtype)
            assert len(raw.tolist()) > 0 and converted.tolist() in ([1, 1], [2, 2], [4, 4])
        except labkit.LabError:
            refused.add(str(dtype).removeprefix("torch."))
    odd = {f"{kind}{bits}" for kind in ("int", "uint") for bits in (1, 2, 3, 5, 6, 7)}
    assert {name for name in refused if not name.startswith("bits")} == odd | {"quint2x4"}


def test_packed_codes_in_other_formats(tmp_path):
    words = saved(tmp_path, np.frombuffer(BYTES, np.int32))
    assert labkit.load(words, dtype="int4", shape=8).tolist() == SIGNED
    with pytest.raises(labkit.LabError, match="unpacked shape"):
        labkit.load(words, dtype="int4")


@pytest.mark.skipif(not HAS_FLOAT4, reason="this torch has no float4")
def test_torchs_own_packed_floats(tmp_path):
    pairs = torch.tensor(list(BYTES), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"w": pairs}, tmp_path / "w")
    assert labkit.load(tmp_path / "w", dtype="fp4").tolist() == NIBBLES
    assert labkit.load(tmp_path / "w", dtype="fp32").tolist() == [0.5, 1, 0, -6, 6, 0, 0, 0]


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_tensor_gives_its_values_or_its_codes(tmp_path):
    torch.save(
        torch.quantize_per_tensor(torch.tensor([1.0, -2]), 0.5, 0, torch.qint8), tmp_path / "x"
    )
    assert labkit.load(tmp_path / "x").tolist() == [1, -2]
    assert labkit.load(tmp_path / "x", dtype="qint8").tolist() == [2, -4]


@pytest.mark.parametrize(
    ("kind", "dtype", "expected"),
    [
        (ml_dtypes.float8_e5m2, None, [1, -2, 6]),
        (ml_dtypes.float8_e4m3fn, "e4m3", [1, -2, 6]),
        (ml_dtypes.int4, "int4", [1, -2, 6]),
        (ml_dtypes.float4_e2m1fn, "fp4", [0b0010, 0b1100, 0b0111]),
        (np.float32, "fp4", [0b0010, 0b1100, 0b0111]),
    ],
)
def test_narrow_arrays_survive_numpy(tmp_path, kind, dtype, expected):
    path = saved(tmp_path, np.array([1, -2, 6]).astype(kind))
    assert labkit.load(path, dtype=dtype).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "kept", "lost"),
    [
        ("fp16", 65519, 1e5),
        ("fp32", np.inf, 1e39),
        ("e4m3", 460, 470),
        ("e4m3", np.nan, np.inf),
        ("float8_e4m3fnuz", np.nan, np.inf),  # cast to NaN, as E4M3 is by torch 2.7
        ("float8_e8m0fnu", 2, -2),
        ("fp4", -6, 8),
        ("int4", -8, 8),
        ("qint8", 127, 0.5),
        ("fp32", 1, 1j),
    ],
)
def test_a_conversion_loses_nothing_unsaid(tmp_path, dtype, kept, lost):
    assert labkit.load(saved(tmp_path, [float(kept)]), dtype=dtype).shape == (1,)
    with pytest.raises(labkit.LabError, match="Leave dtype out"):
        labkit.load(saved(tmp_path, [kept, lost * 1.0]), dtype=dtype)


def test_prepare_takes_fp8_and_sparse_weights():
    narrow = W.to(torch.float8_e4m3fn)
    expected = labkit.prepare(narrow.float())(W)
    assert labkit.prepare(narrow)(W).equal(expected)
    assert labkit.prepare(narrow.float().to_sparse())(W).equal(expected)


@pytest.mark.filterwarnings("ignore:.*nested")
def test_prepare_refuses_tensors_without_plain_values():
    weights = {
        "meta": W.to("meta"),
        "nested": torch.nested.nested_tensor([W[0], W[1, :3]]),
        "complex64": W * 1j,
    }
    if HAS_FLOAT4:
        weights["float4"] = W.view(torch.float4_e2m1fn_x2)
    for cause, weight in weights.items():
        with pytest.raises(labkit.LabError, match=cause):
            labkit.prepare(weight)
