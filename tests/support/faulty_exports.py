"""Small whole exports, and one table of changes to them, with what the server makes of each.

The audit's tests read the table, and so does the check against the real server.
"""

import functools
import json
import re
import tempfile
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.exports import named, write
from tests.support.models import tiny_model

_SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
_ROUTED = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 128, "num_key_value_heads": 4}
_LATENT |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "v_head_dim": 64}
_GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_GROUPED |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
MODELS = {
    "qwen3": _SIZES,
    "qwen3_moe": _SIZES | _ROUTED,
    "deepseek_v3": _SIZES | _ROUTED | _LATENT | _GROUPED,
    "qwen3_next": _SIZES | _ROUTED | _DELTA | {"num_experts": 4},
}
_QUANTIZED = re.compile(r"(?<!kv_b)_proj$|_with_mqa$|in_proj_")
ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"


@functools.cache
def _float_model(family):
    """Its tensors and its config, as transformers saves them."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(family, **MODELS[family]).bfloat16().save_pretrained(folder)
        tensors = load_file(Path(folder, "model.safetensors"))
        config = json.loads(Path(folder, "config.json").read_text())
        return {name: tensor.clone() for name, tensor in tensors.items()}, config


def _parts(layer, weight, tag, dtype, input_scale):
    """One layer's tensors, as msModelSlim stores them."""
    if tag == "FLOAT":
        return {"weight": weight}
    weight = weight.float()
    if tag == "W8A8_MXFP8":
        blocks = weight.unflatten(1, (-1, 32))
        exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 7
        codes = (blocks / 2**exponents).flatten(1).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": (exponents[..., 0] + 127).byte()}
    scale = weight.abs().amax(1, keepdim=True) / (7 if tag == "W4A8_DYNAMIC" else 127)
    codes = (weight / scale).round()
    parts = {"weight": codes.char(), "weight_scale": scale, "weight_offset": scale * 0}
    if tag == "W4A8_DYNAMIC":
        slices = 16 if layer.endswith(("down_proj", "o_proj")) else 1
        parts["weight"] = (codes[0::2] % 16 + codes[1::2] % 16 * 16).byte().view(torch.int8)
        parts["scale_bias"] = 8 * scale * codes.unflatten(1, (slices, -1)).sum(-1)
    if tag in ("W8A8", "W8A8_MIX"):
        deq_scale = scale[:, 0] * input_scale
        parts["deq_scale"] = deq_scale.view(torch.int32).long() if dtype == "float16" else deq_scale
        parts["input_scale"], parts["input_offset"] = torch.tensor([input_scale]), torch.zeros(1)
        parts["quant_bias"] = torch.zeros(len(codes)).int()
    return parts


class Export:
    """A model of two blocks in msModelSlim's layout. Each change returns the export."""

    def __init__(self, family="qwen3", tag="W8A8_DYNAMIC", dtype="bfloat16", **settings):
        """`settings` change config.json alone."""
        self.floats, config = _float_model(family)
        self.config = deepcopy(config) | {"dtype": dtype} | settings
        self.tensors, self.other_files = dict(self.floats), {}
        self.description = {"version": "1.0.0"} | dict.fromkeys(self.tensors, "FLOAT")
        self.quantize(_QUANTIZED, tag)

    def quantize(self, pattern, tag, input_scale=2**-4):
        for name, weight in self.floats.items():
            layer = name.removesuffix(".weight")
            if weight.dim() == 2 and re.search(pattern, layer):
                parts = _parts(layer, weight, tag, self.config["dtype"], input_scale)
                self.remove(rf"^{re.escape(layer)}\.")
                self.tensors |= named(layer, parts)
                self.description |= dict.fromkeys(named(layer, parts), tag)
        return self

    def remove(self, pattern):
        self.tensors = {n: t for n, t in self.tensors.items() if not re.search(pattern, n)}
        return self.untag(pattern)

    def untag(self, pattern):
        self.description = {n: t for n, t in self.description.items() if not re.search(pattern, n)}
        return self

    def change(self, pattern, how):
        self.tensors |= {n: how(t) for n, t in self.tensors.items() if re.search(pattern, n)}
        return self

    def add(self, name, tensor):
        self.tensors[name], self.description[name] = tensor, "FLOAT"
        return self

    def describe(self, **settings):
        self.description |= settings
        return self

    def beside(self, file, content):
        """Add a file of tensors, or of JSON."""
        self.other_files[file] = content
        return self

    def write(self, folder):
        write(folder, self.tensors, self.config, "quant_model_weights.safetensors")
        (folder / "quant_model_description.json").write_text(json.dumps(self.description))
        for file, content in self.other_files.items():
            if file.endswith(".json"):
                (folder / file).write_text(json.dumps(content))
            else:
                save_file(content, folder / file)
        return folder


@dataclass(frozen=True)
class Case:
    """An export, and the effect of its worst fault: "load", "call", "numbers", or None."""

    build: Callable[[], Export]
    effect: str | None = None
    words: str = ""  # of the audit's error
    chip: str = "A2"

    @property
    def loads(self):
        return self.effect != "load"

    def write(self, folder):
        return self.build().write(folder)


def _int4_experts():
    return Export("qwen3_moe").quantize(r"\.experts\.", "W4A8_DYNAMIC")


def _mxfp8(group_size):
    return Export(tag="W8A8_MXFP8").describe(group_size=group_size)


def _as_words(scale):
    return scale.view(torch.int32).long()


def _indexed(shard):
    export = Export()
    index = {"weight_map": dict.fromkeys(export.tensors, shard)}
    return export.beside("model.safetensors.index.json", index)


_STRAY = "inputs.safetensors", {"input": torch.ones(1)}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
SOUND = {
    "dense": Case(Export),
    "static": Case(lambda: Export(tag="W8A8")),
    "weight_only": Case(lambda: Export(tag="W8A16")),
    "dense_int4": Case(lambda: Export(tag="W4A8_DYNAMIC")),
    "mxfp8": Case(lambda: _mxfp8(32), chip="950"),
    "moe": Case(lambda: Export("qwen3_moe")),
    "int4_experts": Case(lambda: _int4_experts().describe(group_size=0)),
    "deepseek": Case(lambda: Export("deepseek_v3")),
    "qwen3_next": Case(lambda: Export("qwen3_next")),
    "in_proj_ba_in_float": Case(lambda: Export("qwen3_next").quantize("in_proj_ba", "FLOAT")),
    "untagged_embedding": Case(lambda: Export().untag("embed_tokens")),
    "untagged_head": Case(lambda: Export().untag("lm_head")),
    "untagged_o_proj": Case(lambda: Export().quantize("o_proj", "FLOAT").untag("o_proj")),
    "mix_in_float16": Case(lambda: Export(tag="W8A8_MIX", dtype="float16")),
    "zero_bias": Case(lambda: Export().add(f"{MLP}.up_proj.bias", torch.zeros(256))),
    "file_outside_the_index": Case(
        lambda: _indexed("quant_model_weights.safetensors").beside(*_STRAY)
    ),
    "skipped_input_scale": Case(
        lambda: Export("qwen3_moe").add(f"{ATTENTION}.o_proj.input_scale", torch.ones(1))
    ),
    "norm_bias": Case(lambda: Export().add("model.norm.bias", torch.ones(128))),
}
FAULTY = {
    "own_input_scales": Case(
        lambda: Export(tag="W8A8").quantize("k_proj", "W8A8", input_scale=2**-3),
        "numbers",
        "one input_scale",
    ),
    "own_input_scales_in_mix": Case(
        lambda: Export(tag="W8A8_MIX").quantize("up_proj", "W8A8_MIX", input_scale=2**-3),
        "numbers",
        "one input_scale",
    ),
    "dropped_bias": Case(
        lambda: Export().add(f"{ATTENTION}.q_proj.bias", torch.ones(256)), "numbers", "drops"
    ),
    "dropped_bias_in_mix": Case(
        lambda: Export(tag="W8A8_MIX").add(f"{MLP}.up_proj.bias", torch.ones(256)),
        "numbers",
        "drops",
    ),
    "no_correction_bias": Case(
        lambda: Export("deepseek_v3").remove("e_score"), "numbers", "e_score_correction_bias"
    ),
    "no_weight_offset": Case(
        lambda: Export(tag="W8A16").remove("weight_offset"), "numbers", "lacks weight_offset"
    ),
    "no_final_norm": Case(lambda: Export().remove(r"model\.norm"), "numbers", "no shard holds"),
    "int64_deq_scale_in_bfloat16": Case(
        lambda: Export(tag="W8A8_MIX").change("deq_scale", _as_words), "numbers", "deq_scale"
    ),
    "narrower_config": Case(lambda: Export(intermediate_size=128), "numbers", "implies"),
    "wider_config": Case(lambda: Export(intermediate_size=512), "load", "implies"),
    "per_token_in_float16": Case(lambda: Export(dtype="float16"), "call", "to bfloat16"),
    "untagged_gate_proj": Case(
        lambda: Export().quantize(r"\.mlp\.", "FLOAT").untag("gate_proj"), "load", "as FLOAT"
    ),
    "untagged_codes": Case(lambda: Export().untag("o_proj"), "load", "does not list it"),
    "mixed_tags": Case(lambda: Export().quantize("k_proj", "FLOAT"), "load", "mixed tags"),
    "static_experts": Case(lambda: Export("qwen3_moe", "W8A8"), "load", "no W8A8 method"),
    "groups_beside_int4_experts": Case(
        lambda: _int4_experts().describe(group_size=128), "load", "group_size is 128"
    ),
    "group_of_0_beside_mxfp8": Case(lambda: _mxfp8(0), "load", "group_size is 0", "950"),
    "group_of_128_beside_mxfp8": Case(lambda: _mxfp8(128), "load", "group_size is 128", "950"),
    "flat_weight_scale": Case(
        lambda: Export().change("weight_scale", torch.flatten), "load", "weight_scale is [128]"
    ),
    "flat_scale_of_experts": Case(
        lambda: Export("qwen3_moe").change(r"experts.*weight_scale", torch.flatten),
        "load",
        "weight_scale is [128]",
    ),
    "deq_scale_as_a_column": Case(
        lambda: Export(tag="W8A8").change("deq_scale", lambda scale: scale[:, None]),
        "load",
        "deq_scale is [128, 1]",
    ),
    "summed_scale_bias": Case(
        lambda: _int4_experts().change(r"down_proj\.scale_bias", lambda b: b.sum(1, keepdim=True)),
        "numbers",
        "scale_bias is [128, 1]",
    ),
    "scalar_input_scale": Case(
        lambda: Export(tag="W8A8").change("input_scale", torch.squeeze), "load", "input_scale is []"
    ),
    "one_scale_for_the_weight": Case(
        lambda: Export().change("weight_scale|weight_offset", lambda column: column[:1]),
        "load",
        "weight_scale is [1, 1]",
    ),
    "missing_block": Case(lambda: Export().remove(r"layers\.1\."), "load", "this block"),
    "missing_scale": Case(lambda: Export().remove("o_proj.weight_scale"), "numbers", "lacks"),
    "stray_input_scale": Case(
        lambda: Export().add(f"{ATTENTION}.o_proj.input_scale", torch.ones(1)),
        "load",
        "Nothing uses",
    ),
    "one_expert_in_float": Case(
        lambda: Export("qwen3_moe").quantize(r"experts\.2\.", "FLOAT"), "numbers", "mixed tags"
    ),
    "untagged_first_expert": Case(
        lambda: Export("qwen3_moe", "FLOAT").untag(r"1\.mlp\.experts\.0\.down"), "load", "as FLOAT"
    ),
    "cache_scales_without_a_type": Case(
        lambda: Export().add(f"{ATTENTION}.k_proj.kv_cache_scale", torch.ones(128)),
        "load",
        "no kv_cache_type",
    ),
    "stray_file": Case(lambda: Export().beside(*_STRAY), "load", "Move it out"),
    "float_weights_beside": Case(
        lambda: Export().beside("model.safetensors", Export().floats), "numbers", "a second"
    ),
    "float_models_index": Case(lambda: _indexed("model-00001.safetensors"), "load", "Delete it"),
    "quantized_embedding": Case(
        lambda: Export().quantize("embed_tokens", "W8A8_DYNAMIC"), "call", "in float"
    ),
    "quantized_router": Case(
        lambda: Export("deepseek_v3").quantize(r"mlp\.gate$", "W8A8_DYNAMIC"), "load", "in float"
    ),
    "no_topk_method": Case(lambda: Export("deepseek_v3", topk_method="greedy"), "load", "noaux_tc"),
    "unknown_tensor": Case(
        lambda: Export().add(f"{ATTENTION}.q_proj.smooth_scale", torch.ones(128)),
        "load",
        "no parameter",
    ),
    "untagged_in_proj_ba": Case(
        lambda: Export("qwen3_next").quantize("in_proj_ba", "FLOAT").untag("in_proj_ba"),
        "load",
        "as FLOAT",
    ),
    "extra_block": Case(
        lambda: Export(num_hidden_layers=1, layer_types=["full_attention"]), "load", "is stored"
    ),
    "source_fp8_config": Case(lambda: Export(quantization_config=_FP8), "load", "Remove"),
    "config_hides_description": Case(
        lambda: Export(quantization_config={"quant_method": "ascend", "bits": 8}), "load", "Remove"
    ),
    "quantized_kv_b_proj": Case(
        lambda: Export("deepseek_v3").quantize("kv_b_proj", "W8A8_DYNAMIC"), "load", "in float"
    ),
}
CASES = SOUND | FAULTY
