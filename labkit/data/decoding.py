"""Bytes to text, in whatever encoding they were saved."""

from charset_normalizer import from_bytes

from labkit.errors import LabError


def decode_text(data: bytes, source: object) -> str:
    best = from_bytes(data).best()
    if best is None:
        raise LabError(f"{source} is not text in any known encoding. Save it as UTF-8.")
    return str(best)
