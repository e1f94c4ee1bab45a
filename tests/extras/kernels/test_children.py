"""Whatever can crash runs in a child: conformance probes, the doctor's check, and PyPTO."""

import json
import os
from importlib import import_module

import pytest
import torch

import labkit
from labkit.ascend.chips import CHIPS
from labkit.ascend.ops import operators
from labkit.ascend.ops.pypto_matmul import PyptoMatmul
from labkit.cli import main
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.view import View
from labkit.extras.kernels.probes import probes
from labkit.extras.kernels.simulation import missing_tool, simulate
from labkit.studies import study_named
from tests.support.needs import ROOT, tool

doctor = import_module("labkit.ascend.doctor")


def test_every_operator_has_a_probe_on_each_chip_that_offers_it():
    def runs(call, chip):
        try:
            call.verify(chip)
        except labkit.LabError:
            return False
        return bool(call.compute(chip))

    for chip in CHIPS.values():
        offered = {
            name for name, operator in operators().items() if chip.family in operator.evidence
        }
        assert {probe.call.name for probe in probes() if runs(probe.call, chip)} == offered


# What a child does first, in place of a faulty device.
FAULTS = {
    "wrong": "from labkit.ascend.operator import Operator as O; right = O.compute\n"
    "O.compute = lambda call, chip, keep: right(call, chip, keep, rounding='away')",
    "crash": "import ctypes, resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0))\n"
    "ctypes.string_at(0)",
    "hang": "import time; time.sleep(600)",
}
# The little of torch_npu that the doctor asks for.
TORCH_NPU = """
import os, types, torch
count = int("ASCEND_RT_VISIBLE_DEVICES" not in os.environ)
torch.npu = types.SimpleNamespace(
    is_available=lambda: count, device_count=lambda: count, get_device_name=lambda _: "Ascend910B4"
)
"""


@pytest.mark.parametrize(
    ("fault", "result", "detail"),
    [
        ("wrong", "differs", "Every mismatch is a tie"),
        ("crash", "crashed", "Segmentation fault"),
        ("hang", "timed out", "no result after 1 s"),
    ],
)
def test_a_crashing_child_is_a_row_and_the_capture_replays(
    monkeypatch, tmp_path, capsys, fault, result, detail
):
    (tmp_path / "sitecustomize.py").write_text(FAULTS[fault])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (tmp_path, ROOT))))
    out, limit = str(tmp_path / "capture.safetensors"), "1" if fault == "hang" else "120"
    options = ["--only", "npu_dynamic_quant: ties", "--timeout", limit, "--out", out, "--json"]
    assert main(["conform", "--backend", "A2", *options]) == 1
    report = json.loads(capsys.readouterr().out)
    (row,) = report["rows"]
    assert (row["result"], report["chip"]) == (result, "A2")
    assert detail in row["detail"] and report["machine"]["torch"]
    assert main(["conform", "--replay", out, "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == report


@pytest.fixture
def host(monkeypatch, tmp_path):
    """An Ascend host with matching versions and no CANN."""
    versions = {"torch": "2.7.1+cpu", "torch_npu": "2.7.1.post4"}
    (tmp_path / "torch_npu.py").write_text(TORCH_NPU)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(doctor, "versions", lambda: versions)
    monkeypatch.setattr(doctor, "_TOOLKITS", (str(tmp_path),))
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    return versions


def test_the_doctor_finds_a_device_and_mismatched_versions(host):
    host["torch"] = "2.9.0"
    report = labkit.doctor()
    assert report.backend == "measured on Ascend910B4, as A2"
    assert ["Install torch==2.7.1" in problem for problem in report.problems] == [True]


def test_the_doctor_names_the_variable_that_hides_the_devices(host, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "9")
    (problem,) = labkit.doctor().problems
    assert "ASCEND_RT_VISIBLE_DEVICES='9'" in problem


@pytest.mark.parametrize(
    ("installed", "advice"), [(False, "CANN is missing"), (True, "not sourced. Run `source")]
)
def test_the_doctor_tells_missing_cann_from_cann_not_sourced(
    host, monkeypatch, tmp_path, installed, advice
):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    if installed:
        (tmp_path / "cann").mkdir()
        (tmp_path / "cann" / "set_env.sh").touch()
    (problem,) = labkit.doctor().problems
    assert "libhccl.so" in problem and advice in problem


def test_the_real_kernel_compiles_and_its_simulated_times_are_plotted():
    tool(not missing_tool(), missing_tool())
    view = View(study_named("simulation"))
    result = view.compute()
    times = dict(zip(result.tiles.tile, result.tiles.time_us, strict=True))
    assert times["64x64x64"] > 2 * times["128x128x128"] > 0
    assert result.origin.startswith("simulated")
    timeline = Canvas().draw(view.sheet()).axes[1]
    assert len(timeline.collections) == result.numbers["cores"] > 1


def test_the_real_kernel_compiles_with_a_batch_a_bias_relu_and_channel_scales():
    tool(not missing_tool(), missing_tool())
    a, words = torch.ones(2, 128, 128, dtype=torch.int8), torch.ones(1, 1, 128, dtype=torch.int64)
    call = PyptoMatmul(
        a, a[:1], torch.half, bias=words[0].int(), scale=words, relu=True, a_trans=True
    )
    assert simulate(call).tasks
