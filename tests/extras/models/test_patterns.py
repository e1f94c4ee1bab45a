"""The expected matches are those of wcmatch's fnmatch with BRACE, which msModelSlim calls."""

import pytest

from labkit import LabError
from labkit.extras.models.patterns import matches, unmatched

LAYERS = ["h.1.q_proj", "h.1.k_proj", "h.2.q_proj", "h.12.q_proj"]


@pytest.mark.parametrize(
    ("patterns", "named"),
    [
        ([], []),
        (["q_proj", "h.1", "*.Q_PROJ"], []),
        (["h.1.k_proj", "*.12.*"], ["h.1.k_proj", "h.12.q_proj"]),
        (["h.?.q*"], ["h.1.q_proj", "h.2.q_proj"]),
        (["h.[!1].*"], ["h.2.q_proj"]),
        (["h.[^1].*"], ["h.2.q_proj"]),
        (["h.1.{q,k}_proj"], ["h.1.q_proj", "h.1.k_proj"]),
        (["h.{2..12}.{q,v}_proj"], ["h.2.q_proj", "h.12.q_proj"]),
    ],
)
def test_patterns_name_the_layers_that_the_exporter_takes(patterns, named):
    assert [layer for layer in LAYERS if matches(layer, patterns)] == named


def test_idle_patterns_are_listed_once_and_in_order():
    patterns = ["*.fc2", "h.1.q_proj", "*.fc1", "*.{k,v}_proj", "*.fc2"]
    assert unmatched(patterns, LAYERS) == ["*.fc2", "*.fc1"]


def test_braces_that_give_too_many_names_are_refused():
    with pytest.raises(LabError, match="over 1,000 names"):
        matches("h.1.q_proj", ["{0..9999}.{0..9999}.{0..9999}"])
