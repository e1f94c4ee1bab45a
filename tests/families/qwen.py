"""Qwen's families, with the configs and tensor names of their releases."""

import torch

from tests.families.release import (
    SIZES,
    TEMPLATE,
    TOKEN_IDS,
    Family,
    random_tensors,
    renamed,
    split_experts,
    write_json,
    write_release,
)

TEXT = SIZES | {"num_key_value_heads": 2, "head_dim": 32, "attention_bias": False}
ROUTED = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 192,  # no stack of experts is square
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
SHARED = {"shared_expert_intermediate_size": 64}
# One block of gated delta attention, and one of full attention.
HYBRID = {
    "full_attention_interval": 2,
    "head_dim": 64,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
VISION = {
    "tie_word_embeddings": False,
    "image_token_id": TOKEN_IDS["<|image_pad|>"],
    "video_token_id": TOKEN_IDS["<|video_pad|>"],
    "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
    "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
}
TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": SIZES["hidden_size"],
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
TOWER_3 = TOWER | {
    "hidden_act": "gelu_pytorch_tanh",
    "in_channels": 3,
    "patch_size": 16,
    "num_position_embeddings": 16,
}


def named(model_type, architecture):
    return {"model_type": model_type, "architectures": [architecture]}


def with_outliers(config):
    """Return random weights whose embeddings have a few large channels, so that rotation pays."""
    tensors = random_tensors(config)
    (name,) = (name for name in tensors if "embed_tokens" in name)
    tensors[name][:, ::64] *= 32
    return tensors


def write_qwen3(folder):
    config = named("qwen3", "Qwen3ForCausalLM") | TEXT
    return write_release(folder, config, with_outliers(config))


def write_qwen3_moe(folder):
    config = named("qwen3_moe", "Qwen3MoeForCausalLM") | TEXT | ROUTED
    return write_release(folder, config, split_experts(with_outliers(config)))


def write_qwen3_next(folder):
    config = named("qwen3_next", "Qwen3NextForCausalLM") | TEXT | ROUTED | SHARED | HYBRID
    tensors = with_outliers(config)
    return write_release(folder, config, split_experts(tensors | draft_head(tensors, "model")))


def draft_head(tensors, decoder):
    """Return the `mtp` module, which transformers never builds. Its block copies the last one."""
    last, width = f"{decoder}.layers.1.", SIZES["hidden_size"]
    block = {name: tensor for name, tensor in tensors.items() if name.startswith(last)}
    norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    return (
        renamed(block, last, "mtp.layers.0.")
        | {f"mtp.{norm}.weight": tensors[f"{decoder}.norm.weight"] for norm in norms}
        | {"mtp.fc.weight": torch.eye(width).repeat(1, 2).bfloat16()}
    )


def with_tower(model_type, architecture, text, deepstack):
    """Return the config of a Qwen3 model that sees, whose two parts each have their own."""
    text = {key: value for key, value in text.items() if key != "tie_word_embeddings"}
    text["dtype"] = text.pop("torch_dtype")
    tower = TOWER_3 | {"model_type": model_type, "deepstack_visual_indexes": deepstack}
    parts = {"text_config": text | {"model_type": f"{model_type}_text"}, "vision_config": tower}
    return named(model_type, architecture) | VISION | parts


def write_seeing(folder, config, tensors, processor="Qwen3VLProcessor"):
    """Store a release with its processor, which shrinks any image to a few tokens."""
    write_release(folder, config, tensors)
    settings = {
        "processor_class": processor,
        "patch_size": config["vision_config"]["patch_size"],
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    if processor == "Qwen3VLProcessor":
        settings["size"] = {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}
        video = settings | {"video_processor_type": "Qwen3VLVideoProcessor"}
        write_json(folder / "video_preprocessor_config.json", video)
        settings["image_processor_type"] = "Qwen2VLImageProcessorFast"
    else:
        settings |= {"min_pixels": 56 * 56, "max_pixels": 112 * 112}
        settings["image_processor_type"] = "Qwen2VLImageProcessor"
    write_json(folder / "preprocessor_config.json", settings)
    write_json(folder / "chat_template.json", {"chat_template": TEMPLATE})
    return folder


def qwen3_5(model_type, architecture, extra):
    text = TEXT | HYBRID | extra
    text |= {"layer_types": ["linear_attention", "full_attention"], "attn_output_gate": True}
    text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    rope = {key: text.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    rope |= {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 3, 2]}
    config = with_tower(model_type, architecture, text | {"rope_parameters": rope}, [])
    tensors = with_outliers(config)
    # The experts of the main blocks are stacked, and the draft's are not.
    return config, tensors | split_experts(draft_head(tensors, "model.language_model"))


def write_qwen3_5(folder):
    return write_seeing(folder, *qwen3_5("qwen3_5", "Qwen3_5ForConditionalGeneration", {}))


def write_qwen3_5_moe(folder):
    architecture = "Qwen3_5MoeForConditionalGeneration"
    return write_seeing(folder, *qwen3_5("qwen3_5_moe", architecture, ROUTED | SHARED))


def write_qwen2_5_vl(folder):
    config = named("qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration") | SIZES | VISION
    config["num_key_value_heads"] = 2
    config["rope_scaling"] = {"type": "mrope", "mrope_section": [4, 6, 6]}
    config["vision_config"] = TOWER | {"hidden_act": "silu", "in_chans": 3, "patch_size": 14}
    config["vision_config"] |= {"window_size": 112, "fullatt_block_indexes": [1]}
    tensors = renamed(with_outliers(config), r"^model\.language_model\.", "model.")
    tensors = renamed(tensors, r"^model\.visual\.", "visual.")
    return write_seeing(folder, config, tensors, "Qwen2_5_VLProcessor")


def qwen3_vl(model_type, architecture, extra):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [6, 5, 5]}
    config = with_tower(model_type, architecture, TEXT | extra | {"rope_scaling": rope}, [0])
    return config, with_outliers(config)


def write_qwen3_vl(folder):
    return write_seeing(folder, *qwen3_vl("qwen3_vl", "Qwen3VLForConditionalGeneration", {}))


def write_qwen3_vl_moe(folder):
    config, tensors = qwen3_vl("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", ROUTED)
    # This release stacks its experts as [expert, input, output].
    stacks = {name: tensor.mT for name, tensor in tensors.items() if ".experts." in name}
    return write_seeing(folder, config, tensors | stacks)


BLOCK = r"^model\.(language_model\.)?layers\.\d+\."
ATTENTION = BLOCK + r"self_attn\.[qkvo]_proj"
DELTA = BLOCK + r"linear_attn\.(in_proj_(qkvz|qkv|z)|out_proj)\."
MLP = BLOCK + r"mlp\.(gate|up|down)_proj"
EXPERTS = BLOCK + r"mlp\.experts\."
SHARED_EXPERT = BLOCK + r"mlp\.shared_expert\."
ROUTER, SHARED_GATE, TOWER_LAYERS = r"mlp\.gate\.", "shared_expert_gate", r"visual\."
DRAFT, HYBRID_FLOATS = "^mtp", (ROUTER, SHARED_GATE, "conv1d")
HYBRID_LAYERS = (ATTENTION, DELTA, EXPERTS, SHARED_EXPERT)

# The targets are low enough to make a plan mix 8-bit and 4-bit weights.
FAMILIES = (
    Family("Qwen3", write_qwen3, (ATTENTION, MLP), max_kl=0.004),
    Family("Qwen3 MoE", write_qwen3_moe, (ATTENTION, EXPERTS), (ROUTER,), max_kl=0.008),
    Family("Qwen3-Next", write_qwen3_next, HYBRID_LAYERS, HYBRID_FLOATS, max_kl=0.02),
    Family(
        "Qwen3.5",
        write_qwen3_5,
        (ATTENTION, DELTA, MLP),
        (TOWER_LAYERS, "conv1d", DRAFT),
        max_kl=0.004,
    ),
    Family(
        "Qwen3.5 MoE",
        write_qwen3_5_moe,
        HYBRID_LAYERS,
        (*HYBRID_FLOATS, TOWER_LAYERS, DRAFT),
        max_kl=0.02,
    ),
    Family("Qwen2.5-VL", write_qwen2_5_vl, (ATTENTION, MLP), (TOWER_LAYERS,), max_kl=0.004),
    Family("Qwen3-VL", write_qwen3_vl, (ATTENTION, MLP), (TOWER_LAYERS,), max_kl=0.004),
    Family(
        "Qwen3-VL MoE",
        write_qwen3_vl_moe,
        (ATTENTION, EXPERTS),
        (TOWER_LAYERS, ROUTER),
        max_kl=0.008,
    ),
)
