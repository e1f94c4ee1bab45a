"""Calibration and evaluation texts: plain, or in the two forms that msModelSlim takes."""

import json
import re
from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.files.documents import open_text

_KEYS = ("inputs_pretokenized", "text")  # msModelSlim's, and that of most data sets


def read_texts(path: Path) -> list[str]:
    """Return the entries of a .json list or a .jsonl file. Any other file is one text."""
    suffix = path.suffix.lower()
    with open_text(path) as file:
        if suffix == ".jsonl":
            lines = ((f"line {n} of {path}", line) for n, line in enumerate(file, 1))
            return [_text(_parse(line, at), at) for at, line in lines if line.strip()]
        text = file.read()
    if suffix != ".json" or not re.match(r"\s*[\[{]", text):
        return [text]
    entries = _parse(text, str(path))
    if not isinstance(entries, list):
        raise LabError(f"{path} must hold a JSON list of texts. For an object a line, use .jsonl.")
    return [_text(entry, f"entry {n} of {path}") for n, entry in enumerate(entries, 1)]


def whole_text(text: str, place: str) -> str:
    """Return the text, unless it holds half of a UTF-16 pair, which no tokenizer takes."""
    if half := re.search(r"[\ud800-\udfff]", text):
        raise LabError(
            f"There is half a character ({half[0]!a}) in {place}, as when a text is cut inside "
            "an emoji. Delete it."
        )
    return text


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(
            f"Cannot read {place} as JSON: {error}. Name plain text .txt, and a file with an "
            "entry on each line .jsonl."
        ) from None


def _text(entry: Any, place: str) -> str:
    if isinstance(entry, dict):
        entry = next((entry[key] for key in _KEYS if key in entry), None)
    if not isinstance(entry, str):
        raise LabError(
            f"There is no text in {place}. Give a string, or an object with "
            f'"{_KEYS[0]}" or "{_KEYS[1]}".'
        )
    return whole_text(entry, place)
