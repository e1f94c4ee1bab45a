"""Write a tiny random model as its family's real release is stored."""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# Each of the first 256 tokens is a byte, and these follow.
SPECIAL = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
)
TOKEN_IDS = {token: 256 + at for at, token in enumerate(SPECIAL)}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# What every family's config.json starts from, in the spelling of transformers 4.
SIZES = {
    "torch_dtype": "bfloat16",
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "bos_token_id": 256,
    "eos_token_id": 256,
    "tie_word_embeddings": False,
    "initializer_range": 0.06,
}
_SHARD = "model-00001-of-00001.safetensors"


@dataclass(frozen=True)
class Family:
    """One row of the table."""

    name: str
    write: Callable[[Path], Path]  # stores the release in a folder, and returns that
    # Patterns of stored tensors, written by hand. Each must match some, and all that it matches
    # must be quantized in the export, or left in float.
    quantized: tuple[str, ...] = ()
    in_float: tuple[str, ...] = ()
    trust_remote_code: bool = False
    chip: str = "A2"
    max_kl: float = 0.05  # the target of its tuning
    adapter: str | None = None  # in place of the family's own
    tokens: int | None = None  # fewer than usual, for a vocabulary that cannot shrink


def random_tensors(config):
    """Return the weights of the class that a config names, as transformers holds them."""
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, config["architectures"][0])(settings)
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith("bias"):  # constants would hide a mix-up
                parameter += 0.1 * torch.randn_like(parameter)
    return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}


def split_experts(tensors, gate="gate_proj", up="up_proj", down="down_proj"):
    """Give each routed expert its own three matrices, in place of transformers' stacks."""
    split = {}
    for name, tensor in tensors.items():
        holder, _, last = name.rpartition(".")
        parts = {"gate_up_proj": (gate, up), "down_proj": (down,)}.get(last)
        if not parts:
            split[name] = tensor
            continue
        for number, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                split[f"{holder}.{number}.{part}.weight"] = weight
    return split


def renamed(tensors, pattern, replacement):
    return {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}


def write_release(folder, config, tensors):
    """Store the config as given, the tensors under an index, and a tokenizer of bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    own = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(own, folder / _SHARD, metadata={"format": "pt"})
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in own.values())}}
    index["weight_map"] = dict.fromkeys(own, _SHARD)
    write_json(folder / "model.safetensors.index.json", index)
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": 256})
    _write_tokenizer(folder)
    return folder


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1))


def _write_tokenizer(folder):
    """Write Qwen's kind of tokenizer, which every release of transformers reads."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {byte: number for number, byte in enumerate(alphabet)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "vocab.json", vocabulary)
    (folder / "merges.txt").write_text("#version: 0.2\n")
    added = {str(n): {"content": token, "special": True} for token, n in TOKEN_IDS.items()}
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": added,
        "eos_token": SPECIAL[0],
        "pad_token": SPECIAL[0],
        "chat_template": TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)
