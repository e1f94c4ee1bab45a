import json

import pytest
from safetensors.torch import load_file

from labkit.metrics import steps_apart
from tests.snapshots import cases


def test_every_recipe_keeps_its_bits():
    found, stored = cases.outputs(), load_file(cases.OUTPUTS)
    assert found.keys() == stored.keys()
    for key, y in found.items():
        assert steps_apart(y, stored[key]).max() == 0, key


@pytest.mark.parametrize("case", cases.STUDIES, ids=lambda case: cases.key_of(*case))
def test_every_study_keeps_its_numbers(case):
    stored, found = json.loads(cases.NUMBERS.read_text())[cases.key_of(*case)], cases.numbers(*case)
    for name, value in stored.items():
        expected = pytest.approx(value, rel=1e-5, abs=1e-5) if isinstance(value, float) else value
        assert found[name] == expected, name
