"""What surveys, tunings and plans give away, and what they keep."""

import json
import os

import pytest

import labkit
from labkit.cli import main
from labkit.extras.models.survey_result import as_survey
from labkit.extras.models.tune_result import as_tuned
from tests.support.models import byte_tokenizer, saved, tiny_model

MARKER, LAYER = "zebrafish", "model.layers.0.mlp.down_proj"
TEXT = f"A {MARKER} swims in the judged text, and is not to be seen elsewhere."
CALIBRATION = f"Calibrate on this private line about one {MARKER}, with care."
TOKENS = json.dumps(byte_tokenizer()(MARKER).input_ids, separators=(",", ":"))[1:-1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp(MARKER) / MARKER)


@pytest.fixture
def private(tmp_path):
    file = tmp_path / MARKER / "texts.txt"
    file.parent.mkdir()
    file.write_text(CALIBRATION)
    file.chmod(0o600)
    before = os.umask(0o022)
    yield file
    os.umask(before)


def leaks(text):
    return MARKER in text or TOKENS in "".join(text.split())


@pytest.mark.parametrize("study", ["survey", "tune"])
def test_an_export_holds_texts_only_when_asked_and_replays_without(study, model, private, tmp_path):
    if study == "survey":
        given = {"survey": labkit.survey(model, TEXT, calibration=private)}
    else:
        given = {"tuning": labkit.tune(model, TEXT, calibration=private, max_kl=1)}
    explorer = labkit.explore(study, **given)
    for name, inputs in (("plain", False), ("whole", True)):
        explorer.export(tmp_path / name / "f.svg", inputs=inputs)
        assert any(leaks(file.read_text()) for file in (tmp_path / name).iterdir()) == inputs
    assert not leaks(repr(given)) and not leaks(repr(explorer))
    private.unlink()
    assert main(["run", str(tmp_path / "plain/f.json"), f"--out={tmp_path / 'f.svg'}"]) == 0
    assert (tmp_path / "f.svg").read_bytes() == (tmp_path / "plain/f.svg").read_bytes()


def test_without_tokens_a_layer_opens_from_the_same_texts(model, private, tmp_path):
    found = labkit.survey(model, TEXT, calibration=private)
    found.save(tmp_path / "s.json", inputs=False)
    stored = as_survey(tmp_path / "s.json")
    for wrong in (None, TEXT.upper()):
        with pytest.raises(labkit.LabError, match="only a hash of its judged text"):
            stored.layer(LAYER, wrong)
    for key in ("x", "calibration"):
        assert stored.layer(LAYER, TEXT)[key].equal(found.layer(LAYER)[key])
    own = labkit.survey(model, tokens=64, calibration_tokens=64)
    assert as_survey(own.to_dict()).layer(LAYER)["x"].equal(own.layer(LAYER)["x"])


def test_copies_of_a_private_text_are_private_and_name_no_folder(model, private, tmp_path):
    labkit.survey(model, calibration=private, tokens=64).save(tmp_path / "s.json")
    as_survey(tmp_path / "s.json").save(tmp_path / "again.json")
    plan, data = labkit.tune(model, calibration=private, tokens=64, max_kl=1).save(
        tmp_path / "plan.yaml"
    )
    labkit.survey(model, plan=plan, tokens=64).save(tmp_path / "planned.json")
    surveys = [tmp_path / f"{name}.json" for name in ("s", "again", "planned")]
    assert {file.stat().st_mode & 0o777 for file in (*surveys, data)} == {0o600}
    for file in (*surveys, plan):
        assert MARKER not in file.read_text() and tmp_path.parent.name not in file.read_text()


def test_json_output_has_no_texts_and_finds_the_plans(
    model, private, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    flags = [str(model), f"--calibration={private}", "--tokens=64", "--json"]
    assert main(["survey", *flags]) == 0 and not leaks(capsys.readouterr().out)
    assert main(["tune", *flags, "--max-kl=1", "--out=plan.yaml"]) == 0
    printed = capsys.readouterr().out
    assert not leaks(printed) and as_tuned(json.loads(printed)).calibration == (CALIBRATION,)


def test_tuning_on_a_plans_own_texts_keeps_them(model, tmp_path):
    plan, data = tmp_path / "plan.yaml", tmp_path / "plan.calibration.json"
    command = ["tune", str(model), "--max-kl=1", "--tokens=64", f"--out={plan}"]
    assert main([*command, "--calibration-tokens=256"]) == 0
    before = data.read_bytes()
    assert main([*command, f"--calibration={data}", "--calibration-tokens=32"]) == 0
    (other,) = tmp_path.glob("plan.calibration-*.json")
    assert data.read_bytes() == before and f"dataset: {other.name}" in plan.read_text()
