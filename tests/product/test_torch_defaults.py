"""No result depends on torch's default dtype, default device or autocast."""

import threading

import pytest
import torch

import labkit
from labkit.ascend.ops import operators
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.view import View
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named, study_names
from labkit.torch_defaults import standard_defaults
from tests.support.defaults import both_ways, changed_defaults, operator_calls
from tests.support.exports import ascend
from tests.support.models import saved, tiny_model
from tests.support.needs import ROOT
from tests.support.planted import shared_comparison

STORED = ROOT / "tests" / "stored"
TEXT, CALIBRATION = "The quick brown fox jumps over the lazy dog. " * 4, "abba cab, " * 20


def same(work):
    found, expected = both_ways(work)
    assert found == expected


@pytest.mark.parametrize("chip", ["310P", "A2", "950"])
def test_every_operator(chip):
    npu = labkit.backend(chip)
    results = [(name, *both_ways(call)) for name, call in operator_calls(npu)]
    assert [name for name, found, expected in results if found != expected] == []
    offered = {name for name, kind in operators().items() if npu.chip.family in kind.evidence}
    assert {name for name, *_ in results} == offered


def inputs_of(study, folder):
    x, weight = torch.randn(32, 256), torch.randn(64, 256)
    if study == "profile":
        (folder / "op_statistic.csv").write_text("OP Type,Count,Total Time(us)\nMatMul,2,7.5\n")
        return {"path": folder / "op_statistic.csv"}
    if study in ("evaluation", "suspect"):
        return {"evaluation": shared_comparison()}
    if study == "checkpoint":
        return {"folder": labkit.example_checkpoint(folder / "example")}
    observed, _ = labkit.backend("A2").npu_dynamic_quant(x.half())
    given = {
        "compare": {"observed": x.half(), "golden": x},
        "diagnose": {"operator": "npu_dynamic_quant", "input": x.half(), "observed": -observed},
        "audit": {"audit": STORED / "audit-v1.json"},
        "faults": {},
        "survey": {"survey": STORED / "survey-v3.json"},
        "tune": {"tuning": STORED / "tuning-v1.json"},
    }
    tensors = study_named(study).tensors
    plain = {name: value for name, value in {"x": x, "weight": weight}.items() if name in tensors}
    return given.get(study, plain)


# These two only wait for a device or for PyPTO's child process.
@pytest.mark.parametrize("study", sorted(set(study_names()) - {"timing", "simulation"}))
def test_every_study_and_its_figure(study, tmp_path):
    inputs = inputs_of(study, tmp_path)

    def work():
        view = View(study_named(study), **inputs)
        sheet = view.sheet()
        return repr(sheet.numbers), sheet.summary, Canvas().render(sheet), repr(view.remedies())

    same(work)


def test_sweeps_exports_and_reports(tmp_path):
    x, folders = torch.randn(8, 64).double().numpy(), iter([tmp_path / "a", tmp_path / "b"])

    def work():
        folder = next(folders)
        shown = labkit.explore("error", x=x, bits=4)
        swept = labkit.sweep("error", over={"bits": [4, 8]})
        files = [*shown.export(folder / "f.svg"), labkit.report(swept, folder / "report.html")]
        return [file.read_bytes() for file in files]

    same(work)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_prepared_layer(recipe):
    x, weight, bias = torch.randn(8, 256), torch.randn(32, 256), torch.randn(32)
    chip = "A2" if recipe.startswith("w") and "fp" not in recipe else "950"

    def work():
        layer = labkit.prepare(weight, recipe, bias=bias, calibration=x, smooth=0.5, chip=chip)
        return layer(x), repr(layer)

    same(work)


def test_load_compare_and_diagnose(tmp_path):
    (tmp_path / "x.csv").write_text("1.001,2.5\n-3.25,127\n")
    x = torch.randn(16, 64).half()
    codes, scale = labkit.backend("A2").npu_dynamic_quant(x)
    wrong, cases = (codes.clamp(min=0), scale), iter([tmp_path / "a", tmp_path / "b"])

    def work():
        found = labkit.diagnose("npu_dynamic_quant", [x], None, wrong)
        files = sorted(found.save(next(cases)).rglob("*.*"))
        compared = labkit.compare([[1.001, 2]], [[1, 2.002]])
        texts = repr(found), repr(compared), compared.sqnr_db
        return labkit.load(tmp_path / "x.csv"), texts, [file.read_bytes() for file in files]

    same(work)


def test_checkpoints(tmp_path):
    x, folders = torch.randn(2, 576), iter([tmp_path / "a", tmp_path / "b"])

    def work():
        folder = labkit.example_checkpoint(next(folders))
        checkpoint = labkit.open_checkpoint(folder)
        layer = checkpoint.layer(next(iter(checkpoint.layers)))
        rows = x.repeat(1, 3)[:, : layer.shape[-1]]
        files = [file.read_bytes() for file in sorted(folder.iterdir())]
        return files, list(labkit.audit(folder)), layer(rows), layer.served(rows)

    same(work)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("model"))


def test_survey(model):
    def work():
        found = labkit.survey(model, TEXT, calibration=CALIBRATION, chip="A2")
        return found.sqnr_db, found.summary, found.layer("model.layers.0.mlp.down_proj")

    same(work)


def test_tune(model):
    same(lambda: repr(labkit.tune(model, TEXT, max_kl=0.01, calibration=CALIBRATION, chip="A2")))


def test_evaluate(model, tmp_path):
    source = tiny_model(num_hidden_layers=1)
    layers = {}
    for name, weight in source.state_dict().items():
        layers[name.removesuffix(".weight")] = "FLOAT", {"weight": weight}
    weight = source.model.layers[0].mlp.down_proj.weight.detach()
    scale = weight.abs().amax(1, keepdim=True) / 127
    parts = {"weight": (weight / scale).round().char(), "weight_scale": scale}
    layers["model.layers.0.mlp.down_proj"] = "W8A8_DYNAMIC", parts | {"weight_offset": 0 * scale}
    folder = ascend(tmp_path / "export", layers, source.config.to_dict() | {"dtype": "bfloat16"})
    same(lambda: repr(labkit.evaluate(folder, model, text=TEXT).to_dict()))


def test_a_captured_model_keeps_its_owners_defaults():
    class Model(torch.nn.Linear):
        def forward(self, x):
            made = torch.ones(1)
            seen.append((made.dtype, made.device.type))
            return super().forward(x)

    seen, model, x = [], Model(8, 4), torch.randn(600, 8)
    same(lambda: dict(labkit.capture(model, x)))
    assert seen == [(torch.float32, "cpu"), (torch.bfloat16, "meta")]


def test_a_device_block_and_autocast_are_set_aside_and_restored_after_an_error():
    with torch.device("meta"), torch.autocast("cpu"):
        with pytest.raises(KeyError), standard_defaults():
            inside = torch.ones(1, 1) @ torch.ones(1, 1)
            raise KeyError
        assert torch.ones(1).is_meta and torch.is_autocast_enabled("cpu")
    assert (inside.dtype, inside.is_cpu) == (torch.float32, True)


def test_the_dtype_comes_back_only_when_the_last_thread_has_left():
    entered, may_leave, seen = threading.Event(), threading.Event(), []

    @standard_defaults()
    def slider():
        entered.set()
        may_leave.wait()
        seen.append(torch.get_default_dtype())

    thread = threading.Thread(target=slider)
    with changed_defaults():
        with standard_defaults():
            thread.start()
            entered.wait()
        may_leave.set()
        thread.join()
    assert seen == [torch.float32]
