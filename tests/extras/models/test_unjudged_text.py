"""A result says when its text went on past what was judged. Here a byte is a token."""

import pytest

import labkit
from tests.support.exports import export_of
from tests.support.models import byte_tokenizer, tiny_model

TEXT = "Rain fell on the quiet harbour all that week, and no boat went out."[:64]


def survey(model, _, **options):
    return labkit.survey(model, calibration_tokens=64, **options)


def tune(model, _, **options):
    return labkit.tune(model, max_kl=0.1, calibration_tokens=64, **options)


def compare(model, folder, **options):
    exports = [export_of(model, folder / str(top), top) for top in (127, 7)]
    return labkit.evaluate(exports, model, **options)


@pytest.mark.parametrize("run", [survey, tune, compare])
@pytest.mark.parametrize(
    ("text", "is_cut"), [(TEXT, False), (TEXT + ".", True), ([TEXT, "A second text."], True)]
)
def test_a_text_that_goes_on_gets_a_note(tmp_path, run, text, is_cut):
    found = run(tiny_model(), tmp_path, text=text, tokens=64, tokenizer=byte_tokenizer())
    assert ("Only the first 64 tokens of the text were judged" in " ".join(found.notes)) is is_cut
