"""Load one tensor from a file, telling the format from its content."""

import difflib
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from labkit.errors import LabError, within_memory
from labkit.files.digits import digits_of, with_digits
from labkit.files.documents import existing, read_head
from labkit.files.elements import Element, convert, read_element, unpacked
from labkit.files.limits import check_size
from labkit.files.readers import (
    Shelf,
    arrays,
    binary,
    cases,
    foreign,
    pickles,
    printed,
    safetensors,
    tables,
)
from labkit.files.tensors import fit_shape, read_shape
from labkit.torch_defaults import standard_defaults

_LISTED = 30


@standard_defaults()
def load(
    path: str | os.PathLike[str],
    name: str | None = None,
    *,
    dtype: Any = None,
    shape: Any = None,
    header: bool | None = None,
    index: bool | None = None,
) -> Tensor:
    """Return one tensor, on the CPU. `name` chooses it where the file holds several.

    Reads safetensors (a file, an index or a folder of shards), torch's files (nested keys are
    joined with dots), .npy and .npz, ATB's .bin, CSV or text, a printed tensor, a case's folder,
    and raw bytes given `dtype` and `shape`. For the other formats those two convert and reshape.
    Four-bit types and q-types give their codes, one to a place, and `shape` counts those.
    `header` and `index` say whether a table's first row and first column are labels. A table
    that can be read two ways is refused, with the keyword that settles it.
    No code in a file is run.
    """
    found = existing(path)
    element = None if dtype is None else read_element(dtype)
    shape = None if shape is None else read_shape(shape)
    for keyword, value in {"header": header, "index": index}.items():
        if not isinstance(value, bool | None):
            raise LabError(f"{keyword} is {value!r}, but must be True, False or None.")
    with within_memory(found):
        shelf = open_shelf(found, element, shape, header, index)
        tensor = shelf[_choose(found, list(shelf), name)]()
        digits = digits_of(tensor)
        if element is not None:
            tensor = convert(unpacked(tensor, element, shape), element, found)
        if shape is not None:
            tensor = _reshaped(tensor, shape, found)
        return with_digits(tensor, digits)


def _reshaped(tensor: Tensor, shape: tuple[int, ...], path: Path) -> Tensor:
    filled = fit_shape(shape, tensor.numel())
    if filled is None:
        raise LabError(f"{path} has shape {list(tensor.shape)}, which is not {list(shape)}.")
    check_size(filled, 8 * tensor.itemsize, path)
    return tensor.reshape(filled)


def open_shelf(
    path: Path,
    element: Element | None = None,
    shape: tuple[int, ...] | None = None,
    header: bool | None = None,
    index: bool | None = None,
) -> Shelf:
    """Tell a file's format, and return its tensors by name, not yet read."""
    if cases.recognises(path):
        return cases.read(path)
    if path.is_dir():
        return safetensors.read_folder(path)
    head = read_head(path)
    wants_codes = element is not None and element.name.startswith(("qint", "quint"))
    if safetensors.recognises(head):
        return safetensors.read(path)
    if arrays.recognises(head):
        return arrays.read_npy(path, element)
    if head.startswith(b"PK\x03\x04"):
        members = arrays.zip_members(path)
        if any(member.endswith("/data.pkl") for member in members):
            return pickles.read(path, codes=wants_codes)
        return arrays.read_npz(path, members, element)
    if pickles.recognises(head):
        return pickles.read(path, codes=wants_codes)
    if binary.is_atb(head):
        return binary.read_atb(path)
    if path.name.endswith(".index.json"):
        return safetensors.read_index(path)
    if binary.fits_raw(path, element, shape):
        return binary.read_raw(path, head, element, shape)
    foreign.refuse_by_content(path, head)
    if not tables.recognises(head):
        return binary.read_raw(path, head, element, shape)
    if printed.recognises(head):
        return printed.read(path)
    return {"": lambda: tables.read(path, shape, header, index)}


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
