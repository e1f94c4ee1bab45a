"""Graphs, ATB, the profiler, the vendor's test helpers and traces."""

import csv
import json
import unittest
import warnings

import numpy as np
import pytest
import torch
import torch_atb
import torch_npu
from torch_npu.testing import common_utils, testcase

import labkit
from labkit.cli import main
from labkit.explorer.view import View
from labkit.extras.kernels.diagnosis.cases import observed_origin
from labkit.studies import study_named


def test_a_capture_does_not_run_and_a_replay_reads_the_tensors_as_they_are_then():
    x, runs = torch.tensor([[1.0, 2.0]]).half().npu(), torch.zeros(1).npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        codes, scale = torch_npu.npu_dynamic_quant(x * 2)
        runs += 1
    assert (runs.item(), scale.isnan().item()) == (0, True)
    x.copy_(torch.tensor([[63.5, -5]]))
    graph.replay()
    graph.replay()
    assert (codes.tolist(), scale.item(), runs.item()) == ([[127, -10]], 1, 2)


def test_a_capture_by_hand_needs_a_side_stream_and_no_wait():
    x, graph = torch.ones(2).npu(), torch_npu.npu.NPUGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch_npu.npu.stream(torch_npu.npu.Stream()):
        graph.capture_begin()
        y = x + 1
        for wait in (y.cpu, y.sum().item, torch.npu.synchronize, y.nonzero):
            with pytest.raises(RuntimeError, match="capture does not allow"):
                wait()
        graph.capture_end()
    x.fill_(4)
    graph.replay()
    assert y.tolist() == [5, 5]


def test_an_atb_operation_freed_before_the_wait_gets_a_warning():
    param = torch_atb.LinearParam()
    param.has_bias, param.out_data_type = False, torch_atb.AclDataType.ACL_BF16
    inputs = [t.npu() for t in (torch.ones(1, 4).char(), torch.ones(2, 4).char(), torch.ones(2))]
    with pytest.warns(RuntimeWarning, match="segmentation fault"):
        torch_atb.Operation(param).forward(inputs)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        operation = torch_atb.Operation(param)
        (y,) = operation.forward(inputs)
        torch.npu.synchronize()
        del operation
    assert (y.tolist(), seen) == ([[4, 4]], [])


def test_the_profiler_lists_the_active_step_with_shapes_and_no_times(tmp_path, capsys):
    profiler = torch_npu.profiler
    inputs = [torch.ones(rows, 8).half().npu() for rows in (1, 2, 3, 4)]
    with profiler.profile(
        activities=[profiler.ProfilerActivity.NPU],
        schedule=profiler.schedule(wait=1, warmup=1, active=1, repeat=1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
    ) as session:
        for x in inputs:
            torch_npu.npu_dynamic_quant(x + x)
            session.step()
    (file,) = tmp_path.rglob("*.csv")
    rows = [(r["Name"], r["Input Shapes"]) for r in csv.DictReader(file.read_text().splitlines())]
    assert rows == [("aten::add", "3,8;3,8"), ("npu_dynamic_quant", "3,8")]
    assert main(["profile", str(tmp_path)]) == 2 and "virtual NPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "wrong", "by", "passes"),
    [
        (torch.float16, 10, 1.0, True),  # a thousandth of the values may be off by any amount
        (torch.float16, 11, 1.0, False),
        (torch.float16, 10_000, 2**-10, True),
        (torch.float32, 2, 1.0, False),
        (torch.bfloat16, 1, 2**-7, False),
    ],
)
def test_assert_rtol_equal_has_the_vendors_rule(dtype, wrong, by, passes):
    x = torch.ones(10_000, dtype=dtype)
    y = x + by * (torch.arange(10_000) < wrong)
    try:
        testcase.TestCase().assertRtolEqual(x.npu(), y.to(dtype))
    except AssertionError:
        assert not passes
    else:
        assert passes


def test_assert_equal_takes_an_absolute_tolerance():
    case, x = testcase.TestCase(), torch.tensor([100.0]).npu()
    case.assertEqual(x, torch.tensor([100.5]), 0.5)
    with pytest.raises(AssertionError):
        case.assertEqual(x, torch.tensor([100.5]))


def test_supported_devices_and_common_tensors():
    test = common_utils.SupportedDevices(["Ascend910B"])(lambda: "ran")
    assert test() == "ran"
    labkit.emulate("A3")
    with pytest.raises(unittest.SkipTest):
        test()
    torch.npu.config.allow_internal_format = True
    host, device = common_utils.create_common_tensor([np.float16, 29, (4, 4)], 2, 3)
    assert host.equal(device.cpu()) and host.min() >= 2 and torch_npu.get_npu_format(device) == 29


def test_a_trace_saves_cases_that_say_they_are_modelled(tmp_path, capsys):
    labkit.emulate("A2", trace=tmp_path / "calls")
    x = torch.tensor([[127, 0.5, 1.5]]).half()
    torch_npu.npu_dynamic_quant(x.npu())
    (case,) = (tmp_path / "calls").iterdir()
    assert main(["diagnose", str(case), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["matches"] is None
    assert observed_origin(case) == "modelled on a virtual Ascend A2"
    shown = View(study_named("faults"), case=case).compute()
    assert "output is modelled on a virtual" in shown.origin
    assert labkit.load(case, "input").equal(x)
    assert labkit.load(case, "observed.y").tolist() == [[127, 0, 2]]
    with pytest.raises(labkit.LabError, match="not an empty folder"):
        labkit.emulate("A2", trace=tmp_path / "calls")


def test_a_trainer_can_restore_every_devices_random_state():
    states = torch.npu.random.get_rng_state_all()
    first = torch.rand(4, device="npu")
    torch.npu.set_rng_state_all(states)
    assert len(states) == 2 and torch.rand(4, device="npu").equal(first)
