"""The two kinds of .bin: bare bytes, and ATB's dumps with a text header."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from labkit.data.documents import existing, read_head, well_formed
from labkit.data.readers import Shelf
from labkit.data.tensors import check_size, fit_shape, from_bytes
from labkit.errors import LabError
from labkit.formats.records import dtype_name

# CANN's aclDataType
_ATB_TYPES = {
    **{0: torch.float32, 1: torch.float16, 2: torch.int8, 3: torch.int32, 4: torch.uint8},
    **{6: torch.int16, 9: torch.int64, 10: torch.int64, 11: torch.float64, 12: torch.bool},
    27: torch.bfloat16,
}
_NAMED_FORMATS = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".pkl")


def fits_raw(path: Path, dtype: torch.dtype | None, shape: tuple[int, ...] | None) -> bool:
    """Whether a file is best read as bare bytes, even if those happen to look like text."""
    if dtype is None or shape is None or path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return False
    return math.prod(shape) * dtype.itemsize == path.stat().st_size


def read_raw(
    path: Path, head: bytes, dtype: torch.dtype | None, shape: tuple[int, ...] | None
) -> Shelf:
    size = path.stat().st_size
    if dtype is not None and shape is not None:
        return {"": lambda: read_bytes(path, 0, dtype, shape)}
    if re.match(rb"\x80[\x02-\x05]", head) and path.suffix in _NAMED_FORMATS:
        raise LabError(f"{path} is a plain pickle, which could run code. Save it with torch.save.")
    if path.suffix in _NAMED_FORMATS:
        raise LabError(f"{path} is truncated, damaged or not a {path.suffix} file. Copy it again.")
    raise LabError(f"{path} has no header ({size:,} bytes). For raw data, give dtype and shape.")


def is_atb(head: bytes) -> bool:
    return re.match(rb"(\$[\w.]+|dims|dtype|format)=[ -~]*\r?\n", head) is not None


def read_atb(path: Path) -> Shelf:
    fields, start = _atb_header(path)
    with well_formed(f"The ATB header of {path}"):
        shape = tuple(int(size) for size in fields["dims"].split(",") if size.strip())
        number = int(fields["dtype"])
    if number not in _ATB_TYPES:
        raise LabError(f"{path} has ATB dtype {number}; labkit reads {sorted(_ATB_TYPES)}.")
    check_size(shape, _ATB_TYPES[number].itemsize, path)
    if fields.get("data") and start == path.stat().st_size:
        places = [path.parent / fields["data"], path.parent / Path(fields["data"]).name]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise LabError(f"{path} keeps its data in {fields['data']}. Copy that file beside it.")
        path, start = found, _atb_header(found)[1] if is_atb(read_head(found)) else 0
    return {"": lambda: read_bytes(path, start, _ATB_TYPES[number], shape)}


def _atb_header(path: Path) -> tuple[dict[str, str], int]:
    head = read_head(path)
    end = re.search(rb"^\$End[^\n]*\n", head, re.MULTILINE)
    if end is None:
        raise LabError(f"{path} is truncated: its ATB header has no $End line. Dump it again.")
    lines = head[: end.start()].decode(errors="replace").splitlines()
    return {
        key.strip(): value.strip() for key, _, value in (s.partition("=") for s in lines)
    }, end.end()


def read_bytes(path: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    size = existing(path).stat().st_size - start
    filled = fit_shape(shape, size // dtype.itemsize)
    if filled is None or size % dtype.itemsize:
        needed = abs(math.prod(shape)) * dtype.itemsize
        raise LabError(
            f"{path} has {size:,} bytes of data, but {dtype_name(dtype)} {list(shape)} needs "
            f"{'a multiple of ' * (-1 in shape)}{needed:,}. The file is truncated, or the dtype "
            "or shape is wrong."
        )
    check_size(filled, dtype.itemsize, path)
    with path.open("rb") as file:
        file.seek(start)
        return from_bytes(file.read(), dtype, filled)
