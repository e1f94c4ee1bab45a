"""`labkit emulate`, from outside."""

import subprocess
import sys

import pytest
from torch.utils import backend_registration

import labkit
from labkit.cli import main
from tests.support.needs import ROOT, tool

SET_UP = "_setup_privateuseone_for_python_backend"


def emulate(*arguments, folder=ROOT):
    tool(hasattr(backend_registration, SET_UP), "the virtual NPU needs a newer torch")
    command = [sys.executable, "-m", "labkit", "emulate", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_the_tests_that_need_the_virtual_npu(marks, tmp_path):
    options = "-q", "-m", marks, f"--basetemp={tmp_path}"
    done = emulate("-m", "pytest", *options, "tests/extras/virtual/emulated")
    assert done.returncode == 0, done.stdout[-6000:]


def test_a_script_gets_its_arguments_and_neighbours_and_sets_the_exit_code(tmp_path):
    (tmp_path / "neighbour.py").write_text("CODE = 7")
    (tmp_path / "script.py").write_text(
        "import sys, torch, torch_npu, neighbour\n"
        "print(__name__, sys.argv[1:], torch.npu.get_device_name())\n"
        "sys.exit(neighbour.CODE)"
    )
    done = emulate("--chip", "310P", tmp_path / "script.py", "--chip", "x", "-m")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--chip', 'x', '-m'] Ascend310P3\n")
    assert "modelled" in done.stderr


def test_bad_arguments_start_nothing(capsys):
    assert main(["emulate", "absent.py"]) == main(["emulate", "--chip", "X", __file__]) == 2
    assert "Unknown chip" in capsys.readouterr().err and "torch_npu" not in sys.modules


def test_a_loaded_torch_npu_is_never_hidden(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", object())
    with pytest.raises(labkit.LabError, match="real torch_npu is loaded"):
        labkit.emulate()


def test_an_old_torch_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    monkeypatch.delattr(backend_registration, SET_UP, raising=False)
    with pytest.raises(labkit.LabError, match=r"too old.*LABKIT_ROUTE=venv"):
        labkit.emulate()


@pytest.mark.parametrize("task", ["time_us", "profile", "replay"])
def test_the_cpu_model_invents_no_timings(task):
    with pytest.raises(labkit.LabError, match="needs an Ascend NPU"):
        getattr(labkit.backend("A2"), task)(print, 1)
