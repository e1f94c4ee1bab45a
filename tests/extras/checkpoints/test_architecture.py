"""The table of families, held to what transformers' own models compute and save."""

from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file

from labkit.extras.checkpoints.architecture import DEFAULT, architecture_of
from labkit.extras.models.loading import open_model
from tests.support.models import saved, tiny_model


@dataclass(frozen=True)
class Case:
    """What a family's last block should have, by the last word of each name."""

    fused: str = ""  # the matmuls that the server joins from several layers
    routers: str = ""
    adapter: str = "default"
    settings: dict = field(default_factory=dict)  # what its tiny config needs


LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "num_key_value_heads": 4}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
SHARED = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 32}
GROUPED = ROUTED | {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
CASES = {
    "deepseek_v3": Case("fused_qkv_a_proj gate_up_proj", "gate", "DeepSeek-V3", LATENT | GROUPED),
    "gpt2": Case(),
    "llama": Case("qkv_proj gate_up_proj", adapter="Qwen3-8B"),
    "mixtral": Case("qkv_proj gate_up_proj", "gate"),
    "phi3": Case(),
    "qwen2_moe": Case("qkv_proj gate_up_proj", "gate shared_expert_gate", settings=SHARED),
    "qwen3_moe": Case("qkv_proj gate_up_proj", "gate", "Qwen3-30B"),
}


def last_words(names):
    return {name.rpartition(".")[2] for name in names}


def flows(block, prefix, run):
    """The input of each matrix in the block, and the output of each norm, during run()."""
    inputs, outputs = {}, {}
    for name, module in block.named_modules(prefix=prefix):
        if (weight := getattr(module, "weight", None)) is None:
            continue
        if weight.dim() == 2:
            module.register_forward_pre_hook(
                lambda _, x, n=name: inputs.update({n: x[0].flatten()})
            )
        else:
            module.register_forward_hook(lambda _, x, y, n=name: outputs.update({n: y.flatten()}))
    run()
    return inputs, outputs


@pytest.mark.parametrize("family", CASES)
def test_a_row_describes_transformers_model(family, tmp_path):
    case, row = CASES[family], architecture_of(family)
    model = tiny_model(family, **case.settings)
    opened = open_model(saved(model, tmp_path))
    stage = opened.stages[-1]
    inputs, norms = flows(model.get_submodule(stage), stage, lambda: model(torch.arange(8)[None]))

    for layer, x in inputs.items():
        feeding = next((norm for norm, y in norms.items() if torch.equal(x, y)), None)
        assert row.norm_before(layer, norms) == feeding, layer
    for parts in row.fused_groups(inputs).values():
        assert all(torch.equal(inputs[part], inputs[parts[0]]) for part in parts)
    groups = row.fused_groups(opened.layers_of(stage))
    assert last_words(name for name in groups if groups[name][1:]) == set(case.fused.split())
    assert last_words(filter(row.is_always_float, inputs)) == set(case.routers.split())
    stored = load_file(tmp_path / "model.safetensors")
    for layer in opened.layers:
        assert f"{opened.stored_name(layer)}.weight" in stored
    assert row.adapter.name == case.adapter


def test_experts_are_told_from_their_routers():
    names = ["m.gate", "m.experts.3.up_proj", "m.shared_experts.up_proj", "m.shared_expert_gate"]
    assert list(map(DEFAULT.kind_of, names)) == ["dense", "routed expert", "shared expert", "dense"]
    assert list(map(DEFAULT.is_router, names)) == [True, False, False, True]
    assert list(map(DEFAULT.mixture_of, names[1:3])) == ["m", "m"]


def test_what_is_fused_depends_on_the_family():
    pair = ["a.in_proj_qkv", "a.in_proj_z"]
    assert architecture_of("qwen3_5").fused_groups(pair) == {"a.in_proj_qkvz": pair}
    assert architecture_of("qwen3_5_text") is architecture_of("qwen3_5")
    assert len(architecture_of("llama").fused_groups(pair)) == 2


def test_all_routed_experts_of_a_block_share_a_scheme():
    experts = ["m.experts.0.gate_proj", "m.experts.0.down_proj", "m.experts.1.up_proj"]
    assert len(DEFAULT.fused_groups(experts)) == 3
    assert DEFAULT.scheme_groups(experts) == {"m.experts": experts}
