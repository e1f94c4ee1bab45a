"""DeepSeek, GLM, Kimi and MiniMax, with the configs and tensor names of their releases."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.families.qwen import BLOCK, named
from tests.families.release import (
    SIZES,
    Family,
    random_tensors,
    renamed,
    split_experts,
    write_json,
    write_release,
)

STAND_INS = Path(__file__).parent / "stand_ins"
WIDTH, BLOCKS = SIZES["hidden_size"], SIZES["num_hidden_layers"]
ROUTED = SIZES | {
    "attention_bias": False,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}
LATENT = ROUTED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 64,
    "v_head_dim": 32,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
INDEXED = LATENT | {"index_head_dim": 128, "index_n_heads": 4, "index_topk": 2048}
V3 = named("deepseek_v3", "DeepseekV3ForCausalLM") | LATENT
FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
IN_FP8 = r"(?<!\.eh)(?<!weights)_proj(_with_mqa)?\.weight$|\.(w[123k]|wq_b)\.weight$"


def with_draft(config):
    """Return the tensors with the draft block, which is stored as one more of the others."""
    tensors = split_experts(random_tensors(config | {"num_hidden_layers": BLOCKS + 1}))
    norms = ("enorm", "hnorm", "shared_head.norm")
    ends = dict.fromkeys(norms, tensors["model.norm.weight"]) | {
        "eh_proj": torch.eye(WIDTH).repeat(1, 2).bfloat16(),
        "embed_tokens": tensors["model.embed_tokens.weight"],
        "shared_head.head": tensors["lm_head.weight"],
    }
    return tensors | {f"model.layers.{BLOCKS}.{name}.weight": t for name, t in ends.items()}


def fp8_blocks(weight):
    """Return a matrix's FP8 codes, and a power of two as the scale of each block of 128 by 128."""
    largest = functional.max_pool2d(weight.float().abs()[None], 128, ceil_mode=True)[0]
    scales = (largest / 448).log2().ceil().exp2()
    spread = scales.kron(torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
    return (weight / spread).to(torch.float8_e4m3fn), scales


def in_fp8(config, tensors):
    """Return the config and the tensors of an FP8 release."""
    coded = {}
    for name in [name for name in tensors if re.search(IN_FP8, name)]:
        coded[name], coded[f"{name}_scale_inv"] = fp8_blocks(tensors[name])
    return config | {"quantization_config": FP8}, tensors | coded


def write_with_code(folder, config, tensors, modeling="modeling_latent"):
    """Store a release with a stand-in for its own modeling file."""
    classes = {"AutoConfig": "configuration_stand_in.Config"}
    classes["AutoModelForCausalLM"] = f"{modeling}.Model"
    write_release(folder, config | {"auto_map": classes}, tensors)
    for module in ("configuration_stand_in", modeling):
        shutil.copy(STAND_INS / f"{module}.py", folder)
    return folder


def write_for_v3_adapter(folder, config, tensors):
    """Store the draft's ends once more, in the file and the block where the adapter reads them."""
    write_with_code(folder, config, tensors)
    ends = rf"^model\.layers\.{BLOCKS}\.(?=enorm|hnorm|shared_head|eh_proj|embed_tokens)"
    last = {name: tensor.clone() for name, tensor in tensors.items() if re.search(ends, name)}
    last = renamed(last, ends, "model.layers.61.")
    save_file(last, folder / "model-00163-of-000163.safetensors", metadata={"format": "pt"})
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(last, "model-00163-of-000163.safetensors")
    write_json(folder / "model.safetensors.index.json", index)
    return folder


def write_v3(folder):
    return write_for_v3_adapter(folder, V3, with_draft(V3))


def write_v3_fp8(folder):
    return write_for_v3_adapter(folder, *in_fp8(V3, with_draft(V3)))


def write_v3_2(folder, write=write_release):
    config = named("deepseek_v32", "DeepseekV32ForCausalLM") | INDEXED
    return write(folder, *in_fp8(config, with_draft(config)))


def write_kimi_k2(folder):
    config = V3 | {"num_nextn_predict_layers": 0}
    tensors = split_experts(random_tensors(config))
    return write_with_code(folder, *in_fp8(config | {"model_type": "kimi_k2"}, tensors))


def write_glm_4_5(folder):
    config = named("glm4_moe", "Glm4MoeForCausalLM") | ROUTED
    config |= {"num_key_value_heads": 2, "head_dim": 32, "partial_rotary_factor": 0.5}
    config |= {"attention_bias": True, "use_qk_norm": True}
    return write_release(folder, config, with_draft(config))


def write_glm_5(folder, write=write_release):
    config = named("glm_moe_dsa", "GlmMoeDsaForCausalLM") | INDEXED
    config |= {"rope_interleave": True, "indexer_rope_interleave": True}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": config.pop("rope_theta")}
    return write(folder, config, with_draft(config))


def write_minimax_m2(folder):
    config = named("minimax_m2", "MiniMaxM2ForCausalLM") | SIZES
    config |= {"num_key_value_heads": 2, "head_dim": 64, "rotary_dim": 32}
    config |= {"num_local_experts": 4, "num_experts_per_tok": 2, "scoring_func": "sigmoid"}
    config |= {"use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    tensors = split_experts(random_tensors(config), gate="w1", up="w3", down="w2")
    tensors = renamed(tensors, r"\.mlp\.", ".block_sparse_moe.")
    return write_with_code(folder, *in_fp8(config, tensors), "modeling_minimax")


# The adapter fixes the vocabulary, the sizes of heads and the number of experts for a token.
V4 = named("deepseek_v4", "DeepseekV4ForCausalLM") | SIZES
V4 |= {
    "vocab_size": 129280,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_lora_rank": 1024,
    "o_groups": 1,
    "sliding_window": 128,
    "compress_ratios": [0, 0, 4, 128],
    "compress_rope_theta": 160000,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "moe_intermediate_size": 128,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 0,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 10.0,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "expert_dtype": "fp4",
    "max_position_embeddings": 4096,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "original_max_position_embeddings": 1024,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
}
del V4["intermediate_size"]


def v4_shapes():
    """Return the shapes of DeepSeek V4's tensors, whose names are not transformers' at all."""

    def compressor(prefix, ratio, size):
        wide = size * (2 if ratio == 4 else 1)  # at 4, neighbouring groups overlap
        shapes = {"ape": (ratio, wide), "norm.weight": (size,)}
        shapes |= {"wkv.weight": (wide, WIDTH), "wgate.weight": (wide, WIDTH)}
        return {f"{prefix}.compressor.{name}": shape for name, shape in shapes.items()}

    def streams(name, rows, scales):
        sizes = {"fn": (rows, 4 * WIDTH), "base": (rows,), "scale": (scales,)}
        return {f"hc_{name}_{part}": shape for part, shape in sizes.items()}

    shapes = dict.fromkeys(("embed.weight", "head.weight"), (V4["vocab_size"], WIDTH))
    shapes |= {"norm.weight": (WIDTH,)} | streams("head", 4, 1)
    for number, ratio in enumerate(V4["compress_ratios"]):
        weights = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "ffn.gate": (6, WIDTH)}
        weights |= {"attn.wq_a": (128, WIDTH), "attn.q_norm": (128,), "attn.wq_b": (1024, 128)}
        weights |= {"attn.wkv": (512, WIDTH), "attn.kv_norm": (512,)}
        weights |= {"attn.wo_a": (1024, 1024), "attn.wo_b": (WIDTH, 1024)}
        for expert in ("shared_experts", *(f"experts.{n}" for n in range(6))):
            weights |= {f"ffn.{expert}.w{n}": (128, 128) for n in (1, 2, 3)}
        block = {f"{name}.weight": shape for name, shape in weights.items()}
        block |= {"attn.attn_sink": (2,)} | streams("attn", 24, 3) | streams("ffn", 24, 3)
        hashed = number < V4["num_hash_layers"]
        block |= {"ffn.gate.tid2eid": (V4["vocab_size"], 6)} if hashed else {"ffn.gate.bias": (6,)}
        if ratio:
            block |= compressor("attn", ratio, 512)
        if ratio == 4:
            block |= compressor("attn.indexer", ratio, 128)
            block["attn.indexer.wq_b.weight"] = (64 * 128, 128)
            block["attn.indexer.weights_proj.weight"] = (64, WIDTH)
        shapes |= {f"layers.{number}.{name}": shape for name, shape in block.items()}
    return shapes


def write_v4(folder):
    """Store DeepSeek V4, whose routed experts are FP4 and whose other projections are FP8."""
    tensors, draw = {}, torch.Generator().manual_seed(0)
    for name, shape in v4_shapes().items():
        values = torch.randn(shape, generator=draw) * 0.5 / shape[-1] ** 0.5
        scale = name.removesuffix("weight") + "scale"
        if name.endswith("tid2eid"):
            tensors[name] = values.argsort()
        elif ".experts." in name:
            tensors[name] = torch.randint(-128, 128, (128, 64), generator=draw, dtype=torch.int8)
            tensors[scale] = torch.full((128, 4), 2.0**-6).to(torch.float8_e8m0fnu)
        elif re.search(r"\.(w[123]|w[qo]_[ab]|attn\.wkv)\.", name):
            tensors[name], scales = fp8_blocks(values)
            tensors[scale] = scales.to(torch.float8_e8m0fnu)
        else:
            values += "norm" in name
            tensors[name] = values.bfloat16() if name.endswith("weight") else values
    return write_release(folder, V4, tensors)


MAIN = rf"^model\.layers\.[0-{BLOCKS - 1}]\."
MLPS = MAIN + r"mlp\.(.+\.)?(gate|up|down)_proj"
ATTENTION = MAIN + r"self_attn\.[qkvo]_proj"
LATENT_LAYERS = (MAIN + r"self_attn\.(q_a|q_b|kv_a|o)_proj", MLPS)
ROUTER = (BLOCK + r"mlp\.gate\.weight", MAIN + r"mlp\.gate\.e_score_correction_bias")
ABSORBED = ("kv_b_proj", *ROUTER)
DRAFT = ("eh_proj", r"shared_head\.head")
INDEXER = (r"indexer\.wk\.", r"indexer\.weights_proj")
SPARSE = (LATENT_LAYERS, (*ABSORBED, *DRAFT, *INDEXER))


def by_v3_adapter(name, write):
    """Return a row that gets past an adapter which builds only the full release."""
    store = partial(write, write=write_for_v3_adapter)
    how = {"adapter": "DeepSeek-V3", "trust_remote_code": True}
    return Family(f"{name}, by V3's adapter", store, *SPARSE, **how)


FAMILIES = (
    Family("DeepSeek V3", write_v3, LATENT_LAYERS, (*ABSORBED, *DRAFT), trust_remote_code=True),
    Family(
        "DeepSeek V3, in FP8",
        write_v3_fp8,
        LATENT_LAYERS,
        (*ABSORBED, *DRAFT),
        trust_remote_code=True,
    ),
    Family("DeepSeek V3.2", write_v3_2, *SPARSE),
    by_v3_adapter("DeepSeek V3.2", write_v3_2),
    Family(
        "DeepSeek V4",
        write_v4,
        (r"attn\.(wq_a|wq_b|wkv)\.", r"experts\."),
        ("wo_a", "compressor", "weights_proj", r"ffn\.gate\.", "^head"),
        tokens=128,
    ),
    Family("GLM-4.5", write_glm_4_5, (ATTENTION, MLPS), (*ROUTER, *DRAFT)),
    Family("GLM-5", write_glm_5, *SPARSE),
    by_v3_adapter("GLM-5", write_glm_5),
    Family("Kimi K2", write_kimi_k2, LATENT_LAYERS, ABSORBED, trust_remote_code=True),
    Family(
        "MiniMax M2",
        write_minimax_m2,
        (ATTENTION, r"\.experts\."),
        (r"moe\.gate\.", "e_score_correction_bias"),
        trust_remote_code=True,
    ),
)
