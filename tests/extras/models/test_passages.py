"""Passages keep a user's text whole, and as text."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from labkit.extras.models.evaluation.comparison import as_evaluated
from labkit.extras.models.evaluation.passages import token_text, worst_passages
from labkit.extras.models.score import TokenScores
from tests.support.models import byte_tokenizer
from tests.support.needs import ROOT


def byte_fallback():
    """A tokenizer as SentencePiece's, which spells what it lacks in bytes."""
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def passages_of(text, kls):
    tokenizer = byte_tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    kl, ones, choices = torch.zeros(ids.shape[1] - 1), torch.ones(ids.shape[1] - 1), ids[0, 1:]
    kl[list(kls)] = torch.tensor([*kls.values()])
    scores = TokenScores(kl, ones, ones, choices, choices.roll(1), ones, ones)
    return worst_passages(tokenizer, [ids], {0: scores})


@pytest.mark.parametrize("make", [byte_tokenizer, byte_fallback])
def test_a_character_goes_to_the_token_that_completes_it(make):
    tokenizer = make()
    ids = tokenizer("a量化😀a").input_ids
    texts = [token_text(tokenizer, ids[:at], token) for at, token in enumerate(ids)]
    whole = {0: "a", 3: "量", 6: "化", 10: "😀", 11: "a"}
    assert texts == [whole.get(at, f"<{token}>") for at, token in enumerate(ids)]
    assert token_text(tokenizer, ids, 999) == "<999>"  # in the padding of a vocabulary


def test_passages_share_no_token_and_nan_is_worst():
    found = passages_of("abcdefghijklmnopqrstuvwxyz", {9: 2.0, 12: 1.5, 0: 1.0, 24: torch.nan})
    words = ["".join(each.token for each in passage.predictions) for passage in found]
    assert words == ["vwxyz", "ghijklm", "bcd"]
    assert [each.kl for each in found] == [torch.inf, 2, 1] and passages_of("abc", {0: 0.0}) == []


def test_only_one_passage_is_from_a_windows_opening():
    found = passages_of("abcdefghijklmnopqrstuvwxyz", {0: 3.0, 7: 2.0, 20: 1.0})
    assert [each.kl for each in found] == [3, 1]


def test_markup_dollars_and_control_characters_stay_text():
    stored = as_evaluated(ROOT / "tests" / "stored" / "evaluation-v1.json")
    passages = passages_of("<script>$x$\x1b[2J\u202e量\n\x07<b>ab", {24: 1.0})
    reading = stored.sources.reading.model_copy(update={"bundled": True})  # so a cell shows them
    sources = stored.sources.model_copy(update={"reading": reading})
    found = stored.model_copy(
        update={"passages": passages, "checkpoint": "<i>", "sources": sources}
    )
    text, page = repr(found), found._repr_html_()
    assert r"<script>$x$\x1b[2J\u202e" in text and r"'\x07'" in text
    assert all(line.isprintable() for line in (text + page).split("\n"))
    assert "&lt;script&gt;" in page and "<script>" not in page and "<i>" not in page
    assert page.startswith('<div class="tex2jax_ignore mathjax_ignore">')
