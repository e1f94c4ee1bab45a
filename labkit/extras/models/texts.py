"""Read calibration and evaluation texts, and cut them into the windows that a model is run on."""

import json
import os
import re
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.errors import LabError
from labkit.extras.models.model import Model
from labkit.files.documents import existing, open_text

_KEYS = ("inputs_pretokenized", "text")  # msModelSlim's, and that of most data sets
BUNDLED = Path(__file__).parent / "bundled"
Text = str | os.PathLike[str] | Sequence[str] | None
CALIBRATION_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 32  # ample, so that a long text need not be tokenized whole
_LEAST_PLACES, _LEAST_WINDOW = 4, 16  # a few tokens still come from several parts of a text
_PHRASE = 20  # characters in a row, which two texts seldom share by chance
# The share of its phrases past which a window is a copy. An edit spoils only those around it.
_SHARED = 0.25
_SUFFIXES = (".txt", ".json", ".jsonl", ".md", ".csv")


def texts_of(given: Text, kind: str) -> list[str]:
    """Return the texts of a string, a list or a Path, or for None the bundled one of `kind`."""
    if given is None or isinstance(given, os.PathLike):
        return read_texts(BUNDLED / f"{kind}.txt" if given is None else existing(given))
    if isinstance(given, str):
        is_short = len(given) < 256 and "\n" not in given
        if is_short and (given.lower().endswith(_SUFFIXES) or os.path.isfile(given)):
            raise LabError(f"The {kind} text looks like a file name. Pass Path({given!r}).")
        given = [given]
    if not isinstance(given, Sequence) or not all(isinstance(text, str) for text in given):
        raise LabError(f"The {kind} text must be a string, a list of strings or a Path.")
    return [whole_text(text, f"the {kind} text") for text in given]


def files_among(*texts: Text) -> tuple[Path, ...]:
    """Return the files that these texts are read from."""
    return tuple(existing(text).resolve() for text in texts if isinstance(text, os.PathLike))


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


def check_sizes(window: int | None, *counts: int) -> None:
    """Refuse a window or a count of tokens that is not whole, or is under 2."""
    for count in counts if window is None else (window, *counts):
        if not isinstance(count, Integral) or count < 2:
            raise LabError(
                f"Numbers of tokens, and window, must be whole and 2 or more, but one is {count!r}."
            )


def window_for(model: Model, window: int | None, tokens: int) -> int:
    """Return the window to run: as given, or else 512 or the model's limit."""
    if window is not None and min(window, tokens) > model.max_window:
        raise LabError(
            f"window is {window}, but {model.name} takes at most {model.max_window} tokens at once."
        )
    return min(window or 512, model.max_window)


def windows(
    model: Model, texts: Sequence[str], tokens: int, window: int, kind: str
) -> list[Tensor]:
    """Return the texts' first `tokens` tokens, in windows [1, window] that span no two texts."""
    found: list[Tensor] = []
    left = tokens
    for text in texts:
        if left < 2:
            break
        ids = _tokens(model, text[: max(left * _CHARACTERS_PER_TOKEN, 4096)])[:, :left]
        found += _cut([ids], window)
        left -= ids.shape[1]
    return _checked(model, found, kind)


def spread_windows(model: Model, texts: Sequence[str], tokens: int, window: int) -> list[Tensor]:
    """Return up to `tokens` tokens for calibration, in windows spaced evenly over all the texts."""
    characters = tokens * _CHARACTERS_PER_TOKEN
    short = min(window, max(ceil_div(tokens, _LEAST_PLACES), _LEAST_WINDOW))
    if sum(map(len, texts)) > characters:
        size = short * _CHARACTERS_PER_TOKEN
        parts = [text[at : at + size] for text in texts for at in range(0, len(text), size)]
        texts = [parts[at] for at in _evenly(list(map(len, parts)), characters)]
    whole = [_tokens(model, text) for text in texts]
    found = _cut(whole, window if count_tokens(whole) <= tokens else short)
    found = [found[at] for at in _evenly([ids.shape[1] for ids in found], tokens)]
    while (excess := count_tokens(found) - tokens) > 0:
        longest = max(range(len(found)), key=lambda at: found[at].shape[1])
        found[longest] = found[longest][:, :-excess]
    return _checked(model, _cut(found, window), "calibration")


def unseen(model: Model, judged: Sequence[Tensor], seen: Sequence[Tensor]) -> list[Tensor]:
    """Return the judged windows that are no copy, exact or edited, of text in `seen`."""

    def phrases(ids: Tensor) -> set[str]:
        text = " ".join(model.tokenizer.decode(ids[0], skip_special_tokens=True).lower().split())
        return {text[at : at + _PHRASE] for at in range(max(len(text) - _PHRASE, 0) + 1)}

    known = set().union(*map(phrases, seen))
    return [ids for ids in judged if len((own := phrases(ids)) & known) <= _SHARED * len(own)]


def _evenly(sizes: Sequence[int], total: int) -> Sequence[int]:
    """Return the middle index of each of a few equal parts, enough for the sizes to reach total."""
    for count in range(ceil_div(total, max(sizes, default=1)), len(sizes)):
        chosen = [(2 * part + 1) * len(sizes) // (2 * count) for part in range(count)]
        if sum(sizes[at] for at in chosen) >= total:
            return chosen
    return range(len(sizes))


def _tokens(model: Model, text: str) -> Tensor:
    ids = model.tokenizer(text.replace("\r\n", "\n"), verbose=False).input_ids
    return torch.tensor([ids], dtype=torch.long)


def _cut(texts: Sequence[Tensor], window: int) -> list[Tensor]:
    return [part for ids in texts for part in ids.split(window, dim=1) if part.shape[1] > 1]


def _checked(model: Model, found: list[Tensor], kind: str) -> list[Tensor]:
    if not found:
        raise LabError(f"The {kind} text has under 2 tokens. Give a few hundred or more.")
    if (largest := max(int(ids.max()) for ids in found)) >= model.vocabulary:
        raise LabError(
            f"The tokenizer gives token {largest}, but {model.name} has only {model.vocabulary}. "
            "Use the model's own tokenizer."
        )
    return found


def count_tokens(found: Sequence[Tensor]) -> int:
    """Return how many tokens the windows [1, T] hold."""
    return sum(ids.shape[1] for ids in found)
