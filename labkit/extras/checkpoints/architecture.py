"""What labkit knows of each family of models by name: one table, which everything else asks.

A row gives only what differs from `Architecture`'s defaults, which serve every other family.
Shapes and the modules themselves come from transformers, and what a server has methods for is in
`quant.server_rules`.

Fusions are those of `packed_modules_mapping` in vLLM's models, with the changes in vllm-ascend's
modelslim_config.py. Adapters are those of msModelSlim 26.1.0's config.ini; only the ones that
smooth have been run.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor

from labkit.quant.server_rules import LayerKind

# Layers go by the last word of their names.
Names = tuple[str, ...]

QKV = {"qkv_proj": ("q_proj", "k_proj", "v_proj")}
GATE_UP = {"gate_up_proj": ("gate_proj", "up_proj")}
W13 = {"w13": ("w1", "w3")}  # the same pair, as Mixtral, MiniMax and DeepSeek V4 store it
LATENT = {"fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa")}
DELTA = {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "in_proj_ba": ("in_proj_b", "in_proj_a")}
NEXT_DELTA = {name: (name,) for name in DELTA}  # stored fused, but looked up as parts are
OMNI = {"attn_qkv_proj": ("attn_q_proj", "attn_k_proj", "attn_v_proj")}


@dataclass(frozen=True)
class Feed:
    """A norm, and the layers that read its output."""

    norms: Names  # the first of these that the block has
    layers: Names


ATTENTION_FEED = Feed(
    norms=("input_layernorm", "self_attn_layer_norm", "ln_1"),
    layers=(
        *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa"),
        *("query_key_value", "c_attn", "in_proj_qkvz", "in_proj_ba"),
        *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "wk", "weights_proj"),
    ),
)
MLP_FEED = Feed(
    norms=(
        *("pre_feedforward_layernorm", "post_attention_layernorm", "final_layer_norm", "ln_2"),
        *ATTENTION_FEED.norms,  # in a parallel block, one norm feeds both halves
    ),
    layers=(
        *("gate_proj", "up_proj", "gate_up_proj", "fc1", "c_fc", "dense_h_to_4h"),
        *("gate", "shared_expert_gate"),
    ),
)
LATENT_FEEDS = (
    Feed(("q_a_layernorm",), ("q_b_proj", "wq_b")),
    Feed(("kv_a_layernorm",), ("kv_b_proj",)),
)
V4_FEEDS = (
    Feed(("input_layernorm",), ("kv_proj", "compressor.gate_proj", "indexer.gate_proj")),
    Feed(("q_a_norm",), ("q_b_proj",)),
)
PRODUCERS = {
    "o_proj": ("v_proj", "qkv_proj", "kv_b_proj"),
    "down_proj": ("up_proj", "gate_up_proj"),
}
# Latent attention multiplies by kv_b_proj's weight itself. The rest get no quantized method.
FLOAT_ONLY = ("kv_b_proj", "embed_tokens", "shared_expert_gate", "indexer.weights_proj")
V4_FLOAT_ONLY = (*FLOAT_ONLY, "attn.wo_a", "compressor.wkv", "compressor.wgate", "ffn.gate")
FLOAT_ROUTER = (*FLOAT_ONLY, "mlp.gate", "block_sparse_moe.gate")


@dataclass(frozen=True)
class Adapter:
    """One of msModelSlim's model adapters."""

    name: str  # its --model_type
    smooths: bool = False  # its iter_smooth takes the pairs of layers that labkit's does
    caches: bool = False  # its dynamic_cache works
    rotates: bool = False  # it takes a quarot step
    multimodal: bool = False  # it needs the multimodal apiversion, and an image in each sample
    own_code: bool = False  # the transformers that it pins has no class for the family
    assumes: tuple[tuple[str, int], ...] = ()  # settings that it fixes, whatever config.json says

    def objection(self, config: Mapping[str, object], trust_remote_code: bool) -> str | None:
        """Return why it cannot export the model of this config.json, or None."""
        adapter = f"msModelSlim's {self.name} adapter"
        for key, value in self.assumes:
            if config.get(key, value) != value:
                return (
                    f"{adapter} takes only a model of the release's shape: it builds one whose "
                    f"{key} is {value}, and this has {config[key]}."
                )
        if self.own_code and not config.get("auto_map"):
            return (
                f"{adapter} runs the release's own modeling file, and config.json names none. "
                "Copy the release's .py files, and the auto_map of its config.json."
            )
        if self.own_code and not trust_remote_code:
            return (
                f"{adapter} runs the release's own modeling file. If you trust that code, pass "
                "--trust-remote-code, or trust_remote_code=True."
            )
        return None


@dataclass(frozen=True)
class Sharding:
    """How the server splits a family's layers among the cards."""

    by_output: Names = (
        *("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj"),
        *("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "conv1d"),
        *("in_proj_qkvz", "in_proj_ba", "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
        *("qkv", "linear_fc1"),  # of Qwen's vision tower, as are proj and linear_fc2
    )
    by_input: Names = ("o_proj", "out_proj", "down_proj", "w2", "proj", "linear_fc2")
    by_token: Names = ("embed_tokens", "lm_head")
    whole: Names = ("q_a_proj", "kv_a_proj_with_mqa", "wq_b", "wk", "weights_proj", "pos_embed")
    repacked: Names = ("kv_b_proj", "conv1d")  # kept a second time, in an operator's layout
    prolog: Names = ("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj")  # npu_mla_prolog_v3's weights
    indexer: str = "indexer.wq_b"  # the queries of what makes latent attention sparse
    drafts: Names = ("mtp",)  # modules that only speculative decoding loads
    needs_expert_per_card: bool = False  # even where each expert is split among all the cards


@dataclass(frozen=True, eq=False)
class Architecture:
    """The roles of a family's layers. Its methods take whole names, such as "model.norm"."""

    # The layers that the server loads as one, by the name of the whole.
    fused: Mapping[str, Names] = field(default_factory=lambda: QKV | GATE_UP | LATENT | W13)
    adapter: Adapter = Adapter("default")
    routers: Names = ("gate", "router", "shared_expert_gate")
    experts: str = "experts"  # the module that holds the routed ones, by number
    shared_experts: Names = ("shared_expert", "shared_experts")
    head: str = "lm_head"
    embeddings: Names = ("wte", "wpe")  # beside all that have "embed" in their names
    keys: str = "k_proj"  # these two layers hold the scales of a quantized KV cache
    values: str = "v_proj"
    # The endings of the layers that the server loads only in float.
    float_only: Names = FLOAT_ONLY
    # Modules that only choose which tokens attention reads. No error there has a size to rank.
    selectors: Names = ("indexer",)
    runs_as: str = ""  # the model_type whose class in transformers runs it, if it has none itself
    asks_topk_method: bool = False  # the server's router has a correction bias only for noaux_tc
    skipped_parts: Names = ()  # tensors that its loader passes over, outside fused layers
    offset_norms: bool = False  # its norms scale by 1 + weight, and the server gives them no bias
    feeds: tuple[Feed, ...] = (ATTENTION_FEED, MLP_FEED, *LATENT_FEEDS)
    # For a layer that reads another's output with no norm between, what that other may be called.
    producers: Mapping[str, Names] = field(default_factory=PRODUCERS.copy)
    sharding: Sharding = field(default_factory=Sharding)

    def kind_of(self, layer: str) -> LayerKind:
        """Say whether a layer is dense, or part of a routed or a shared expert."""
        words = layer.split(".")
        if any(word in self.shared_experts for word in words[:-1]):
            return "shared expert"
        return "routed expert" if self.experts in words else "dense"

    def mixture_of(self, layer: str) -> str:
        """Return the module that holds an expert's layer, and the other experts beside it."""
        holders = (self.experts, *self.shared_experts)
        return ".".join(takewhile(lambda word: word not in holders, layer.split(".")))

    def is_fused(self, layer: str) -> bool:
        """Say whether the server loads a layer as part of another."""
        return any(layer.rpartition(".")[2] in parts for parts in self.fused.values())

    def speaks_for_experts(self, layer: str) -> bool:
        """Say whether a layer is of the first routed expert, whose tags the server goes by."""
        return f".{self.experts}.0." in f".{layer}"

    def is_router(self, layer: str) -> bool:
        """Say whether a module is a router, or part of one."""
        return any(word in self.routers for word in layer.split("."))

    def is_float_only(self, layer: str) -> bool:
        """Say whether the server needs the layer of this stored name in float."""
        return layer.endswith(tuple(f".{ending}" for ending in self.float_only))

    def is_selector(self, layer: str) -> bool:
        """Say whether a layer is part of sparse attention's choice of tokens."""
        return any(word in self.selectors for word in layer.split("."))

    def is_always_float(self, layer: str) -> bool:
        """Say whether a matrix is an embedding, the head or a router, which stay in float."""
        names = (*self.embeddings, self.head, *self.routers)
        return "embed" in layer or any(word in names for word in layer.split("."))

    @property
    def float_patterns(self) -> Names:
        """Return the wildcards that keep an exporter off the Linear modules that stay in float."""
        return (self.head, *(f"*.{router}" for router in self.routers))

    def fused_groups(self, layers: Iterable[str]) -> dict[str, list[str]]:
        """Return the parts of each of the server's matmuls, in order of first appearance."""
        whole = {part: fused for fused, parts in self.fused.items() for part in parts}
        groups: dict[str, list[str]] = {}
        for layer in layers:
            parent, dot, last = layer.rpartition(".")
            groups.setdefault(parent + dot + whole.get(last, last), []).append(layer)
        return groups

    def scheme_groups(self, layers: Iterable[str]) -> dict[str, list[str]]:
        """Return the layers that must share a scheme: a matmul's, and a block's routed experts."""
        of_expert = re.compile(rf"((?:.+\.)?{self.experts})\.\d+\..+")
        groups: dict[str, list[str]] = {}
        for fused, parts in self.fused_groups(layers).items():
            expert = of_expert.fullmatch(fused)
            groups.setdefault(expert[1] if expert else fused, []).extend(parts)
        return groups

    def norm_before(self, layer: str, modules: Collection[str]) -> str | None:
        """Return the nearest norm among `modules` that feeds the layer."""
        parent = layer.rpartition(".")[0]
        feeds = (f for f in self.feeds if any(layer.endswith(f".{end}") for end in f.layers))
        norms = [norm for feed in feeds for norm in feed.norms]
        while parent:
            for norm in norms:
                if f"{parent}.{norm}" in modules:
                    return f"{parent}.{norm}"
            parent = parent.rpartition(".")[0]
        return None

    def reader_of(self, layer: str, modules: Collection[str]) -> str | None:
        """Return the layer among `modules` that reads this one, as o_proj reads v_proj."""
        parent, _, last = layer.rpartition(".")
        for reader, producers in self.producers.items():
            if last in producers and f"{parent}.{reader}" in modules:
                return f"{parent}.{reader}"
        return None

    def producer_of(self, layer: str) -> str | None:
        """Return the usual name of the layer that this one reads, even if a model lacks it."""
        parent, _, last = layer.rpartition(".")
        return f"{parent}.{self.producers[last][0]}" if last in self.producers else None


DEFAULT = Architecture()
_LLAMA = Architecture(adapter=Adapter("Qwen3-8B", smooths=True, caches=True, rotates=True))
_EXPERT_EACH = Sharding(needs_expert_per_card=True)
_ONE_DRAFT = (("num_nextn_predict_layers", 1),)
_V32_SIZES = (("num_hidden_layers", 61), ("hidden_size", 7168), ("n_routed_experts", 256))
_GLM5_SIZES = (("num_hidden_layers", 78), ("hidden_size", 6144), ("n_routed_experts", 256))
_V4_SIZES = (
    *(("vocab_size", 129280), ("head_dim", 512), ("o_lora_rank", 1024), ("index_n_heads", 64)),
    *(("num_experts_per_tok", 6), ("num_hash_layers", 3)),
)
# By the model_type in config.json.
ARCHITECTURES = {
    "bailing_hybrid": Architecture(GATE_UP | LATENT),
    "deepseek_mtp": Architecture(GATE_UP | W13),
    "deepseek_v2": Architecture(GATE_UP | LATENT, float_only=FLOAT_ROUTER, asks_topk_method=True),
    "deepseek_v3": Architecture(
        GATE_UP | LATENT,
        Adapter("DeepSeek-V3", rotates=True, own_code=True, assumes=_ONE_DRAFT),
        float_only=FLOAT_ROUTER,
        asks_topk_method=True,
    ),
    "deepseek_v32": Architecture(
        GATE_UP | LATENT,
        Adapter("DeepSeek-V3.2", rotates=True, assumes=_V32_SIZES + _ONE_DRAFT),
        float_only=FLOAT_ROUTER,
        asks_topk_method=True,
    ),
    "deepseek_v4": Architecture(
        GATE_UP | W13,
        Adapter("DeepSeek-V4-Flash", rotates=True, assumes=_V4_SIZES),
        float_only=V4_FLOAT_ONLY,
        feeds=(*V4_FEEDS, ATTENTION_FEED, MLP_FEED),
    ),
    "gemma": Architecture(offset_norms=True),
    "gemma2": Architecture(offset_norms=True),
    "gemma3": Architecture(offset_norms=True),
    "gemma4": Architecture(QKV | GATE_UP | W13),
    # Its adapter's quarot asks for num_experts, which is not set, and omits shared experts.
    "glm4_moe": Architecture(
        QKV | GATE_UP | W13, Adapter("GLM-4.5", assumes=_ONE_DRAFT), float_only=FLOAT_ROUTER
    ),
    "glm4_moe_lite": Architecture(GATE_UP | LATENT),
    "glm4v_moe": Architecture(QKV | GATE_UP | W13),
    "glm_moe_dsa": Architecture(
        GATE_UP | LATENT,
        Adapter("GLM-5", rotates=True, assumes=_GLM5_SIZES + _ONE_DRAFT),
        float_only=FLOAT_ROUTER,
        asks_topk_method=True,
    ),
    "kimi_k2": Architecture(
        GATE_UP | LATENT,
        Adapter("Kimi-K2-Instruct-0905", rotates=True, own_code=True),
        float_only=FLOAT_ROUTER,
        asks_topk_method=True,
        runs_as="deepseek_v3",
    ),
    "llama": _LLAMA,
    "longcat_flash": Architecture(GATE_UP | LATENT, Adapter("LongCat-Flash-Chat")),
    "minimax_m2": Architecture(
        QKV | W13, Adapter("MiniMax-M2.7", rotates=True, own_code=True), sharding=_EXPERT_EACH
    ),
    "minimax_m3": Architecture(QKV | GATE_UP | W13),
    "minimax_m3_vl": Architecture(QKV | GATE_UP | W13),
    "mistral": _LLAMA,
    "mixtral": Architecture(float_only=FLOAT_ROUTER),
    "pangu_ultra_moe": Architecture(GATE_UP | LATENT),
    "pangu_ultra_moe_mtp": Architecture(GATE_UP | LATENT),
    "qwen2": _LLAMA,
    "qwen2_5_omni": Architecture(QKV | GATE_UP | OMNI | {"qkv": ("q", "k", "v")}),
    "qwen2_5_vl": Architecture(
        QKV | GATE_UP | W13, Adapter("Qwen2.5-VL-7B-Instruct", rotates=True, multimodal=True)
    ),
    "qwen3": _LLAMA,
    "qwen3_5": Architecture(
        QKV | GATE_UP | DELTA, Adapter("Qwen3.5-27B", multimodal=True), offset_norms=True
    ),
    "qwen3_5_moe": Architecture(
        QKV | GATE_UP | DELTA,
        Adapter("Qwen3.5-35B-A3B", multimodal=True),
        sharding=_EXPERT_EACH,
        offset_norms=True,
    ),
    "qwen3_moe": Architecture(
        QKV | GATE_UP | W13,
        Adapter("Qwen3-30B", smooths=True, caches=True, rotates=True),
        sharding=_EXPERT_EACH,
        skipped_parts=("weight_scale", "input_scale", "quant_bias"),
    ),
    "qwen3_next": Architecture(
        QKV | GATE_UP | NEXT_DELTA,
        Adapter("Qwen3-Next-80B-A3B-Instruct"),
        sharding=_EXPERT_EACH,
        offset_norms=True,
    ),
    "qwen3_omni_moe": Architecture(QKV | GATE_UP | OMNI),
    "qwen3_vl": Architecture(
        adapter=Adapter("Qwen3-VL-32B-Instruct", rotates=True, multimodal=True)
    ),
    "qwen3_vl_moe": Architecture(
        QKV | GATE_UP | W13,
        Adapter("Qwen3-VL-30B-A3B", rotates=True, multimodal=True),
        sharding=_EXPERT_EACH,
    ),
    "step3p5": Architecture(QKV | GATE_UP | W13, Adapter("Step-3.5-Flash"), sharding=_EXPERT_EACH),
    "step3p5_mtp": Architecture(QKV | GATE_UP | W13),
}


def architecture_of(model_type: str) -> Architecture:
    """Return the row for a config's model_type, or the default row if the table has none."""
    return ARCHITECTURES.get(model_type.removesuffix("_text"), DEFAULT)


def source_rows(layer: str, rows: int, columns: int, heads: int) -> Tensor:
    """Return the row of a producer that feeds each of its reader's columns, as int64 [columns]."""
    numbers, head_size = torch.arange(rows), columns // heads
    match layer.rpartition(".")[2]:
        case "gate_up_proj":
            numbers = numbers[-columns:]
        case "qkv_proj":  # the queries, then as many keys as values
            numbers = numbers[(rows + columns) // 2 :]
        case "kv_b_proj":  # each head's keys, then its values
            numbers = numbers.reshape(heads, -1)[:, -head_size:].flatten()
    if len(numbers) == columns:
        return numbers
    # Several query heads read each head of values.
    return numbers.reshape(-1, head_size).repeat_interleave(columns // len(numbers), 0).flatten()
