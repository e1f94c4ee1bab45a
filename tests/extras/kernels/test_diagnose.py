"""Worked diagnoses, and saved cases."""

import json

import numpy as np
import pytest
import torch

import labkit
from labkit.cli import main
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.kernels.diagnosis.diagnose import examine, region
from tests.support.kernels.core import KERNELS

ONE = torch.ones(1)


def int8(values):
    return torch.tensor(values, dtype=torch.int8)


def quantized(x, observed):
    return labkit.diagnose(
        "npu_quantize", (torch.as_tensor(x), ONE, None, torch.qint8), {}, observed
    )


def report(path, capsys, *options):
    code = main(["diagnose", str(path), "--json", *options])
    return code, json.loads(capsys.readouterr().out)


def test_every_mismatch_is_a_tie():
    found = quantized([0.5, 1.5, 2.5, -2.5], int8([1, 2, 3, -3]))
    assert found.causes == ["tie-rule"] and "Every mismatch is a tie" in repr(found)


@pytest.mark.parametrize(
    ("y", "causes"),
    [([1.5, -1.25], []), ([13.5, 2.25], ["bias-missing"]), ([-10.5, -4.75], ["bias-twice"])],
)
def test_a_bias_lost_or_doubled(y, causes):
    args = int8([[12, 14, 8, 11]]), int8([[1, 2, 3, 4], [-1, 0, 1, 2]]).T, ONE / 8
    options = {"bias": torch.tensor([-96, -28], dtype=torch.int32), "output_dtype": torch.half}
    assert labkit.diagnose("npu_quant_matmul", args, options, np.float16([y])).causes == causes


def test_two_faults_together_are_found_as_a_pair():
    (finding,) = quantized([0.5, -2.5, 0.7, -200.0], int8([1, -3, 1, -127])).findings
    assert finding.causes == ("tie-rule", "narrow-range")


def test_causes_that_the_data_cannot_separate_are_listed_together():
    assert quantized([1.5, 3.5], int8([1, 3])).causes[0] == "truncation"
    found = labkit.diagnose(
        "npu_dynamic_quant", (torch.tensor([[127, 0.5] * 16]).half(),), {}, int8([[127, 1] * 16])
    )
    assert found.causes == ["tie-rule", "other-chip"] and "cannot separate" in repr(found)


def test_either_order_of_the_per_token_scales_matches():
    a, b = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((512, 32), (32, 512)))
    args, options = (
        (a, b, torch.rand(512)),
        {"pertoken_scale": torch.rand(512), "output_dtype": torch.half},
    )
    y = labkit.backend("A2", token_scale_first=True).npu_quant_matmul(*args, **options)
    found = labkit.diagnose("npu_quant_matmul", args, options, y)
    assert found.matches and "as they may" in found.summary


def test_an_output_of_another_shape_is_refused():
    with pytest.raises(labkit.LabError, match=r"shape \[3\].*\[2\]"):
        quantized([1.0, 2.0], int8([1, 2, 3]))


def test_a_case_holds_the_failing_rows_as_bare_files(tmp_path, capsys):
    x = torch.full((50, 4), 1.25)
    x[[7, 30], 1] = 2.5
    folder = quantized(x, (x + 0.5).floor().char()).save(tmp_path / "案例")
    assert (
        np.fromfile(folder / "input/input.bin", np.float32).tolist() == [1.25, 2.5, 1.25, 1.25] * 2
    )
    assert np.fromfile(folder / "output/golden_y.bin", np.int8).tolist() == [1, 2, 1, 1] * 2
    code, found = report(folder, capsys)
    assert (code, found["causes"][0]) == (1, "tie-rule")
    with pytest.raises(labkit.LabError, match="not an empty folder"):
        quantized(x, x.char()).save(folder)


def spoiled(place):
    y = torch.ones(64, 96, dtype=torch.int8)
    y[place] = 77
    return quantized(torch.ones(64, 96), y)


def test_the_verdict_is_the_summary_without_its_subject():
    found = spoiled(np.s_[48:])
    assert found.verdict == "1,536 of 6,144 values differ, in y."
    assert found.summary == f"npu_quantize, against the CPU model of A2: {found.verdict}"


@pytest.mark.parametrize(
    ("place", "words"),
    [(np.s_[48:], "lie in rows 48..63 of"), (np.s_[48:, 8:16], "the call's rows 48..63.")],
)
def test_a_case_keeps_the_calls_row_numbers_however_often_it_is_saved(tmp_path, place, words):
    found = spoiled(place)
    for name in ("first", "second"):
        trial = read_case(found.save(tmp_path / name))
        found = examine(trial)
        assert len(trial.rows) < 64 and trial.rows[-16:].tolist() == list(range(48, 64))
        assert words in found.findings[0].evidence


@pytest.mark.parametrize("rows", [[0], "all", [0.5] * 56, [3] * 56, list(range(-1, 55))])
def test_row_numbers_that_do_not_fit_the_case_are_refused(tmp_path, rows):
    file = spoiled(np.s_[48:]).save(tmp_path) / "case.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"rows": rows}))
    with pytest.raises(labkit.LabError, match=r"ascending order|fault at rows"):
        read_case(file)


def test_tail_tiles_along_both_axes_are_named_as_an_l():
    wrong = torch.zeros(40, 40, dtype=torch.bool)
    wrong[24:], wrong[:, 24:] = True, True
    assert (
        region(wrong) == "all 1,024 mismatches lie in rows 24..39, plus columns 24..39 of 40 x 40"
    )


@pytest.mark.parametrize("name", [name for name, (_, faults) in KERNELS.items() if faults])
def test_a_case_of_any_operator_gives_its_diagnosis_again(tmp_path, capsys, name):
    make, faults = KERNELS[name]
    case, fault = (
        make(np.random.default_rng(0)),
        "truncation" if "truncation" in faults else faults[0],
    )
    found = labkit.diagnose(case.operator, case.args, case.kwargs, case.outputs(fault), case.chip)
    assert fault in report(found.save(tmp_path), capsys)[1]["causes"]
    assert labkit.explore("faults", case=tmp_path).numbers["mismatches"] > 0
