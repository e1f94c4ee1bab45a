"""A diagnosis on a host with an NPU, and of the traces that a virtual one writes."""

import shutil

import numpy as np
import pytest
import torch
import torch_npu

import labkit
from labkit.explorer.view import View
from labkit.studies import study_named
from tests.extras.kernels.test_diagnose import report
from tests.extras.kernels.test_dumps import QUANTIZER, write_dump

X = torch.tensor([[127, 0.5, 1.5, -2.5] * 8]).half()
TO_EVEN, AWAY = (np.int8([codes * 8]) for codes in ([127, 0, 2, -2], [127, 1, 2, -3]))


@pytest.mark.parametrize(("chip", "matches"), [("310P", True), ("A3", False)])
def test_the_default_chip_is_the_hosts(tmp_path, capsys, chip, matches):
    labkit.emulate(chip)
    found = labkit.diagnose("npu_dynamic_quant", (X,), {}, AWAY)
    assert (found.to_dict()["chip"], found.matches) == (chip, matches)
    form = View(study_named("diagnose"), operator="npu_dynamic_quant", input=X, observed=AWAY)
    assert form.compute().matches == matches and f"Ascend {chip}" in form.compute().origin
    write_dump(tmp_path, {QUANTIZER: ([X], {}, [torch.from_numpy(AWAY)])})
    assert report(tmp_path, capsys)[1]["matches"] == matches
    assert labkit.diagnose("npu_dynamic_quant", (X,), {}, TO_EVEN, "A2").matches


@pytest.fixture
def case(tmp_path):
    labkit.emulate("A2", trace=tmp_path / "calls")
    torch_npu.npu_dynamic_quant(X.npu())
    (folder,) = (tmp_path / "calls").iterdir()
    return folder


def test_an_unedited_trace_tests_nothing(tmp_path, capsys, case):
    copy = shutil.copytree(case, tmp_path / "copy", copy_function=shutil.copyfile)
    for arguments in ([case.parent], [case], [copy], [case, "--chip", "A3"]):
        code, found = report(arguments[0], capsys, *arguments[1:])
        assert (code, found["matches"]) == (1, None)
        assert "nothing was tested" in found["summary"].lower()
    shown = View(study_named("faults"), case=case).compute()
    assert not shown.matches and "nothing was tested" in shown.summary
    assert "npu_dynamic_quant" in shown.title


@pytest.mark.parametrize(("codes", "code"), [(TO_EVEN, 0), (AWAY, 1)])
def test_an_output_that_was_written_again_is_tested(capsys, case, codes, code):
    codes.tofile(case / "output" / "observed_y.bin")
    for path in (case.parent, case):
        exit_code, found = report(path, capsys)
        assert (exit_code, found["matches"]) == (code, not code)
    assert "not compared: scale" in found["summary"] and "virtual" not in found["observed_is"]


def test_a_trace_is_a_test_of_a_chip_with_other_kernels(capsys, case):
    assert report(case.parent, capsys, "--chip", "950")[0] == 0
    assert report(case.parent, capsys, "--chip", "310P")[1]["matches"] is False
