"""A quantizer is a setting like any other: in controls, sweeps, code, pins and records."""

import json
import math

import pytest
import torch

import labkit
from labkit import Quantizer
from labkit.cli import main
from labkit.explorer.widgets.session import SavedView
from tests.support.figures import words_of
from tests.support.studies import view

# With the identity for a weight, the output's error is that of x, whose energy is 202.3125.
LAYER = {"x": torch.tensor([[14, 0.25, 2.5, 0]]), "weight": torch.eye(4)}
INT4 = Quantizer("int", bits=4)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def decibels(noise):
    return pytest.approx(10 * math.log10(202.3125 / noise), abs=1e-3)


def whole_numbers(values):
    return values.round()


@pytest.mark.parametrize(
    ("changes", "noise"),
    [
        ({"x_quantizer": INT4}, 0.3125),  # a step of 2
        ({"x_quantizer": {"bits": 4}}, 0.3125),
        ({"x_quantizer.bits": "4", "x_quantizer.clip": "0.5"}, 49.3125),  # 14 clips to 7
        ({"x_quantizer.format": "-1, 0, 0.5, 1"}, 6.3125),  # only 14 is not lost
        ({"x_quantizer": [-1, 0, 0.25, 1]}, 1.0625),  # 2.5 goes to 3.5
        # E2M0 has 0, 1, 2 and 4, so 2.5 goes to 3.5 again.
        ({"x_quantizer.format": "e2m3", "x_quantizer.mantissa_bits": 0}, 1.0625),
        ({"x_quantizer": whole_numbers}, 0.3125),
    ],
)
def test_each_way_to_give_a_quantizer_computes_and_comes_back_from_its_code(changes, noise):
    explorer = labkit.explore("matmul", **LAYER, **changes)
    assert explorer.numbers["sqnr_db"] == decibels(noise)
    assert eval(explorer.code).settings == explorer.settings


def test_only_the_parts_with_an_effect_show_and_none_blocks_a_move():
    found = view("matmul", x_quantizer=Quantizer(bits=4, symmetric=False), **LAYER)
    assert found.relevant["x_quantizer.bits"] == 4 and "x_quantizer.seed" not in found.relevant
    found.update(**{"x_quantizer.format": "e3m4", "x_quantizer.rounding": "stochastic"})
    assert found.settings.x_quantizer == Quantizer("e3m4", rounding="stochastic")
    assert found.relevant["x_quantizer.exponent_bits"] == 3
    assert "x_quantizer.seed" in found.relevant and "x_quantizer.bits" not in found.relevant
    found.update(**{"x_quantizer.format": "none"})
    assert [name for name in found.relevant if "x_quantizer" in name] == ["x_quantizer.format"]
    assert eval(found.code).settings == dict(found.settings)  # custom, with no quantizer at all


def test_a_pin_and_the_footer_name_the_parts():
    found = view("matmul", x_quantizer=INT4, **LAYER)
    assert "x_quantizer(format=int, bits=4, granularity=token)" in words_of(found.sheet())
    found.pin()
    found.update(**{"x_quantizer.clip": 0.5})
    assert found.sheet().title == "A (pinned) against B: x clip 1 → 0.5"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x_quantizer.bit": 4}, "Did you mean x_quantizer.bits"),
        ({"x_quantizer.bits": 99}, "x_quantizer: bits is 99"),
        ({"x_quantizer.bits": "many"}, "x_quantizer.bits is 'many'"),
        ({"x_quantizer.format": "1 two"}, "Give numbers"),
        ({"x_quantizer": 4}, "must be a labkit.Quantizer"),
        ({"x_quantizer": whole_numbers, "x_quantizer.bits": 4}, "whole_numbers, which has no bits"),
    ],
)
def test_a_bad_quantizer_is_refused_by_name(changes, message):
    with pytest.raises(labkit.LabError, match=message):
        view("matmul", **changes)


def test_a_record_holds_a_quantizer_whole_and_a_function_by_name(tmp_path, capsys):
    explorer = labkit.explore("matmul", x_quantizer=INT4, weight_quantizer=whole_numbers, **LAYER)
    assert explorer.settings["x_quantizer"] == INT4
    assert explorer.settings["weight_quantizer"] is whole_numbers
    explorer.export("a.png", inputs=True)
    record = json.loads((tmp_path / "a.json").read_text())
    assert record["settings"]["weight_quantizer"] == {"function": "whole_numbers"}
    assert record["settings"]["x_quantizer"].keys() == Quantizer.model_fields.keys()
    assert main(["run", "a.json"]) == 2
    assert "needs the function whole_numbers as weight_quantizer" in capsys.readouterr().err
    flags = "--set weight_quantizer=none --set x_quantizer.clip=0.5 --json"
    assert main(["run", "a.json", *flags.split()]) == 0
    assert json.loads(capsys.readouterr().out)["numbers"]["sqnr_db"] == decibels(49.3125)
    cell = view("matmul", x_quantizer=whole_numbers, **LAYER)
    assert SavedView(record).open(cell.study, [cell]).settings == explorer._view.settings


def test_a_sweep_takes_a_part_or_whole_quantizers():
    table = labkit.sweep("matmul", {"x_quantizer.clip": [0.5, 1]}, x_quantizer=INT4, **LAYER).table
    assert list(table.columns[:3]) == ["case", "x_quantizer.clip", "seed"]
    assert list(table.sqnr_db) == [decibels(49.3125), decibels(0.3125)]
    sweep = labkit.sweep("matmul", {"x_quantizer": [Quantizer([-1, 0, 1]), whole_numbers]}, **LAYER)
    assert list(sweep.table.sqnr_db) == [decibels(6.3125), decibels(0.3125)]
    assert eval(sweep.code).table.equals(sweep.table) and sweep.export("a.png")
