"""Shows the exporter a model as it needs it, in a folder of its own. The source is only read."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from tqdm import tqdm

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import DESCRIPTIONS, read_config
from labkit.extras.models.exporter.environment import REFUSED_IN_PATHS
from labkit.extras.models.loading import is_path, loading
from labkit.files.documents import read_json
from labkit.files.readers import pickles
from labkit.files.readers.safetensors import shard_map
from labkit.progress import progress_stream

Document = dict[str, Any]

# The tool copies every .json and .txt into the export, so it sees no others: they may be private.
SETTINGS = (
    *("config.json", "generation_config.json", "*processor_config.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"),
)
CODE = ("*.py",)
PICKLES = ("pytorch_model*.bin",)
_INDEX = "model.safetensors.index.json"
_DRAFT_SHARD = "model-00163-of-000163.safetensors"  # DeepSeek's adapters want a regular file
_HEAD = "lm_head.weight"
_RELEASED_IN = ("fp8", "mxfp4", "compressed-tensors")  # by makers who publish no 16-bit weights


class _Bar(tqdm):
    """A download's progress, as plain text that shows only if it takes a while."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"file": progress_stream(), "leave": False, "delay": 1})

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        """Draw only a bar that closing will clear. The hub also redraws those that never moved."""
        is_due = self.last_print_t >= self.start_t + self.delay
        return is_due and super().display(msg, pos)


def model_folder(model: str | os.PathLike[str]) -> Path:
    """Return a float model's folder. Of a Hugging Face name, fetch all but the weights."""
    if not isinstance(model, str | os.PathLike):
        raise LabError(f"model is a {type(model).__name__}. Save it, and give its folder or name.")
    folder = Path(model).expanduser()
    if not os.path.isdir(folder):
        if not isinstance(model, str) or is_path(model):
            raise LabError(f"There is no folder {model}. The working folder is {Path.cwd()}.")
        folder = _fetch(model, *SETTINGS, *CODE, DESCRIPTIONS)
    if not (folder / "config.json").is_file():
        raise LabError(f"{model} has no config.json. Give the folder of a whole float model.")
    if any(folder.glob(DESCRIPTIONS)):
        raise LabError(f"{model} is an export already. Give the float model that it was made from.")
    method = read_config(folder).quantization.quant_method
    if method and method not in _RELEASED_IN:
        raise LabError(f"{model} is already quantized, by {method}. Give the float model.")
    return folder


def with_weights(model: str | os.PathLike[str]) -> Path:
    """Return the folder of a model that `model_folder` took, with its weights fetched too."""
    if os.path.isdir(folder := Path(model).expanduser()):
        return folder
    # The settings are named again, as the hub may have a newer revision by now.
    folder = _fetch(str(model), *SETTINGS, *CODE, "*.safetensors", _INDEX)
    if not any(folder.glob("*.safetensors")):
        _fetch(str(model), *PICKLES)
    return folder


def _fetch(name: str, *patterns: str) -> Path:
    with loading(name):
        from huggingface_hub import snapshot_download

        others = ["*/*", "consolidated*"]
        folder = snapshot_download(
            name, allow_patterns=list(patterns), ignore_patterns=others, tqdm_class=_Bar
        )
    return Path(folder)


def files_of(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the files at the top of a folder that the patterns name."""
    return sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})


def stage(source: Path, staged: Path, *, old_transformers: bool, trust_remote_code: bool) -> None:
    """Fill a new folder with links to the weights, and settings that the exporter can read."""
    staged.mkdir()
    for file in files_of(source, SETTINGS + CODE if trust_remote_code else SETTINGS):
        shutil.copyfile(file, staged / file.name)
    config, tokenizer = _read(source / "config.json"), _read(source / "tokenizer_config.json")
    tokenizer = _with_pad_token(tokenizer, _read(source / "special_tokens_map.json"), source)
    if old_transformers:
        config, tokenizer = _for_transformers_4(config), _tokenizer_for_4(tokenizer, source)
    # MiniMax's adapter reads any other size of block from the config, and then drops it itself.
    quantization = config.get("quantization_config") or {}
    is_usual = (quantization.get("weight_block_size") or [128, 128]) == [128, 128]
    if quantization.get("quant_method") == "fp8" and is_usual:
        # The adapter applies the scales itself, and an older transformers refuses the method.
        config = _without(config, "quantization_config")
    if config.get("model_type") in ("llama", "mistral", "qwen2") and not config.get("head_dim"):
        # Qwen3's adapter takes these too, and rotates by head_dim.
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        if not (isinstance(width, int) and isinstance(heads, int) and heads):
            raise LabError(f"{source}'s config.json needs hidden_size and num_attention_heads.")
        config = config | {"head_dim": width // heads}
    if _stage_weights(source, staged, config):
        config = _untied(config)
    _write(staged / "config.json", config)
    _write(staged / "tokenizer_config.json", tokenizer)
    if not trust_remote_code:  # whatever an adapter asks transformers for, there is no code to run
        for file in files_of(staged, ("*config.json",)):
            _write(file, _without(_read(file), "auto_map"))


def restore(source: Path, export: Path) -> None:
    """Give an export the source's own tokenizer and code, and a config that names no folder."""
    # Unless a config names code, the scripts beside a model are its owner's, and may be private.
    has_code = any("auto_map" in _read(file) for file in files_of(source, ("*config.json",)))
    for file in files_of(source, SETTINGS + CODE if has_code else SETTINGS):
        if file.name != "config.json":
            shutil.copyfile(file, export / file.name)
    for file in files_of(export, ("*config.json",)):
        document = _read(file)
        kept = _without(document, "_name_or_path", "name_or_path", "tokenizer_file", "vocab_file")
        if own_code := _read(source / file.name).get("auto_map"):
            kept["auto_map"] = own_code
        if kept != document:
            _write(file, kept)


def _stage_weights(source: Path, staged: Path, config: Document) -> bool:
    """Link the weights and index them. Return whether the head has a tensor of its own."""
    if (source / "model.safetensors").is_file():  # for transformers, it outranks an index
        shards = [source / "model.safetensors"]
    elif (source / _INDEX).is_file():
        shards = sorted(set(shard_map(source / _INDEX).values()))
    else:
        shards = files_of(source, ("*.safetensors",))
    if not shards:
        shards = [_converted(file, staged) for file in files_of(source, PICKLES)]
    if not shards:
        raise LabError(f"{source} holds no weights. Give the folder of a whole float model.")
    index: dict[str, str] = {}
    for shard in shards:
        name = "model-all.safetensors" if shard.name == "model.safetensors" else shard.name
        if shard.parent != staged:
            _link(shard, staged / name)
        with safe_open(shard, "pt") as tensors:
            index |= dict.fromkeys(tensors.keys(), name)
    embedding = next((name for name in index if name.endswith("embed_tokens.weight")), None)
    parts = (config, config.get("text_config") or {})
    said = [part["tie_word_embeddings"] for part in parts if "tie_word_embeddings" in part]
    has_head = any(name.endswith("head.weight") for name in index)
    # A rotation changes the embedding and the head differently, so they cannot stay one tensor.
    untie = embedding is not None and (any(said) or not (said or has_head))
    if embedding and untie and not has_head:
        with safe_open(staged / index[embedding], "pt") as tensors:
            head = {_HEAD: tensors.get_tensor(embedding)}
        index[_HEAD] = "model-head.safetensors"
        save_file(head, staged / index[_HEAD], {"format": "pt"})
    _write(staged / _INDEX, {"metadata": {}, "weight_map": index})
    return untie


def _converted(file: Path, staged: Path) -> Path:
    """Write a pickle's tensors as safetensors, so that the tool never opens a pickle."""
    shard = staged / f"{file.stem}.safetensors"
    tensors = {name: read().contiguous().clone() for name, read in pickles.read(file).items()}
    save_file(tensors, shard, {"format": "pt"})
    return shard


def _link(file: Path, link: Path) -> None:
    """The tool follows a symbolic link and judges the real path, so some files need a hard one."""
    real = file.resolve()
    if not REFUSED_IN_PATHS.search(str(real)) and link.name != _DRAFT_SHARD:
        link.symlink_to(real)
        return
    try:
        os.link(real, link)
    except OSError:  # it is on another disk
        shutil.copyfile(real, link)


def _untied(config: Document) -> Document:
    inner = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}


def _for_transformers_4(config: Document) -> Document:
    """Add the older names of settings. Without them, transformers 4 silently takes defaults."""
    older: Document = {}
    if config.get("dtype"):
        older["torch_dtype"] = config["dtype"]
    if "num_local_experts" in config and config.get("model_type", "").startswith("qwen"):
        older["num_experts"] = config["num_local_experts"]
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        apart = ("rope_theta", "partial_rotary_factor")
        older |= {name: rope[name] for name in apart if name in rope}
        scaling = _without(rope, *apart)
        if scaling not in ({}, {"rope_type": "default"}):
            older["rope_scaling"] = {"type": scaling.get("rope_type", "default")} | scaling
    inner = {k: _for_transformers_4(v) for k, v in config.items() if k == "text_config" and v}
    return config | older | inner


def _tokenizer_for_4(settings: Document, source: Path) -> Document:
    """transformers 5 stores only tokenizer.json, which in 4 only the fast classes read."""
    settings = dict(settings)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    name = settings.get("tokenizer_class") or "TokenizersBackend"
    if (source / "tokenizer.json").is_file() and "auto_map" not in settings:
        fast = f"{name.removesuffix('Fast')}Fast"
        settings["tokenizer_class"] = (
            "PreTrainedTokenizerFast" if name == "TokenizersBackend" else fast
        )
    return settings


def _with_pad_token(settings: Document, special: Document, source: Path) -> Document:
    """The tool asks for padding although it reads one text at a time, so any token will do."""
    names = ("pad_token", "eos_token", "unk_token", "bos_token")
    token = next((s[name] for name in names for s in (settings, special) if s.get(name)), None)
    if token is None:  # an ordinary token made special would change how texts are cut
        added = _read(source / "tokenizer.json").get("added_tokens")
        token = added[0] if added else "<|pad|>"
    return settings | {"pad_token": token["content"] if isinstance(token, dict) else token}


def _without(document: Document, *keys: str) -> Document:
    return {
        key: _without(value, *keys) if isinstance(value, dict) else value
        for key, value in document.items()
        if key not in keys
    }


def _read(file: Path) -> Document:
    return read_json(file) if file.is_file() else {}


def _write(file: Path, document: Document) -> None:
    file.write_text(json.dumps(document, indent=2))
