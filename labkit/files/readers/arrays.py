"""NumPy's .npy and .npz."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.errors import LabError, within_memory
from labkit.files.elements import Element, read_element
from labkit.files.limits import check_size
from labkit.files.readers import Shelf, foreign
from labkit.files.readers.binary import take_bytes

_MAX_HEADER_BYTES = 2**14  # NumPy's own limit is 10,000
# NumPy saves the E5M2 of ml_dtypes under a type that it cannot read back.
_E5M2, _UNTYPED = b"'descr': '<f1'", b"'descr': '|V1'"


def recognises(head: bytes) -> bool:
    """Say whether a file that starts so is a .npy."""
    return head.startswith(b"\x93NUMPY")


def read_npy(path: Path, element: Element | None) -> Shelf:
    """Return the one array of a .npy. `element` gives an untyped array its type."""

    def load() -> Tensor:
        with _readable(path), path.open("rb") as file:
            return _read_array(file, path.stat().st_size, path, element)

    return {"": load}


def zip_members(path: Path) -> list[str]:
    """Return the names of the files in a zip."""
    with _readable(path), zipfile.ZipFile(path) as archive:
        return archive.namelist()


def read_npz(path: Path, members: list[str], element: Element | None) -> Shelf:
    """Return the arrays of a .npz by name. `element` gives an untyped array its type."""

    def load(member: str) -> Tensor:
        with _readable(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return _read_array(file, archive.getinfo(member).file_size, path, element)

    shelf: Shelf = {name[:-4]: partial(load, name) for name in members if name.endswith(".npy")}
    if not shelf:
        foreign.refuse_archive(path, members)
    return shelf


def _read_array(file: IO[bytes], available: int, path: Path, element: Element | None) -> Tensor:
    npy, head = np.lib.format, file.read(_MAX_HEADER_BYTES)
    if _E5M2 in head[:32]:
        head, element = head.replace(_E5M2, _UNTYPED), read_element("e5m2")
    header = io.BytesIO(head)
    is_version_1 = npy.read_magic(header) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, by_column, kind = read_header(header)
    if kind.hasobject or kind.names or kind.kind in "SUMm":
        raise LabError(f"{path} holds Python objects, text or records. Save a plain numeric array.")
    if kind.type in (np.longdouble, np.clongdouble):
        raise LabError(f"{path} holds long doubles, which torch lacks. Save it as float64.")
    size = check_size(shape, 8 * kind.itemsize, path)
    if (needed := header.tell() + size) > available:
        raise LabError(f"{path} is truncated: it needs {needed:,} bytes and has {available:,}.")
    file.seek(header.tell())
    data = take_bytes(file, size, path).numpy()
    array = np.ndarray(shape, kind, data, order="F" if by_column else "C")
    array = np.asarray(array, kind.newbyteorder("="), order="C")
    return _typed(array, element, path) if kind.kind == "V" else torch.from_numpy(array)


def _typed(array: np.ndarray, element: Element | None, path: Path) -> Tensor:
    """NumPy saves the other arrays of ml_dtypes with no type, and four-bit ones a byte each."""
    if element is None or element.dtype.itemsize != array.itemsize:
        guess = "e4m3" if array.itemsize == 1 else "bfloat16"
        raise LabError(f"{path} holds untyped {array.itemsize}-byte values. Give dtype ({guess}?).")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    if element.nibbles:
        return unpack_nibbles(bits[..., None], element.nibbles)[..., 0].contiguous()
    return bits.view(element.dtype)


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        with within_memory(path):
            yield
    except LabError:
        raise
    except Exception as error:  # the header is Python source, and each compressor has its own
        raise LabError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
