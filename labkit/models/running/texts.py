"""Texts, and the windows of tokens that a model is run on."""

import os
from collections.abc import Sequence

from torch import Tensor

from labkit.data.documents import existing
from labkit.data.samples import BUNDLED
from labkit.data.texts import read_texts
from labkit.errors import LabError
from labkit.models.running.model import Model

Text = str | os.PathLike[str] | Sequence[str] | None
CALIBRATION_TOKENS = 2048
_CHARACTERS_PER_TOKEN = 32  # ample, so that a long text need not be tokenized whole
_SUFFIXES = (".txt", ".json", ".jsonl", ".md", ".csv")


def texts_of(given: Text, kind: str) -> list[str]:
    """From a string, a list of them, a Path, or None for the bundled text of that kind."""
    if given is None or isinstance(given, os.PathLike):
        return read_texts(BUNDLED / f"{kind}.txt" if given is None else existing(given))
    if isinstance(given, str):
        is_short = len(given) < 256 and "\n" not in given
        if is_short and (given.lower().endswith(_SUFFIXES) or os.path.isfile(given)):
            raise LabError(f"The {kind} text looks like a file name. Pass Path({given!r}).")
        return [given]
    if not isinstance(given, Sequence) or not all(isinstance(text, str) for text in given):
        raise LabError(f"The {kind} text must be a string, a list of strings or a Path.")
    return list(given)


def check_sizes(window: int | None, *counts: int) -> None:
    if any(count < 2 for count in counts) or (window is not None and window < 2):
        raise LabError("Numbers of tokens, and window, must be 2 or more.")


def window_for(model: Model, window: int | None, tokens: int) -> int:
    if window is not None and min(window, tokens) > model.max_window:
        raise LabError(
            f"window is {window}, but {model.name} takes at most {model.max_window} tokens at once."
        )
    return min(window or 512, model.max_window)


def windows(
    model: Model, texts: Sequence[str], tokens: int, window: int, kind: str
) -> list[Tensor]:
    """The first `tokens` tokens of the texts, in windows [1, window]. No window spans two texts."""
    found: list[Tensor] = []
    left = tokens
    for text in texts:
        if left < 2:
            break
        start = text[: max(left * _CHARACTERS_PER_TOKEN, 4096)].replace("\r\n", "\n")
        ids = model.tokenizer(start, return_tensors="pt", verbose=False).input_ids[:, :left]
        found += [part for part in ids.split(window, dim=1) if part.shape[1] > 1]
        left -= ids.shape[1]
    if not found:
        raise LabError(f"The {kind} text has under 2 tokens. Give a few hundred or more.")
    vocabulary = model.module.get_input_embeddings().weight.shape[0]
    if (largest := max(int(ids.max()) for ids in found)) >= vocabulary:
        raise LabError(
            f"The tokenizer gives token {largest}, but {model.name} has only {vocabulary}. "
            "Use the model's own tokenizer."
        )
    return found


def count_tokens(found: Sequence[Tensor]) -> int:
    return sum(ids.shape[1] for ids in found)
