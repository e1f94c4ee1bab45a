"""What the adapters of DeepSeek, GLM, Kimi and MiniMax need, and what they leave out."""

import json

import pytest
import torch
from safetensors.torch import save_file

from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.models.exporter.router_biases import restore_router_biases
from labkit.files.readers.safetensors import read_folder

CODE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@pytest.mark.parametrize(
    ("model_type", "config", "trusted", "reason"),
    [
        ("deepseek_v32", {"num_hidden_layers": 61, "hidden_size": 7168}, False, None),
        ("deepseek_v32", {"hidden_size": 128}, False, "hidden_size is 7168, and this has 128"),
        ("glm_moe_dsa", {"n_routed_experts": 128}, False, "n_routed_experts is 256"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, False, "num_nextn_predict_layers is 1"),
        ("deepseek_v4", {"hidden_size": 7168, "vocab_size": 129280}, False, None),
        ("kimi_k2", CODE, True, None),
        ("kimi_k2", CODE, False, "--trust-remote-code"),
        ("minimax_m2", {}, True, "config.json names none"),
    ],
)
def test_an_adapter_objects_to_what_it_cannot_build(model_type, config, trusted, reason):
    objection = architecture_of(model_type).adapter.objection(config, trusted)
    assert reason in objection if reason else objection is None


def test_an_export_gets_the_biases_of_the_routers_that_it_has(tmp_path):
    source, export = tmp_path / "source", tmp_path / "export"
    source.mkdir()
    export.mkdir()
    biases = {f"{n}.gate.e_score_correction_bias": torch.full([2], float(n)) for n in (1, 2, 3)}
    save_file(biases, source / "model.safetensors")
    own = {"1.gate.weight": torch.ones(2), "2.gate.weight": torch.ones(2)}
    own["2.gate.e_score_correction_bias"] = torch.zeros(2)
    save_file(own, export / "weights.safetensors")
    description = export / "quant_model_description.json"
    description.write_text(json.dumps(dict.fromkeys(own, "FLOAT")))
    index = export / "quant_model_weights.safetensors.index.json"
    listed = dict.fromkeys(own, "weights.safetensors")
    index.write_text(json.dumps({"metadata": {"total_size": 24}, "weight_map": listed}))

    restore_router_biases(source, export)

    stored = {name: read().tolist() for name, read in read_folder(export).items() if "bias" in name}
    assert stored == {
        "1.gate.e_score_correction_bias": [1, 1],
        "2.gate.e_score_correction_bias": [0, 0],
    }
    assert json.loads(description.read_text())["1.gate.e_score_correction_bias"] == "FLOAT"
    assert json.loads(index.read_text())["metadata"]["total_size"] == 32
