"""Stands in for the modeling file of MiniMax M2, in the exporter's environment.

Its adapter pins transformers 4.57.1, which has no class for it. This is its Llama, with norms on
the queries and keys, and Mixtral's experts behind a sigmoid router.
"""

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.mixtral.modeling_mixtral import MixtralBlockSparseTop2MLP as Expert

from .configuration_stand_in import Config


class Attention(llama.LlamaAttention):
    def __init__(self, config, layer_idx):
        super().__init__(config, layer_idx)
        self.q_norm = llama.LlamaRMSNorm(self.q_proj.out_features)
        self.k_norm = llama.LlamaRMSNorm(self.k_proj.out_features)

    def forward(self, hidden_states, position_embeddings, **_):
        q, k = self.q_norm(self.q_proj(hidden_states)), self.k_norm(self.k_proj(hidden_states))
        v = self.v_proj(hidden_states)
        q, k, v = (x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        size = self.config.rotary_dim
        turned = llama.apply_rotary_pos_emb(q[..., :size], k[..., :size], *position_embeddings)
        q, k = (torch.cat([t, x[..., size:]], -1) for t, x in zip(turned, (q, k), strict=True))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), None


class MiniMaxM2SparseMoeBlock(nn.Module):  # the adapter finds the router by this class's name
    def __init__(self, config):
        super().__init__()
        self.top_k, count = config.num_experts_per_tok, config.num_local_experts
        self.gate = nn.Linear(config.hidden_size, count, bias=False)
        self.experts = nn.ModuleList(Expert(config) for _ in range(count))
        self.register_buffer("e_score_correction_bias", torch.zeros(count))

    def forward(self, x):
        scores, y = self.gate(x.to(self.gate.weight.dtype)).sigmoid(), torch.zeros_like(x)
        chosen = (scores + self.e_score_correction_bias).topk(self.top_k)[1]
        shares = nn.functional.normalize(scores.gather(-1, chosen), p=1, dim=-1).to(x.dtype)
        for number, expert in enumerate(self.experts):
            if (tokens := (chosen == number).any(-1)).any():
                y[tokens] += expert(x[tokens]) * shares[chosen == number][:, None]
        return y


class Block(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.input_layernorm = llama.LlamaRMSNorm(config.hidden_size)
        self.self_attn = Attention(config, layer_idx)
        self.post_attention_layernorm = llama.LlamaRMSNorm(config.hidden_size)
        self.block_sparse_moe = MiniMaxM2SparseMoeBlock(config)

    def forward(self, hidden_states, **kwargs):
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return x + self.block_sparse_moe(self.post_attention_layernorm(x))


class Model(llama.LlamaForCausalLM):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(Block(config, n) for n in range(config.num_hidden_layers))
        rotary = Config(head_dim=config.rotary_dim, rope_theta=config.rope_theta)
        self.model.rotary_emb = llama.LlamaRotaryEmbedding(rotary)
