"""The families that msModelSlim has no adapter for, and so exports with its default one."""

import torch

from tests.families.qwen import ATTENTION, TEXT, named
from tests.families.release import Family, random_tensors, renamed, split_experts, write_release

ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
GPT_OSS = named("gpt_oss", "GptOssForCausalLM") | TEXT | ROUTED
GPT_OSS |= {
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 32,
    "swiglu_limit": 7.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 128,
        "truncate": False,
    },
}


def write_mixtral(folder):
    config = named("mixtral", "MixtralForCausalLM") | TEXT | ROUTED | {"sliding_window": None}
    tensors = split_experts(random_tensors(config), gate="w1", up="w3", down="w2")
    return write_release(folder, config, renamed(tensors, r"\.mlp\.", ".block_sparse_moe."))


def write_gpt_oss(folder):
    """Store the experts as MXFP4: for each output, blocks of 32 codes with an exponent each."""
    tensors, draw = random_tensors(GPT_OSS), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), generator=draw).byte()
        tensors[f"{name}_scales"] = torch.randint(120, 123, blocks, generator=draw).byte()
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    declared = {"quant_method": "mxfp4", "modules_to_not_convert": [*kept, "lm_head"]}
    return write_release(folder, GPT_OSS | {"quantization_config": declared}, tensors)


FAMILIES = (
    Family("Mixtral", write_mixtral, (ATTENTION, r"\.experts\."), (r"moe\.gate\.",)),
    Family("gpt-oss", write_gpt_oss, (ATTENTION,), ("router", "experts")),
)
