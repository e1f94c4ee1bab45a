"""An operator is imported when it is first used."""

import inspect
import shutil

import pytest

import labkit
from labkit.ascend.child import run_python
from labkit.ascend.ops import operators
from tests.support.needs import ROOT

SCRIPT = """
import sys, torch, labkit
def show_loaded():
    ours = [name for name in sys.modules if name.startswith("labkit.")]
    print([name.rpartition(".")[2] for name in ours if ".ops." in name])
npu = labkit.backend("A2")
dir(npu)
show_loaded()
npu.npu_dynamic_quant(torch.ones(2, 32).half())
show_loaded()
"""
WITHOUT_EXTRAS = """
import torch, labkit
npu = labkit.backend("A2")
codes, _ = npu.npu_dynamic_quant(torch.ones(1, 2).half())
print(codes.tolist(), hasattr(npu, "npu_grouped_matmul"))
try:
    npu.npu_grouped_matmul([], [])
except labkit.LabError as error:
    print(error)
"""


def test_a_back_end_imports_no_operator_and_a_call_only_its_own():
    outcome = run_python(["-c", SCRIPT], 120)
    assert outcome.output.splitlines() == ["[]", "['dynamic_quant']"], outcome.detail


def test_every_operator_is_listed_with_its_help():
    npu = labkit.backend("A2")
    listed = dir(npu)
    for name, operator in operators().items():
        assert operator.name == name and name in listed
        assert getattr(npu, name).__doc__ == inspect.getdoc(operator)
    assert "smooth_scales" in inspect.signature(npu.npu_dynamic_quant).parameters
    with pytest.raises(labkit.LabError, match="npu_no_such_thing") as refusal:
        npu.npu_no_such_thing()
    assert "extras" not in str(refusal.value)


def test_without_the_extras_a_fused_operator_says_where_it_lives(tmp_path):
    shutil.copytree(ROOT / "labkit", tmp_path / "labkit", ignore=shutil.ignore_patterns("extras"))
    outcome = run_python(["-c", WITHOUT_EXTRAS], 120, folder=tmp_path)
    works, refusal = outcome.output.splitlines()
    assert works == "[[127, 127]] False"
    assert "npu_grouped_matmul" in refusal and "labkit/extras/fused" in refusal
