"""NumPy's .npy and .npz."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import torch
from torch import Tensor

from labkit.data.readers import Shelf, pickles
from labkit.data.tensors import as_tensor, check_size
from labkit.errors import LabError


def recognises(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def read_npy(path: Path, dtype: torch.dtype | None) -> Shelf:
    def load() -> Tensor:
        with _readable(path), path.open("rb") as file:
            return _read_array(file, path.stat().st_size, path, dtype)

    return {"": load}


def read_npz(path: Path, dtype: torch.dtype | None) -> Shelf:
    def load(member: zipfile.ZipInfo) -> Tensor:
        with _readable(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return _read_array(file, member.file_size, path, dtype)

    with _readable(path), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("data.pkl") for member in members):
        return pickles.read(path)
    if any(member.filename.startswith("xl/") for member in members):
        raise LabError(f"{path} is an Excel workbook. Save the sheet as CSV.")
    return {m.filename[:-4]: partial(load, m) for m in members if m.filename.endswith(".npy")}


def _read_array(file: IO[bytes], available: int, path: Path, dtype: torch.dtype | None) -> Tensor:
    npy = np.lib.format
    first = npy.read_magic(file) == (1, 0)
    shape, _, kind = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if kind.hasobject or kind.names or kind.kind in "SUMm":
        raise LabError(f"{path} holds Python objects, text or records. Save a plain numeric array.")
    needed = check_size(shape, kind.itemsize, path) + file.tell()
    if needed > available:
        raise LabError(f"{path} is truncated: it needs {needed:,} bytes and has {available:,}.")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    if kind.kind != "V":
        return as_tensor(array, str(path))
    # This is how NumPy saves the bfloat16 and FP8 arrays of ml_dtypes.
    if dtype is None or dtype.itemsize != kind.itemsize:
        raise LabError(f"{path} holds untyped {kind.itemsize}-byte values. Give dtype (bfloat16?).")
    return as_tensor(array.view(f"i{kind.itemsize}"), str(path)).view(dtype)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except LabError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        TokenError,
        ValueError,
        EOFError,
        RuntimeError,
    ) as error:
        raise LabError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
