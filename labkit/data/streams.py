"""A text file as a stream, so that a big one is not held while it is parsed."""

from pathlib import Path
from typing import TextIO

from labkit.data.decoding import encoding_of
from labkit.data.documents import MAX_TEXT_BYTES, read_head
from labkit.errors import LabError


def open_text(path: Path) -> TextIO:
    """Every kind of line end comes out as \\n."""
    read_head(path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise LabError(
            f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB for text. "
            "Split it, or save tensors as .npy or safetensors."
        )
    return path.open(encoding=encoding_of(path.read_bytes(), path))
