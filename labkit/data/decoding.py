"""The encoding that a text was saved in."""

from labkit.errors import LabError

# Unicode, and what Chinese and Western Windows write. GB2312 is the everyday part of GBK. The rest
# of GBK would claim cp1252's "années", and UTF-16 without its mark would claim any even length.
GUESSED = ("gb2312", "cp1252")
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", *GUESSED]


def encoding_of(data: bytes, source: object) -> str:
    """The name to open a file of these bytes with."""
    from charset_normalizer import from_bytes  # late, so that --help is instant

    # Every byte must decode, but only one character is scored for looking like prose. Scored on
    # more, a UTF-8 table with a minus sign often loses to cp1252.
    best = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=10,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    if best is None:
        raise LabError(f"{source} is not text in any known encoding. Save it as UTF-8.")
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
