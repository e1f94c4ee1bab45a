"""Read calibration and evaluation texts, and cut them into the windows that a model is run on.

A string always stands for `tokenizer(string)`, since that is what msModelSlim makes of one.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.packing import ceil_div
from labkit.errors import LabError
from labkit.extras.models.chats import Chat, chat_of, templated
from labkit.extras.models.model import Model
from labkit.files.documents import existing, open_text

_KEYS = ("messages", "inputs_pretokenized", "prompt", "text")  # the first that is filled counts
BUNDLED = Path(__file__).parent / "bundled"
Text = str | os.PathLike[str] | Sequence[Any] | None
Entry = str | Chat
CALIBRATION_TOKENS = 2048
# Rotary embeddings turn some of a key's channels slowly, so late keys can pass a calibrated range.
CACHE_WINDOW = 2048
_CHARACTERS_PER_TOKEN = 32  # ample, so that a long text need not be tokenized whole
_LEAST_PLACES, _LEAST_WINDOW = 4, 16  # a few tokens still come from several parts of a text
_PHRASE = 20  # characters in a row, which two texts seldom share by chance
# The share of its phrases past which a window is a copy. An edit spoils only those around it.
_SHARED = 0.25
_SUFFIXES = (".txt", ".json", ".jsonl", ".md", ".csv")


def texts_of(given: Text, kind: str) -> list[Entry]:
    """Return the texts and chats of a string, a list or a Path, or the bundled text of `kind`."""
    if given is None or isinstance(given, os.PathLike):
        return _read(BUNDLED / f"{kind}.txt" if given is None else existing(given))
    if isinstance(given, str):
        is_short = len(given) < 256 and "\n" not in given
        if is_short and (given.lower().endswith(_SUFFIXES) or os.path.isfile(given)):
            raise LabError(f"The {kind} text looks like a file name. Pass Path({given!r}).")
    entries = [given] if isinstance(given, str | Mapping) else given
    if not isinstance(entries, Sequence) or isinstance(entries, bytes):
        raise LabError(f"The {kind} text must be a string, a list of strings or chats, or a Path.")
    return _entries(entries, f"the {kind} text")


def files_among(*texts: Text) -> tuple[Path, ...]:
    """Return the files that these texts are read from."""
    return tuple(existing(text).resolve() for text in texts if isinstance(text, os.PathLike))


def read_texts(path: Path) -> list[str]:
    """Return a file's plain texts, such as those that a tuning wrote."""
    return [entry for entry in _read(path) if isinstance(entry, str)]


def _read(path: Path) -> list[Entry]:
    """Return the entries of a .json or .jsonl file. Any other file is one text."""
    suffix = path.suffix.lower()
    with open_text(path) as file:
        if suffix == ".jsonl":
            lines = ((f"line {n} of {path}", line) for n, line in enumerate(file, 1))
            return [_entry(_parse(line, at), at) for at, line in lines if line.strip()]
        text = file.read()
    if suffix != ".json" or not re.match(r"\s*([\[{]|//|```)", text):
        return [text]
    entries = _parse(text, str(path))
    if isinstance(entries, dict) and "messages" in entries:
        entries = [entries]
    if not isinstance(entries, list):
        raise LabError(f"{path} must hold a JSON list of texts. For an object a line, use .jsonl.")
    return _entries(entries, str(path))


def _entries(given: Sequence[Any], place: str) -> list[Entry]:
    """Return a list's entries. A list of messages is one chat."""
    if given and isinstance(given[0], Mapping) and {"role", "content"} <= given[0].keys():
        return [_entry(given, place)]
    return [_entry(entry, f"entry {n} of {place}") for n, entry in enumerate(given, 1)]


def _entry(given: Any, place: str) -> Entry:
    if isinstance(given, Chat):
        return given
    tools = None
    if isinstance(given, Mapping):
        tools = given.get("tools")
        values = [given[key] for key in _KEYS if given.get(key) is not None]
        given = next(filter(None, values), "") if values else None
    if isinstance(given, str):
        _check_whole(given, place)
        return given
    if isinstance(given, list | tuple):
        chat = chat_of(given, tools, place)
        _check_whole(json.dumps([chat.messages, tools], ensure_ascii=False, default=str), place)
        return chat
    raise LabError(
        f"There is no text in {place}. Give a string, or an object with "
        '"messages", "inputs_pretokenized", "prompt" or "text".'
    )


def _check_whole(text: str, place: str) -> None:
    """Refuse half of a UTF-16 pair, which no tokenizer takes."""
    if half := re.search(r"[\ud800-\udfff]", text):
        raise LabError(
            f"There is half a character ({half[0]!a}) in {place}, as when a text is cut inside "
            "an emoji. Delete it."
        )


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(
            f"Cannot read {place} as JSON: {error}. Name plain text .txt, and a file with an "
            "entry on each line .jsonl."
        ) from None


def as_strings(tokenizer: Any, texts: Sequence[Entry]) -> tuple[str, ...]:
    """Return the strings to tokenize, here or in the exporter, with chats in their template.

    What the tokenizer puts first by itself, such as a BOS, is taken off, so that it comes once.
    """
    start = tokenizer.decode(_added(tokenizer)[0])
    doubled = re.compile(f"^(?:{re.escape(start)})+")
    strings = (text if isinstance(text, str) else templated(tokenizer, text) for text in texts)
    return tuple(doubled.sub("", text.replace("\r\n", "\n"), count=1) for text in strings)


def decoded(tokenizer: Any, found: Sequence[Sequence[int]]) -> tuple[str, ...]:
    """Return windows of tokens as strings for the exporter, with their special tokens."""
    first, last = _added(tokenizer)
    texts = []
    for ids in map(list, found):
        start = len(first) if ids[: len(first)] == first else 0
        end = -len(last) if last and ids[-len(last) :] == last else None
        text = tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)
        texts.append(text.strip("\N{REPLACEMENT CHARACTER}"))  # a cut may fall inside a character
    return tuple(filter(None, as_strings(tokenizer, texts)))


def _added(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the tokens that the tokenizer puts before every text, and those after it."""
    whole, bare = (tokenizer("a", add_special_tokens=add).input_ids for add in (True, False))
    at = next(at for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)
    return whole[:at], whole[at + len(bare) :]


def check_sizes(window: int | None, *counts: int) -> None:
    """Refuse a window or a count of tokens that is not whole, or is under 2."""
    for count in counts if window is None else (window, *counts):
        if not isinstance(count, Integral) or count < 2:
            raise LabError(
                f"Numbers of tokens, and window, must be whole and 2 or more, but one is {count!r}."
            )


def window_for(model: Model, window: int | None, tokens: int, kv_cache: bool = False) -> int:
    """Return the window as given, or else 512, or 2,048 with an int8 KV cache, if it fits."""
    if window is not None and min(window, tokens) > model.max_window:
        raise LabError(
            f"window is {window}, but {model.name} takes at most {model.max_window} tokens at once."
        )
    return min(window or (CACHE_WINDOW if kv_cache else 512), model.max_window)


def cache_note(model: Model, judged: Sequence[Tensor]) -> str:
    """Say at what length an int8 KV cache was checked, and how to check a longer one."""
    longest = max(ids.shape[1] for ids in judged)
    note = f"The int8 KV cache was checked on windows of up to {longest:,} tokens"
    if longest >= model.max_window:
        return f"{note}, the model's limit."
    return (
        f"{note}. Its harm can be many times larger in longer ones: to check the length that you "
        "serve, set `window` and `tokens` to it, with that much text."
    )


def windows(
    model: Model, texts: Sequence[Entry], tokens: int, window: int, kind: str, joined: bool = False
) -> list[Tensor]:
    """Return the texts' first `tokens` tokens, in windows [1, window].

    A window spans several texts only if `joined`, as a check of the KV cache needs.
    """
    return _checked(model, _cut(_first(model, texts, tokens), window, joined), kind)


def unjudged_notes(model: Model, texts: Sequence[Entry], tokens: int) -> list[str]:
    """Say so if the texts go on past the first `tokens` tokens, which are all that is judged."""
    if count_tokens(_first(model, texts, tokens + 2)) <= tokens:
        return []
    return [
        f"Only the first {tokens:,} tokens of the text were judged, and the figures do not speak "
        "for the rest. Raise `tokens`, or give a list of passages from all over it."
    ]


def _first(model: Model, texts: Sequence[Entry], tokens: int) -> list[Tensor]:
    """Return each text's tokens [1, T], until there are `tokens` in all."""
    found: list[Tensor] = []
    left = tokens
    for text in as_strings(model.tokenizer, texts):
        if left < 2:
            break
        found.append(_tokens(model, text[: max(left * _CHARACTERS_PER_TOKEN, 4096)])[:, :left])
        left -= found[-1].shape[1]
    return found


def spread_windows(
    model: Model, entries: Sequence[Entry], tokens: int, window: int, joined: bool = False
) -> list[Tensor]:
    """Return up to `tokens` tokens for calibration, in windows spaced evenly over all the texts.

    If `joined`, they fill whole windows, and a longest comes last, where it sets the KV scales.
    """
    texts: Sequence[str] = as_strings(model.tokenizer, entries)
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
    found = _checked(model, _cut(found, window, joined), "calibration")
    return sorted(found, key=Tensor.numel) if joined else found


def samples(
    model: Model, texts: Sequence[Entry], tokens: int, window: int, joined: bool = False
) -> tuple[str, ...]:
    """Return `spread_windows` as strings, which is how the exporter is given them."""
    cut = sorted(spread_windows(model, texts, tokens, window, joined), key=Tensor.numel)
    return decoded(model.tokenizer, [ids[0].tolist() for ids in cut])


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
    ids = model.tokenizer(text, verbose=False).input_ids
    return torch.tensor([ids], dtype=torch.long)


def _cut(texts: Sequence[Tensor], window: int, joined: bool = False) -> list[Tensor]:
    if joined and texts:
        texts = [torch.cat(list(texts), dim=1)]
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
