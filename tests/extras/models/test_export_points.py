"""A tuning's figure sets evaluated exports beside its plans."""

import json
from unittest.mock import Mock

import pytest

import labkit
from labkit.explorer.layout import on_screen
from labkit.explorer.records import _contents
from labkit.extras.models.evaluation.result import Evaluation
from labkit.extras.models.tune_result import as_tuned
from tests.support.figures import misplaced_words, words_of
from tests.support.needs import ROOT

STORED = ROOT / "tests" / "stored" / "tuning-v2.json"


def evaluation(**fields):
    usual = {"kl": 0.0123, "size_bytes": 2_500_000, "weight_only_share": 0.25, "tokens": 64}
    usual |= {"judged_sha256": "ours", "origin": "modelled", "dtype": "float16", "faulty": False}
    return Mock(Evaluation, **usual | {"rotated": True} | fields)


def test_exports_are_named_and_one_of_other_text_says_so(tmp_path):
    tuned = as_tuned(STORED)
    tuned = tuned.model_copy(update={"judged_sha256": "ours", "points": [tuned.points[0]] * 7})
    shown = tuned.with_exports(
        {"mine": evaluation(), "$v$": evaluation(judged_sha256="theirs", kl=0.5, faulty=True)}
    )
    (tmp_path / "tuning.json").write_text(json.dumps(shown.to_dict()))
    explorer = labkit.explore("tune", tuning=tmp_path / "tuning.json")
    screen = on_screen(explorer._view.sheet())
    words = words_of(screen, None)
    assert all(each in words for each in ("0.0123", "2.5 MB", "25.0%", "$v$ (other text)"))
    assert "mine (other" not in words and misplaced_words(screen, None) == []
    assert screen.summary.count("do not compare") == screen.summary.count("suspects a fault") == 1
    assert tuned.exports == []
    assert "yes" in words  # no plan here is rotated
    assert (
        misplaced_words(on_screen(labkit.explore("tune", tuning=tuned)._view.sheet()), None) == []
    )


@pytest.mark.parametrize("given", [{"a": evaluation(kl=None)}, {"a": "folder"}, [evaluation()]])
def test_an_export_needs_a_name_and_a_kl(given):
    with pytest.raises(labkit.LabError, match=r"has no KL|by name"):
        as_tuned(STORED).with_exports(given)


def test_a_stored_tuning_keeps_the_hash_that_earlier_records_hold():
    assert _contents(labkit.explore("tune", tuning=STORED)._view).startswith("f97ef3c16dfdcc6e")


def test_a_comparison_stands_for_its_exports_by_their_labels():
    shown = as_tuned(STORED).with_exports(
        labkit.open_result(STORED.with_name("comparison-v1.json"))
    )
    assert [each.name for each in shown.exports] == ["coarse", "fine", "damaged"]
