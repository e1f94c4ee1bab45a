"""A stored document with a fault gets an error that names the key."""

import json
import random
import shutil
from contextlib import suppress

import pytest

import labkit
from labkit.cli.settings import open_view
from labkit.explorer.view import View
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.models.survey_result import as_survey
from labkit.extras.models.tune_result import as_tuned
from tests.support.needs import ROOT

STORED = ROOT / "tests" / "stored"
ODD = [None, True, -1, 0.5, 2**70, "", "text", [], [[]], [-1], {}, {"a": 1}]


def open_record(file):
    return open_view(str(file), [], [])


def open_case(file):
    labkit.load(file, "observed.y")
    return read_case(file)


def copy_of(name, folder):
    """The sample's document, in a place where it can be changed."""
    if (STORED / name).is_file():
        return shutil.copy(STORED / name, folder / name)
    return next(shutil.copytree(STORED / name, folder / name).glob("*.json"))


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node[:2]):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@pytest.mark.parametrize(
    ("name", "read", "keys"),
    [
        ("record-v1", open_record, ["inputs", "x", "paths"]),
        ("case-v1", open_case, ["observed", "y", "shape"]),
        ("survey-v3.json", as_survey, ["ranking", 0, "kl"]),
    ],
)
def test_the_error_names_the_key(tmp_path, name, read, keys):
    file = copy_of(name, tmp_path)
    document = node = json.loads(file.read_bytes())
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = "text"
    file.write_text(json.dumps(document))
    with pytest.raises(labkit.LabError, match=".".join(map(str, keys))):
        read(file)


def test_a_bug_of_ours_is_not_called_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(View, "sweep", lambda *_: {}["ours"])
    with pytest.raises(KeyError):
        open_record(copy_of("record-v1", tmp_path))


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("record-v1", open_record),
        ("record-v2", open_record),
        ("case-v1", open_case),
        ("case-v2", open_case),
        ("survey-v3.json", as_survey),
        ("tuning-v1.json", as_tuned),
    ],
)
def test_any_one_change_opens_or_is_refused(tmp_path, name, read):
    file, draw, opened = copy_of(name, tmp_path), random.Random(0), 0
    good = file.read_bytes()
    for _ in range(150):
        document = json.loads(good)
        node, key = draw.choice(list(places(document)))
        node[key] = draw.choice(ODD)
        if draw.random() < 0.2:
            del node[key]
        file.write_text(json.dumps(document))
        with suppress(labkit.LabError):
            opened += read(file) is not None
    assert 0 < opened < 150
