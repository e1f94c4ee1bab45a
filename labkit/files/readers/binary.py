"""The two kinds of .bin: bare bytes, and ATB's dumps with a text header."""

import math
import os
import re
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError, within_memory
from labkit.files.documents import existing, read_head
from labkit.files.elements import Element
from labkit.files.limits import check_size
from labkit.files.readers import Shelf, foreign
from labkit.files.tensors import CODES, fit_shape

# CANN's aclDataType
_ATB_TYPES = {
    **{0: torch.float32, 1: torch.float16, 2: torch.int8, 3: torch.int32, 4: torch.uint8},
    **{6: torch.int16, 9: torch.int64, 10: torch.int64, 11: torch.float64, 12: torch.bool},
    27: torch.bfloat16,
}
_NAMED_FORMATS = (".safetensors", ".npy", ".npz", ".pt", ".pth")
_STEP = 2**24  # bytes read at a time, since a zip's member is read through a copy


def fits_raw(path: Path, element: Element | None, shape: tuple[int, ...] | None) -> bool:
    """Say whether a file is best read as bare bytes, even if those look like text."""
    if element is None or shape is None or path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return False
    return math.prod(shape) * element.bits == 8 * path.stat().st_size


def read_raw(
    path: Path, head: bytes, element: Element | None, shape: tuple[int, ...] | None
) -> Shelf:
    """Return a file's bare bytes as one tensor, or say why that cannot be done."""
    size = path.stat().st_size
    if element is not None and shape is not None:
        return {"": lambda: _read_elements(path, 0, element, shape)}
    if re.match(rb"\x80[\x02-\x05]", head) and path.suffix in _NAMED_FORMATS:
        raise LabError(f"{path} is a plain pickle, which could run code. Save it with torch.save.")
    if path.suffix in _NAMED_FORMATS:
        raise LabError(f"{path} is truncated, damaged or not a {path.suffix} file. Copy it again.")
    foreign.refuse_by_suffix(path)
    raise LabError(f"{path} has no header ({size:,} bytes). For raw data, give dtype and shape.")


def is_atb(head: bytes) -> bool:
    """Say whether a file that starts so is one of ATB's dumps."""
    return re.match(rb"(\$[\w.]+|dims|dtype|format)=[ -~]*\r?\n", head) is not None


def read_atb(path: Path) -> Shelf:
    """Return the tensor of an ATB dump, whose data may be in a file beside it."""
    fields, start = _atb_header(path)
    shape, numbers = _atb_numbers(fields, "dims", path), _atb_numbers(fields, "dtype", path)
    if len(numbers) != 1 or numbers[0] not in _ATB_TYPES:
        raise LabError(
            f"{path} has ATB dtype {fields['dtype']}; labkit reads {sorted(_ATB_TYPES)}."
        )
    dtype = _ATB_TYPES[numbers[0]]
    check_size(shape, 8 * dtype.itemsize, path)
    if fields.get("data") and start == path.stat().st_size:
        places = [path.parent / fields["data"], path.parent / Path(fields["data"]).name]
        found = next(filter(os.path.isfile, places), None)
        if found is None:
            raise LabError(f"{path} keeps its data in {fields['data']}. Copy that file beside it.")
        path, start = found, _atb_header(found)[1] if is_atb(read_head(found)) else 0
    return {"": lambda: read_bytes(path, start, dtype, shape)}


def _atb_header(path: Path) -> tuple[dict[str, str], int]:
    head = read_head(path)
    end = re.search(rb"^\$End[^\n]*\n", head, re.MULTILINE)
    if end is None:
        raise LabError(f"{path} is truncated: its ATB header has no $End line. Dump it again.")
    lines = head[: end.start()].decode(errors="replace").splitlines()
    pairs = (line.partition("=") for line in lines)
    return {key.strip(): value.strip() for key, _, value in pairs}, end.end()


def _atb_numbers(fields: dict[str, str], key: str, path: Path) -> tuple[int, ...]:
    try:
        return tuple(int(number) for number in fields[key].split(",") if number.strip())
    except (KeyError, ValueError):
        raise LabError(
            f"The ATB header of {path} has no whole numbers for {key}. Dump it again."
        ) from None


def read_bytes(path: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Read row-major, little-endian values. Packed ones stay packed; a q-type gives codes."""
    return _read_elements(path, start, Element(dtype_name(dtype), CODES.get(dtype, dtype)), shape)


def _read_elements(path: Path, start: int, element: Element, shape: tuple[int, ...]) -> Tensor:
    size = existing(path).stat().st_size - start
    count, spare = divmod(8 * size, element.bits)
    filled = fit_shape(shape, count)
    if filled is None or spare:
        needed = abs(math.prod(shape)) * element.bits / 8
        raise LabError(
            f"{path} has {size:,} bytes of data, but {element.name} {list(shape)} needs "
            f"{'a multiple of ' * (-1 in shape)}{needed:,.15g}. The file is truncated, or the "
            "dtype or shape is wrong."
        )
    check_size(filled, element.bits, path)
    if size == 0:
        return torch.empty(filled, dtype=element.dtype, device="cpu")
    with within_memory(path), path.open("rb") as file:
        file.seek(start)
        data = take_bytes(file, size, path)
        if element.nibbles:
            data = unpack_nibbles(data, element.nibbles)
    return data.view(element.dtype).reshape(filled)


def take_bytes(file: IO[bytes], size: int, path: Path) -> Tensor:
    """Read the next `size` bytes of an open file, as uint8 [size]."""
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    for start in range(0, size, _STEP):
        part = data[start : start + _STEP].numpy()
        if file.readinto(part) < len(part):  # type: ignore[attr-defined]
            raise LabError(f"{path} is truncated. Copy it again.")
    return data
