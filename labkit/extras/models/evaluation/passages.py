"""Find where an export departs most from the float model, and spell that out token by token."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from labkit.extras.models.score import TokenScores

_COUNT = 3
_BEFORE, _AFTER = 4, 2  # tokens on each side of the worst
_OPENING = 8  # tokens at a window's start, where a model has next to no context
_CONTEXT = 80  # characters
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what a tokenizer gives for part of a character
_MOST_BYTES = 4  # of a character in UTF-8


class Prediction(BaseModel):
    """A token of the text, and what each model would have put in its place."""

    model_config = ConfigDict(frozen=True)

    token: str
    float_choice: str
    float_chance: float  # the probability that the model gives its own choice
    choice: str
    chance: float
    agrees: bool
    kl: float


class Passage(BaseModel):
    """The tokens around one at which the KL is among the largest."""

    model_config = ConfigDict(frozen=True)

    window: int  # from 0
    start: int  # the place in that window of the first of `predictions`
    kl: float  # of the worst token
    context: str  # the end of the text before it
    predictions: list[Prediction]


def worst_passages(
    tokenizer: Any, judged: Sequence[Tensor], scores: Mapping[int, TokenScores]
) -> list[Passage]:
    """Return up to three passages that share no token, worst first. A KL of NaN counts as inf.

    The largest KLs tend to lie in the windows' openings, so only one passage is taken from those.
    """
    left = {at: scores[at].kl.nan_to_num(torch.inf, torch.inf) for at in sorted(scores)}
    found = []
    for _ in range(_COUNT):
        window = max(left, key=lambda at: float(left[at].max()))
        kl = left[window]
        peak = int(kl.argmax())
        if kl[peak] <= 0:
            break
        ids = judged[window][0].tolist()
        rows = range(max(peak - _BEFORE, 0), min(peak + _AFTER + 1, len(kl)))
        passage = Passage(
            window=window,
            start=rows[0] + 1,
            kl=float(kl[peak]),
            context=_whole_text(tokenizer, ids[: rows[0] + 1])[-_CONTEXT:].lstrip(_BROKEN),
            predictions=[_prediction(tokenizer, ids, scores[window], row) for row in rows],
        )
        found.append(passage)
        kl[max(peak - _BEFORE - _AFTER, 0) : peak + _BEFORE + _AFTER + 1] = 0
        if peak < _OPENING:
            for each in left.values():
                each[:_OPENING] = 0
    return found


def token_text(tokenizer: Any, before: list[int], token: int) -> str:
    """Return the characters that a token completes after the tokens `before`.

    A token that ends inside a character, or has no text, ends in its number, as "<172>".
    """
    start, whole = _whole_text(tokenizer, before), _decode(tokenizer, [*before, token])
    text = whole[len(start) :].rstrip(_BROKEN)
    return f"{text}<{token}>" if whole.endswith(_BROKEN) or not text else text


def _prediction(tokenizer: Any, ids: list[int], scores: TokenScores, row: int) -> Prediction:
    before, theirs, ours = ids[: row + 1], int(scores.float_choice[row]), int(scores.choice[row])
    return Prediction(
        token=token_text(tokenizer, before, ids[row + 1]),
        float_choice=token_text(tokenizer, before, theirs),
        float_chance=float(scores.float_chance[row]),
        choice=token_text(tokenizer, before, ours),
        chance=float(scores.chance[row]),
        agrees=theirs == ours and bool(scores.chance[row].isfinite()),
        kl=max(float(scores.kl[row].nan_to_num(torch.inf, torch.inf)), 0.0),
    )


def _whole_text(tokenizer: Any, ids: list[int]) -> str:
    """Return the text up to its last whole character.

    SentencePiece spoils a whole run of byte tokens if the last is cut, so shorter ones are tried.
    """
    ends = range(len(ids), max(len(ids) - _MOST_BYTES, -1), -1)
    return max((_decode(tokenizer, ids[:end]).rstrip(_BROKEN) for end in ends), key=len)


def _decode(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
