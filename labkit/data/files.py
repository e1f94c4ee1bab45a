"""Load one tensor from a file, telling the format from its content."""

import difflib
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.data.documents import existing, read_head
from labkit.data.readers import Shelf, arrays, binary, cases, pickles, safetensors, text
from labkit.data.tensors import fit_shape, read_dtype, read_shape
from labkit.errors import LabError
from labkit.formats.records import dtype_name

_LISTED = 30


def load(
    path: str | os.PathLike[str], name: str | None = None, *, dtype: Any = None, shape: Any = None
) -> Tensor:
    """One tensor, on the CPU. `name` chooses it where the file holds several.

    Reads safetensors (a file, an index or a folder of shards), torch's files (nested keys are
    joined with dots), .npy and .npz, ATB's .bin, CSV or text, a case's folder, and raw bytes
    given `dtype` and `shape`. For the other formats those two convert and reshape.
    No code in a file is run.
    """
    found = existing(path)
    dtype = None if dtype is None else read_dtype(dtype)
    shape = None if shape is None else read_shape(shape)
    shelf = open_shelf(found, dtype, shape)
    tensor = shelf[_choose(found, list(shelf), name)]()
    if shape is not None:
        if fit_shape(shape, tensor.numel()) is None:
            raise LabError(f"{found} has shape {list(tensor.shape)}, which is not {list(shape)}.")
        tensor = tensor.reshape(shape)
    return tensor if dtype is None else _convert(tensor, dtype, found)


def open_shelf(
    path: Path, dtype: torch.dtype | None = None, shape: tuple[int, ...] | None = None
) -> Shelf:
    """The tensors in a file, by name, not yet read."""
    if cases.recognises(path):
        return cases.read(path)
    if path.is_dir():
        return safetensors.read_folder(path)
    head = read_head(path)
    if safetensors.recognises(head):
        return safetensors.read(path)
    if arrays.recognises(head):
        return arrays.read_npy(path, dtype)
    if head.startswith(b"PK\x03\x04"):
        return pickles.read(path) if b"data.pkl" in head[:1024] else arrays.read_npz(path, dtype)
    if pickles.recognises(head):
        return pickles.read(path)
    if binary.is_atb(head):
        return binary.read_atb(path)
    if path.name.endswith(".index.json"):
        return safetensors.read_index(path)
    if binary.fits_raw(path, dtype, shape) or not text.recognises(head):
        return binary.read_raw(path, head, dtype, shape)
    return {"": lambda: text.read(path, shape)}


def _choose(path: Path, names: list[str], name: str | None) -> str:
    if not names:
        raise LabError(f"{path} holds no tensors.")
    if name in names:
        return str(name)
    if names == [""] or (name is None and len(names) == 1):
        return names[0]
    near = difflib.get_close_matches(str(name), names[:5000], n=5) if name else []
    listed = list(dict.fromkeys(near + names))
    more = f", and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    problem = f"has no tensor {name!r}" if name else f"holds {len(names)} tensors"
    raise LabError(f"{path} {problem}. Name one of: {', '.join(listed[:_LISTED])}{more}.")


def _convert(tensor: Tensor, dtype: torch.dtype, path: Path) -> Tensor:
    # NumPy has no bfloat16 or FP8, so people save their bits as integers of the same width.
    beyond_numpy = dtype == torch.bfloat16 or (dtype.is_floating_point and dtype.itemsize == 1)
    if beyond_numpy and not tensor.is_floating_point() and tensor.itemsize == dtype.itemsize:
        return tensor.view(dtype)
    converted = tensor.to(dtype)
    if not dtype.is_floating_point and not converted.double().equal(tensor.double()):
        raise LabError(f"{path} holds values that {dtype_name(dtype)} cannot. Leave dtype out.")
    return converted
