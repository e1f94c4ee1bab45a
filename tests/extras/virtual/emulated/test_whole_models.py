"""`device="npu"` for survey, tune and evaluate. It proves the wiring, and nothing about a chip."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import labkit
from labkit.extras.models import devices
from labkit.extras.models.model import Model
from tests.support import whole_models
from tests.support.models import byte_tokenizer, tiny_model

OPTIONS = whole_models.JUDGED | whole_models.SEEN | {"tokens": 32, "calibration_tokens": 32}


def survey(**options):
    return labkit.survey(tiny_model(), tokenizer=byte_tokenizer(), **OPTIONS | options)


@pytest.mark.long
@pytest.mark.parametrize("case", whole_models.CASES)
def test_the_device_gives_the_cpus_result_and_says_modelled(case, tmp_path, launched):
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):
        expected = case(tmp_path, chip="A2")
    assert not launched
    torch.manual_seed(0)
    found = case(tmp_path, device="npu:1")
    assert found["origin"].startswith("modelled on a virtual") and "npu:1" in found["origin"]
    assert any("float32 on a virtual NPU (npu:1)" in note for note in found["notes"])
    assert any("matmul" in call.name for call in launched)
    whole_models.assert_alike(found, expected, but=("origin", "notes"))


@pytest.mark.long
@pytest.mark.parametrize("case", [whole_models.survey_of_experts, whole_models.damaged_export])
def test_a_modelled_chip_runs_beside_the_device_as_it_must_beside_a_gpu(case, tmp_path, launched):
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):
        expected = case(tmp_path, chip="A2")
    torch.manual_seed(0)
    whole_models.assert_alike(case(tmp_path, chip="A2", device="npu"), expected, but=("notes",))
    assert not launched


@pytest.mark.long
def test_experts_that_stay_in_float_run_on_the_device():
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    on_cpu, on_npu = (
        labkit.survey(model, tokenizer=byte_tokenizer(), chip="A2", device=device, **OPTIONS)
        for device in ("cpu", "npu")
    )
    assert on_npu.perplexity["float"] == pytest.approx(on_cpu.perplexity["float"], rel=1e-5)


def test_one_block_at_a_time_is_on_the_device_in_true_float32(monkeypatch):
    seen, step = set(), Model.step

    def watched(model, stage, flow):
        blocks = model.module.model.layers
        held = [p for block in blocks for p in block.mlp.up_proj.parameters() if not p.is_meta]
        places = tuple((str(p.device), p.dtype) for p in held)
        seen.add((places, torch.npu.matmul.allow_hf32, torch.npu.conv.allow_hf32))
        return step(model, stage, flow)

    monkeypatch.setattr(Model, "step", watched)
    monkeypatch.setattr(torch.npu.matmul, "allow_hf32", True)
    with torch.autocast("npu", torch.float16):
        found = survey(device="npu")
    assert seen == {((("npu:0", torch.float32),), False, False)}
    assert torch.npu.matmul.allow_hf32
    assert found.kl == pytest.approx(survey(device="npu").kl, rel=1e-6)


def test_a_layer_opens_on_the_cpu_afterwards():
    found = survey(device="npu")
    assert found.layer(found.layers[0].name)["x"].is_cpu


def test_hardware_would_say_measured_unless_a_chip_is_named(as_real):
    assert survey(device="npu").origin.startswith("measured on Ascend")
    assert survey(device="npu", chip="950").origin.startswith("modelled")


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_each_rank_of_a_host_takes_its_own_npu(device, monkeypatch):
    monkeypatch.setattr(devices, "local_rank", lambda: 1)
    assert devices.backend_beside(devices.choose_device(device), None, "A2").index == 1


def test_a_device_that_multiplies_in_fewer_bits_is_refused(monkeypatch):
    def as_310p(x, weight):
        return x @ weight.T if x.is_cpu else x.half().float() @ weight.half().float().T

    monkeypatch.setattr(devices, "linear", as_310p)
    with pytest.raises(labkit.LabError, match="npu:0 does not multiply in true float32"):
        survey(device="npu")


def test_a_full_device_and_an_absent_one_are_named(monkeypatch):
    with pytest.raises(labkit.LabError, match="No NPU npu:2: 2 are visible"):
        survey(device="npu:2")

    def full(*_):
        raise torch.OutOfMemoryError("NPU out of memory.")

    monkeypatch.setattr(Model, "step", full)
    with pytest.raises(labkit.LabError, match="npu:0 ran out of memory"):
        survey(device="npu")
