"""The NPU back end's wiring, against a stand-in. None of this shows what a chip computes."""

from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit.backends.npu import NpuBackend
from labkit.data.profiles import read_profile
from labkit.explorer.view import View
from labkit.ops.pypto_matmul import operator as pypto_operator
from labkit.studies import study_named

A, WEIGHT, SCALE = (
    torch.ones(3, 7, dtype=torch.int8),
    torch.ones(9, 7, dtype=torch.int8),
    torch.ones(9),
)


def test_without_a_device_the_default_is_a_labelled_model(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_DEVICES", "")
    npu = labkit.backend()
    assert not npu.measured and "modelled on the CPU as Ascend A2" in repr(npu)
    with pytest.raises(labkit.LabError, match="0 are visible"):
        labkit.backend("npu:0")


@pytest.mark.parametrize("task", ["time_us", "profile", "replay"])
def test_the_model_invents_no_timings(task):
    with pytest.raises(labkit.LabError, match="needs an Ascend NPU"):
        getattr(labkit.backend("A2"), task)(print, 1)


@pytest.mark.parametrize(
    ("device", "chip"),
    [
        ("Ascend310P3", "310P"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9391", "A3"),
        ("Ascend950PR", "950"),
    ],
)
def test_a_device_gets_its_chips_contract(stand_in, monkeypatch, device, chip):
    monkeypatch.setenv("STAND_IN_DEVICES", device)
    npu = labkit.backend()
    assert (npu.chip.name, npu.label) == (chip, f"measured on {device} (npu:0)")


def test_a_first_generation_910_is_not_taken_for_a2(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_DEVICES", "Ascend910B")
    with pytest.raises(labkit.LabError, match="no contract for Ascend910B"):
        labkit.backend("npu")


def test_the_contract_is_checked_before_the_launch(stand_in):
    with pytest.raises(labkit.ContractError):
        labkit.backend("npu").npu_dynamic_quant(torch.ones(2, 2))
    assert stand_in.calls == []


def test_a_call_reaches_the_chosen_device_with_its_strides_and_no_defaults(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_DEVICES", "Ascend910B4,Ascend910B4")
    labkit.backend("npu:1").npu_quant_matmul(A, WEIGHT.T, SCALE, output_dtype=torch.half)
    ((name, args, kwargs),) = stand_in.calls
    assert (name, args[1].stride(), kwargs) == (
        "npu_quant_matmul",
        (1, 7),
        {"output_dtype": torch.half},
    )
    assert stand_in.moved_to == {"npu:1"}


def test_the_late_launch_of_the_stand_in_catches_a_freed_operation(stand_in):
    import torch_atb

    torch_atb.Operation(torch_atb.LinearParam()).forward([A, WEIGHT])
    with pytest.raises(RuntimeError, match="use after free"):
        torch.npu.synchronize()


@pytest.mark.parametrize(
    ("scale", "options", "inputs"),
    [
        (SCALE, {"out_dtype": torch.bfloat16}, [torch.float32]),
        (SCALE.long(), {"out_dtype": torch.half, "bias": SCALE.int()}, [torch.int32, torch.int64]),
        (SCALE, {"out_dtype": torch.half, "pertoken_scale": SCALE[:3]}, [torch.float32] * 2),
    ],
)
def test_atb_keeps_its_operation_and_inputs_until_the_launch(stand_in, scale, options, inputs):
    import torch_atb

    # A strided weight makes a temporary copy, which must live as long as the Operation.
    y = labkit.backend("npu").atb_linear(A, WEIGHT.T.contiguous().T, scale, **options)
    assert stand_in.queue == [] and y.eq(1).all()
    ((param, dtypes),) = torch_atb.launches
    assert dtypes == [torch.int8, torch.int8, *inputs]
    assert (param["has_bias"], param["out_data_type"]) == ("bias" in options, options["out_dtype"])
    assert ("quant_mode" in param) == ("pertoken_scale" in options)


def test_pypto_launches_each_batch_on_the_device_of_its_variable(stand_in, monkeypatch):
    def build(*_, **__):
        return lambda a, b, bias, words, out: out.copy_(a.int() @ b.int())

    monkeypatch.setenv("STAND_IN_DEVICES", "Ascend910B4,Ascend910B4")
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "1")
    monkeypatch.setattr(pypto_operator, "build_kernel", build)
    npu = labkit.backend("npu:0")
    monkeypatch.setattr(npu, "load", str)
    a, b = torch.randint(9, (2, 1, 3, 4)).char(), torch.randint(9, (1, 3, 4, 5)).char()
    assert npu.pypto_matmul(a, b, torch.int32).equal(a.int() @ b.int())
    assert stand_in.moved_to == {"npu:1"}


def test_the_profiler_runs_its_schedule_at_level_1(stand_in, tmp_path):
    folder = labkit.backend("npu").profile(lambda: None, tmp_path)
    options = stand_in.events[0]
    assert options["experimental_config"] == {"profiler_level": "Level1"}
    assert options["schedule"] == dict.fromkeys(
        ("wait", "warmup", "active", "repeat", "skip_first"), 1
    )
    assert stand_in.events[2:] == ["synchronize", "step"] * 5
    assert read_profile(folder).operators[0].type == "StandIn"


def test_replay_checks_fresh_inputs_against_eager_results(stand_in):
    npu, inputs = labkit.backend("npu"), [[A * n] for n in (1, 2, 3)]

    def layer(x):
        return npu.npu_quant_matmul(x, WEIGHT.T, SCALE)

    assert npu.replay(layer, inputs).matches_eager == [True, True]
    assert "capture on a side stream" in stand_in.events
    # The stand-in does not capture the clone, so the graph keeps reading the first input.
    assert npu.replay(lambda x: layer(x.clone()), inputs).matches_eager == [False, False]


@pytest.mark.parametrize("study", ["error", "scales", "matmul", "recipes", "fixpipe", "chips"])
def test_studies_compute_on_a_device_and_say_so(stand_in, study):
    assert "measured on Ascend910B4" in View(study_named(study)).compute().origin
    assert stand_in.calls


def test_the_chips_study_shows_a_device_that_departs(stand_in, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "wrong")
    x = torch.tensor([[127, 0.5, 1.5, 2.5]])
    assert View(study_named("chips"), x=x).compute().numbers["device mismatches"] == 2


def test_the_timing_study_times_three_ways_at_each_size(stand_in, monkeypatch):
    monkeypatch.setattr("labkit.studies.timing._TOKENS", (1, 4))
    launched = []

    def time_us(self, work):
        """12 us for torch's float matmul, and 2 us for each of the vendor's operators."""
        stand_in.calls.clear()
        work()
        launched.append([name for name, _, _ in stand_in.calls])
        return 2 * len(stand_in.calls) or 12

    monkeypatch.setattr(NpuBackend, "time_us", time_us)
    assert labkit.explore("timing", k=256, n=256).numbers["speed_up"] == 3
    assert launched == [[], ["npu_quant_matmul"], ["npu_quantize", "npu_quant_matmul"]] * 2


def test_a_time_is_the_median_after_warming_up_and_waits_for_the_device(stand_in, monkeypatch):
    clock, costs = [0], iter([9, 9, 9, 1, 7, 2])

    def finish():
        clock[0] += next(costs)

    monkeypatch.setattr("labkit.backends.npu.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert labkit.backend("npu").time_us(lambda: stand_in.queue.append(finish), repeats=3) == 2e6
