"""Calibration and evaluation texts: plain, or in the two forms that msModelSlim takes."""

import json
import warnings
from pathlib import Path
from typing import Any

from labkit.data.decoding import GUESSED
from labkit.data.documents import open_text
from labkit.errors import LabError, LabWarning

_KEYS = ("inputs_pretokenized", "text")  # msModelSlim's, and that of most data sets


def read_texts(path: Path) -> list[str]:
    """The entries of a .json list or a .jsonl file. Any other file is one text."""
    suffix = path.suffix.lower()
    with open_text(path) as file:
        if "\0" in file.read(16):
            raise LabError(f"{path} is binary, or UTF-16 without its mark. Save it as UTF-8.")
        file.seek(0)
        if file.encoding in GUESSED:
            doubt = f"{path} is not Unicode, and is read as {file.encoding}."
            warnings.warn(f"{doubt} If that is wrong, save it as UTF-8.", LabWarning, stacklevel=2)
        if suffix == ".jsonl":
            lines = ((f"line {n} of {path}", line) for n, line in enumerate(file, 1))
            return [_text(_parse(line, at), at) for at, line in lines if line.strip()]
        text = file.read()
    if suffix != ".json":
        return [text]
    entries = _parse(text, str(path))
    if not isinstance(entries, list):
        raise LabError(f"{path} must hold a JSON list of texts. For an object a line, use .jsonl.")
    return [_text(entry, f"entry {n} of {path}") for n, entry in enumerate(entries, 1)]


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(f"Cannot read {place} as JSON: {error}. Name plain text .txt.") from None


def _text(entry: Any, place: str) -> str:
    if isinstance(entry, dict):
        entry = next((entry[key] for key in _KEYS if key in entry), None)
    if not isinstance(entry, str):
        raise LabError(
            f"There is no text in {place}. Give a string, or an object with "
            f'"{_KEYS[0]}" or "{_KEYS[1]}".'
        )
    return entry
