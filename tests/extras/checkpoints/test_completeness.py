"""Whole models as transformers saves them, quantized here, then with parts taken away."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

import labkit
from tests.support.exports import ascend, errors, int8_parts

transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0,
}  # fmt: skip
ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 2},
    "qwen3_moe": ROUTED | {"num_experts": 2},
    "deepseek_v3": ROUTED
    | {"n_routed_experts": 8, "first_k_dense_replace": 1, "q_lora_rank": 32}
    | {"topk_method": "noaux_tc"},
    "gemma4_text": {"vocab_size_per_layer_input": 32, "head_dim": 16, "global_head_dim": 32},
    "mimo_v2_flash": ROUTED | {"n_routed_experts": 2, "num_key_value_heads": 1},
}


def saved(folder, model_type):
    """The layers and the config, with each projection as W8A8_DYNAMIC."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {model_type}")
    config = transformers.AutoConfig.for_model(model_type, **SMALL | MODELS[model_type])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    layers = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        is_quantized = re.search(r"(?<!kv_b)_proj$|_with_mqa$|\.w\d$", layer)
        parts = layers.setdefault(layer, ("W8A8_DYNAMIC" if is_quantized else "FLOAT", {}))[1]
        parts |= int8_parts(*tensor.shape) if is_quantized and part == "weight" else {part: tensor}
    return layers, json.loads((folder / "config.json").read_text())


def without(layers, pattern):
    return {name: layer for name, layer in layers.items() if not re.search(pattern, name)}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_whole_model_passes_until_a_layer_is_taken_away(tmp_path, model_type):
    layers, config = saved(tmp_path / "float", model_type)
    report = labkit.audit(ascend(tmp_path, layers, config))
    assert report == [] and f"against transformers' {model_type}" in " ".join(report.checked)
    assert not [phrase for phrase in report.not_checked if "such as" in phrase]
    last = max(name for name in layers if name.endswith(("down_proj", "w2")))
    found = errors(ascend(tmp_path, without(layers, last), config))
    assert [error.layer for error in found] == [last]


@pytest.mark.parametrize("model_type", ["llama", "unheard_of"])
@pytest.mark.parametrize(
    ("removed", "changes", "layer"),
    [
        ("embed_tokens", {}, "model.embed_tokens"),
        (r"model\.norm", {}, "model.norm"),
        (r"layers\.1\.", {}, "model.layers.1"),
        ("nothing", {"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_the_ends_and_the_blocks_are_counted(tmp_path, model_type, removed, changes, layer):
    layers, config = saved(tmp_path / "float", "llama")
    config |= changes | {"model_type": model_type}
    report = labkit.audit(ascend(tmp_path, without(layers, removed), config))
    assert [(finding.severity, finding.layer) for finding in report] == [("error", layer)]
    assert ("does not know" in report.not_checked[0]) == (model_type == "unheard_of")


def test_shapes_must_be_those_of_the_config(tmp_path):
    layers, config = saved(tmp_path / "float", "llama")
    found = errors(ascend(tmp_path, layers, config | {"intermediate_size": 64}))
    assert len(found) == 6 and "[32, 48], but config.json implies [32, 64]" in found[0].message


def test_draft_blocks_prefixes_and_other_names_are_no_errors(tmp_path):
    layers, config = saved(tmp_path / "float", "llama")
    layers["model.layers.2.enorm"] = ("FLOAT", {"weight": torch.ones(32)})
    renamed = {f"language_model.{n.replace('o_proj', 'wo')}": v for n, v in layers.items()}
    report = labkit.audit(ascend(tmp_path, renamed, config | {"num_nextn_predict_layers": 1}))
    assert report == [] and "2 parameter(s) that may be stored" in report.not_checked[0]
