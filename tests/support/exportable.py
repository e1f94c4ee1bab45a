"""Tiny random models that the real exporter takes, stored as transformers 5 stores them."""

import hashlib

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from labkit.extras.models import exporter
from tests.support import needs

DENSE = {
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.08,
}
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}


@pytest.fixture
def real_exporter():
    needs.tool(exporter.is_installed(), "needs LABKIT_TOOLS, and `labkit tools install` there")


def write_model(settings, folder):
    """A model that reads bytes, with no pad token. A few channels are large, so smoothing pays."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    with torch.no_grad():
        for block in model.model.layers:
            attention = block.self_attn
            block.input_layernorm.weight[::16] *= 32
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
                layer.weight[:, ::16] /= 32
        model.lm_head.weight *= 3
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


def fingerprint(folder):
    """Every path under a folder, with its mode, time of change, links and contents."""
    found = {}
    for path in folder.rglob("*"):
        status, data = path.stat(), path.read_bytes() if path.is_file() else b""
        found[path] = (
            status.st_mode,
            status.st_mtime_ns,
            status.st_nlink,
            hashlib.sha256(data).digest(),
        )
    return found
