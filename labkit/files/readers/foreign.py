"""Formats that labkit knows but does not read, so that it can name them."""

import re
from pathlib import Path
from typing import NamedTuple

from labkit.errors import LabError

_SAVE = "Read it with {}, and save the tensor as .npy or safetensors."
_UNPACK = "Unpack it first."
_SHEET = "Save the sheet as CSV."


class _Foreign(NamedTuple):
    start: bytes  # a pattern for its first bytes
    suffixes: str
    kind: str
    fix: str


_FORMATS = (
    _Foreign(rb"GGUF[\x01-\x09]\0", ".gguf", "a GGUF model", _SAVE.format("the gguf package")),
    _Foreign(rb"\x08.\x12.(pytorch|onnx|\w+2onnx)", ".onnx", "an ONNX model", _SAVE.format("onnx")),
    _Foreign(
        rb"IMOD.?\0", ".om", "a compiled Ascend model (.om)", "Give its source's weights instead."
    ),
    _Foreign(rb"MATLAB \d\.\d MAT-file", ".mat", "a MATLAB file", _SAVE.format("scipy.io or h5py")),
    _Foreign(rb"\x89HDF\r\n", ".h5 .hdf5", "an HDF5 file", _SAVE.format("h5py")),
    _Foreign(rb"PAR1\x15", ".parquet", "a Parquet table", _SAVE.format("pandas")),
    _Foreign(rb"ARROW1\0", ".arrow .feather", "an Arrow table", _SAVE.format("pandas")),
    _Foreign(rb"\xd0\xcf\x11\xe0\xa1\xb1", ".xls .xlsx", "an Excel workbook", _SHEET),
    _Foreign(rb"\x1f\x8b\x08", ".gz .tgz", "compressed with gzip", _UNPACK),
    _Foreign(rb"BZh\d1AY&SY", ".bz2", "compressed with bzip2", _UNPACK),
    _Foreign(rb"\xfd7zXZ\0", ".xz", "compressed with xz", _UNPACK),
    _Foreign(rb"\x28\xb5\x2f\xfd", ".zst", "compressed with zstd", _UNPACK),
    _Foreign(rb"7z\xbc\xaf\x27\x1c", ".7z", "a 7z archive", _UNPACK),
    _Foreign(rb".{257}ustar(\0|  \0)", ".tar", "a tar archive", _UNPACK),
    _Foreign(
        rb"\x80([\x04\x05]\x95.{4}\0{4}|[\x02\x03]([}\]]q\0|c[\w.]+\n))",
        ".pkl .pickle",
        "a plain pickle, which could run code",
        "Save it with torch.save.",
    ),
)


def refuse_by_content(path: Path, head: bytes) -> None:
    """Refuse a file that starts as one of these formats does."""
    for known in _FORMATS:
        if re.match(known.start, head, re.DOTALL):
            raise LabError(f"{path} is {known.kind}. labkit does not read that. {known.fix}")


def refuse_by_suffix(path: Path) -> None:
    """Refuse by its name a file whose content says nothing. ONNX, for one, has no signature."""
    for known in _FORMATS:
        if path.suffix.lower() in known.suffixes.split():
            raise LabError(
                f"{path} is, by its name, {known.kind}. labkit does not read that. {known.fix}"
            )


def refuse_archive(path: Path, members: list[str]) -> None:
    """Refuse a zip that holds no arrays, and say what it is."""
    if "content.xml" in members:
        raise LabError(f"{path} is an OpenDocument file. {_SHEET}")
    if any(member.startswith("xl/") for member in members):
        raise LabError(f"{path} is an Excel workbook. {_SHEET}")
    if members:
        raise LabError(f"{path} is a zip archive with no .npy arrays. {_UNPACK}")
