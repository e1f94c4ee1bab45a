"""Stands in for the modeling file of DeepSeek V3 and Kimi K2, in the exporter's environment.

Their adapters pin transformers 4.48.2, which has no class for them. This is its Llama, with latent
attention and routed experts in one group.
"""

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from .configuration_stand_in import Config


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def turned(x, positions, theta):
    """Apply the rotary embedding to neighbouring pairs of channels."""
    speeds = theta ** -(torch.arange(0, x.shape[-1], 2).float() / x.shape[-1])
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    turns = torch.exp(1j * positions[:, None, :, None] * speeds)
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def indexer(config):
    """Hold the indexer's weights. It picks every token of a short text, so it need not run."""
    size, heads = config.index_head_dim, config.index_n_heads
    parts = {"wq_b": linear(config.q_lora_rank, heads * size), "k_norm": nn.LayerNorm(size)}
    parts["wk"] = linear(config.hidden_size, size)
    parts["weights_proj"] = linear(config.hidden_size, heads)
    return nn.ModuleDict(parts)


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, hidden, heads = config, config.hidden_size, config.num_attention_heads
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        self.q_a_proj = linear(hidden, config.q_lora_rank)
        self.q_a_layernorm = llama.LlamaRMSNorm(config.q_lora_rank)
        self.q_b_proj = linear(config.q_lora_rank, heads * (plain + rotary))
        self.kv_a_proj_with_mqa = linear(hidden, config.kv_lora_rank + rotary)
        self.kv_a_layernorm = llama.LlamaRMSNorm(config.kv_lora_rank)
        self.kv_b_proj = linear(config.kv_lora_rank, heads * (plain + value))
        self.o_proj = linear(heads * value, hidden)
        if hasattr(config, "index_topk"):
            self.indexer = indexer(config)

    def forward(self, hidden_states, position_ids, **_):
        config = self.config

        def by_head(x):
            x = x.unflatten(-1, (config.num_attention_heads, -1)).transpose(1, 2)
            return x.tensor_split([config.qk_nope_head_dim], -1)

        q, q_rotary = by_head(self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states))))
        compressed = self.kv_a_proj_with_mqa(hidden_states)
        latent, k_rotary = compressed.tensor_split([config.kv_lora_rank], -1)
        k, v = by_head(self.kv_b_proj(self.kv_a_layernorm(latent)))
        k_rotary = k_rotary[:, None].expand_as(q_rotary)
        q = torch.cat([q, turned(q_rotary, position_ids, config.rope_theta)], -1)
        k = torch.cat([k, turned(k_rotary, position_ids, config.rope_theta)], -1)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class Router(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        self.e_score_correction_bias = nn.Parameter(torch.empty(config.n_routed_experts))

    def forward(self, x):
        scores = (x.float() @ self.weight.float().T).sigmoid()
        chosen = (scores + self.e_score_correction_bias).topk(self.config.num_experts_per_tok)[1]
        shares = nn.functional.normalize(scores.gather(-1, chosen), p=1, dim=-1)
        return chosen, (shares * self.config.routed_scaling_factor).to(x.dtype)


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        narrow = Config(
            hidden_size=config.hidden_size, intermediate_size=config.moe_intermediate_size
        )
        self.gate = Router(config)
        self.experts = nn.ModuleList(llama.LlamaMLP(narrow) for _ in range(config.n_routed_experts))
        self.shared_experts = llama.LlamaMLP(narrow)

    def forward(self, x):
        (chosen, shares), y = self.gate(x), self.shared_experts(x).clone()
        for number, expert in enumerate(self.experts):
            if (tokens := (chosen == number).any(-1)).any():
                y[tokens] += expert(x[tokens]) * shares[chosen == number][:, None]
        return y


class Block(llama.LlamaDecoderLayer):
    def __init__(self, config, layer_idx):
        super().__init__(config, layer_idx)
        self.self_attn = Attention(config)
        if layer_idx >= config.first_k_dense_replace:
            self.mlp = Mixture(config)


class Model(llama.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
