"""Tiny random causal models, and a tokenizer of bytes. They need no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_LLAMA = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_ROUTED = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
_FAMILIES = {
    "gpt2": {},
    "qwen3_moe": _LLAMA | _ROUTED | {"num_experts": 4, "moe_intermediate_size": 64},
    "mixtral": _LLAMA | _ROUTED | {"num_local_experts": 4},
}


def tiny_model(family="llama", **settings):
    """Of a model_type. Its weights are wide enough for each block to change the logits."""
    settings = _SIZES | _FAMILIES.get(family, _LLAMA) | {"initializer_range": 0.1} | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise)


def saved(model, folder, **options):
    """The folder, once it holds the model and the tokenizer."""
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def logits_of(opened, ids):
    """Run an opened model a stage at a time."""
    flow = opened.enter(ids)
    for stage in opened.stages:
        with opened.loaded(stage):
            flow = opened.step(stage, flow)
    return opened.logits(flow)
