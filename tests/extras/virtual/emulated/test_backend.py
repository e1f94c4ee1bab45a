"""The NPU back end's wiring. None of this shows what a chip computes."""

import csv
import json
import math
from types import SimpleNamespace

import pytest
import torch
import torch_npu

import labkit
from labkit.ascend.backends.npu import NpuBackend
from labkit.ascend.ops import pypto_matmul as pypto_operator
from labkit.ascend.ops.quantize import Quantize
from labkit.cli import main
from labkit.explorer.view import View
from labkit.extras.virtual.machine import machine
from labkit.studies import study_named
from tests.support.figures import misplaced_words, words_of

A, WEIGHT, SCALE = torch.ones(3, 7).char(), torch.ones(9, 7).char(), torch.ones(9)


def test_without_a_device_the_default_is_a_labelled_model(monkeypatch, tmp_path, capsys):
    machine.devices = 0
    npu = labkit.backend()
    assert not npu.measured and "modelled on the CPU as Ascend A2" in repr(npu)
    with pytest.raises(labkit.LabError, match="0 are visible"):
        labkit.backend("npu:0")
    monkeypatch.chdir(tmp_path)
    assert main(["conform"]) == 2
    assert "No NPU" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_virtual_device_is_modelled_and_has_no_times():
    npu = labkit.backend()
    assert (npu.measured, npu.label) == (False, "modelled on a virtual Ascend910B4 (npu:0)")
    assert labkit.doctor().backend == npu.label
    with pytest.raises(labkit.LabError, match="no times"):
        npu.time_us(print)


def test_a_capture_of_a_virtual_device_says_modelled(tmp_path, capsys):
    labkit.emulate("310P")
    out = str(tmp_path / "capture.safetensors")
    assert main(["conform", "--only", "npu_dynamic_quant: ties", "--out", out, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["origin"], report["chip"]) == (
        "modelled on a virtual Ascend310P3 (npu:0)",
        "310P",
    )
    assert main(["conform", "--replay", out, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == report
    assert main(["conform", "--out", out]) == 2


@pytest.mark.parametrize(
    ("device", "chip"),
    [
        ("Ascend310P3", "310P"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9391", "A3"),
        ("Ascend950PR", "950"),
    ],
)
def test_a_device_gets_its_chips_contract(as_real, monkeypatch, device, chip):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda index: device)
    npu = labkit.backend()
    assert (npu.chip.name, npu.label) == (chip, f"measured on {device} (npu:0)")


def test_a_first_generation_910_is_not_taken_for_a2(monkeypatch):
    monkeypatch.setattr(torch.npu, "get_device_name", lambda index: "Ascend910B")
    with pytest.raises(labkit.LabError, match="no contract for Ascend910B"):
        labkit.backend("npu")


def test_the_contract_is_checked_before_the_launch(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_dynamic_quant", pytest.fail)
    with pytest.raises(labkit.ContractError):
        labkit.backend("npu").npu_dynamic_quant(torch.ones(2, 2))


def test_a_call_reaches_the_chosen_device_with_its_strides_and_no_defaults(monkeypatch):
    def record(*args, **kwargs):
        seen.append((str(args[1].device), args[1].stride(), kwargs))
        return args[0]

    seen = []
    monkeypatch.setattr(torch_npu, "npu_quant_matmul", record)
    labkit.backend("npu:1").npu_quant_matmul(A, WEIGHT.T, SCALE, output_dtype=torch.half)
    assert seen == [("npu:1", (1, 7), {"output_dtype": torch.half})]


def test_nz_survives_the_way_to_the_device_and_back():
    npu = labkit.backend("npu")
    weight = npu.npu_format_cast(WEIGHT, 29)
    assert weight.is_cpu and npu.get_npu_format(weight) == 29
    assert torch_npu.get_npu_format(npu.place(weight.T)) == 29


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("scale", "options", "expected"),
    [
        (SCALE, {"out_dtype": torch.bfloat16}, 7),
        (SCALE.view(torch.int32).long(), {"out_dtype": torch.half, "bias": SCALE.int()}, 8),
        (SCALE, {"out_dtype": torch.half, "pertoken_scale": SCALE[:3] * 2}, 14),
    ],
)
def test_atb_keeps_its_operation_until_the_device_has_finished(scale, options, expected):
    y = labkit.backend("npu").atb_linear(A, WEIGHT.T.contiguous().T, scale, **options)
    assert y.dtype == options["out_dtype"] and y.eq(expected).all()


def test_pypto_launches_each_batch_on_the_device_of_its_variable(monkeypatch):
    def kernel(a, b, bias, words, out):
        devices.add(str(out.device))
        out.copy_(a.int() @ b.int())

    devices = set()
    monkeypatch.setenv("TILE_FWK_DEVICE_ID", "1")
    monkeypatch.setattr(pypto_operator, "build_kernel", lambda *_, **__: kernel)
    npu = labkit.backend("npu:0")
    monkeypatch.setattr(npu, "load", str)
    a, b = torch.randint(9, (2, 1, 3, 4)).char(), torch.randint(9, (1, 3, 4, 5)).char()
    assert npu.pypto_matmul(a, b, torch.int32).equal(a.int() @ b.int())
    assert devices == {"npu:1"}


def test_the_profiler_records_one_step_at_level_1(monkeypatch, tmp_path):
    levels = []
    monkeypatch.setattr(torch_npu.profiler, "_ExperimentalConfig", lambda **o: levels.append(o))
    x = A.half().npu()
    folder = labkit.backend("npu").profile(lambda: torch_npu.npu_dynamic_quant(x), tmp_path)
    (file,) = folder.rglob("*.csv")
    rows = csv.DictReader(file.read_text().splitlines())
    assert [(row["Step Id"], row["Name"]) for row in rows] == [("3", "npu_dynamic_quant")]
    assert levels == [{"profiler_level": torch_npu.profiler.ProfilerLevel.Level1}]


def test_replay_checks_fresh_inputs_against_eager_results():
    npu, inputs = labkit.backend("npu"), [[A * n] for n in (1, 2, 3)]
    weight, scale, counter = npu.place(WEIGHT.T), npu.place(SCALE), iter(range(9))
    found = npu.replay(lambda x: npu.npu_quant_matmul(x.clone(), weight, scale), inputs)
    assert found.matches_eager == [True, True] and math.isnan(found.replay_us)
    # A graph freezes a Python number.
    assert npu.replay(lambda x: x + next(counter), inputs).matches_eager == [False, False]


@pytest.mark.parametrize("recipe", ["w8a8-static", "w8a8-dynamic", "w8a16", "w4a8"])
def test_a_prepared_layer_keeps_its_weight_on_the_device_so_a_graph_can_hold_it(recipe):
    weight, inputs = torch.randn(32, 256), [[torch.randn(4, 256).bfloat16()] for _ in range(2)]
    options = {"calibration": inputs[0][0], "dtype": torch.bfloat16}
    layer = labkit.prepare(weight, recipe, chip="npu", **options)
    assert labkit.backend("npu").replay(layer, inputs).matches_eager == [True]
    modelled = labkit.prepare(weight, recipe, chip="A2", **options)
    assert layer(inputs[1][0].npu()).cpu().equal(modelled(inputs[1][0]))


@pytest.mark.parametrize("study", ["error", "scales", "matmul", "recipes", "fixpipe"])
def test_studies_compute_on_the_device_also_with_an_older_torch_npu(launched, study):
    machine.older_quantize = True
    assert "modelled on a virtual Ascend910B4" in View(study_named(study)).compute().origin
    assert launched


def test_an_older_torch_npu_refuses_one_scale_for_a_whole_axis():
    labkit.emulate("A2", older_quantize=True)
    x, scale = torch.full((2, 4), 5.0), torch.tensor([2.0])
    with pytest.raises(RuntimeError):
        torch_npu.npu_quantize(x.npu(), scale.npu(), None, torch.int8)
    assert labkit.backend().npu_quantize(x, scale, None, torch.int8).eq(2).all()


def test_the_chips_study_shows_a_device_that_departs(as_real, monkeypatch):
    def round_away(x):
        return (x.float() + 0.5).char(), torch.ones(1).npu()

    monkeypatch.setattr(torch_npu, "npu_dynamic_quant", round_away)
    result = View(study_named("chips"), x=torch.tensor([[127, 0.5, 1.5, 2.5]])).compute()
    assert result.numbers["device mismatches"] == 2 and "measured on" in result.origin


def test_the_timing_study_times_three_ways_at_each_size(as_real, launched, monkeypatch):
    monkeypatch.setattr("labkit.studies.timing._TOKENS", (1, 4))
    timed = []

    def time_us(self, work):
        """12 us for torch's float matmul, and 2 us for each of the vendor's operators."""
        launched.clear()
        work()
        timed.append([call.name for call in launched])
        return 2 * len(launched) or 12

    monkeypatch.setattr(NpuBackend, "time_us", time_us)
    assert labkit.explore("timing", k=256, n=256).numbers["speed_up"] == 3
    assert timed == [[], ["npu_quant_matmul"], [Quantize.name, "npu_quant_matmul"]] * 2


def test_a_time_is_the_median_after_warming_up_and_waits_for_the_device(as_real, monkeypatch):
    clock, queue, costs = [0], [], iter([9, 9, 9, 1, 7, 2])

    def synchronize():
        clock[0] += queue.pop() if queue else 0

    monkeypatch.setattr(torch.npu, "synchronize", synchronize)
    monkeypatch.setattr(
        "labkit.ascend.backends.npu.time", SimpleNamespace(perf_counter=lambda: clock[0])
    )
    assert labkit.backend("npu").time_us(lambda: queue.append(next(costs)), repeats=3) == 2e6


def test_recipes_plots_accuracy_against_the_devices_time(as_real, launched, monkeypatch):
    def time_us(self, work):
        """10 us for each of the vendor's operators, and 1 us for the rest."""
        launched.clear()
        work()
        return 10 * len(launched) + 1

    monkeypatch.setattr(NpuBackend, "time_us", time_us)
    view = View(study_named("recipes"), x=torch.randn(8, 256), weight=torch.randn(64, 256))
    table = view.compute().tables["times"]
    times = dict(zip(table["recipe"], table["time_us"], strict=True))
    # A quantizer and a matmul; the weight-only matmul alone. A2 has no FP8.
    assert (times["w8a8-dynamic"], times["w8a16"]) == (21, 11) and "fp8" not in times
    assert "Measured time" in words_of(view.sheet()) and misplaced_words(view.sheet()) == []


def test_recipes_shows_no_time_without_a_real_device():
    view = View(study_named("recipes"), x=torch.randn(8, 256), weight=torch.randn(64, 256))
    assert "times" not in view.compute().tables and "µs" not in words_of(view.sheet())


def test_chips_sets_the_devices_matmul_beside_the_models(as_real, monkeypatch):
    import torch_npu

    def one_wrong(*args, right=torch_npu.npu_quant_matmul, **kwargs):
        y = right(*args, **kwargs)
        y[3, 5] += 8
        return y

    monkeypatch.setattr(torch_npu, "npu_quant_matmul", one_wrong)
    layer = {"x": torch.randn(8, 256), "weight": torch.randn(64, 256)}
    found = View(study_named("chips"), operator="npu_quant_matmul", **layer).compute()
    assert (found.numbers["device mismatches"], found.numbers["A3 model mismatches"]) == (1, 0)
    assert (3, 5) in zip(found.differences.row, found.differences.column, strict=True)


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_a_custom_matmul_runs_on_the_device_only_where_its_operators_can(launched, dtype):
    def origin(bits):
        x, weight = (labkit.Quantizer(bits=bits, granularity=g) for g in ("token", "channel"))
        custom = {"x_quantizer": x, "weight_quantizer": weight, "dtype": dtype}
        return View(study_named("matmul"), data="normal", **custom).compute().origin

    assert "plain arithmetic" in origin(6) and not launched
    assert "virtual Ascend910B4" in origin(8)
    assert "npu_quant_matmul" in [call.name for call in launched]


@pytest.mark.parametrize(("recipe", "chip"), [("w16a16", "A2"), ("fp8-block", "950")])
def test_the_baseline_and_fp8_in_blocks_give_the_models_bits_on_the_device(recipe, chip):
    labkit.emulate(chip)
    weight, x = torch.randn(256, 256), torch.randn(4, 256).bfloat16()
    on_device, modelled = (labkit.prepare(weight, recipe, chip=each) for each in ("npu", chip))
    assert on_device(x.npu()).cpu().equal(modelled(x))
