"""Hugging Face causal models and their text. transformers is imported only when needed."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from labkit.data.documents import read_json
from labkit.errors import LabError

_CHARACTERS_PER_TOKEN = 32  # ample, so that a long text need not be tokenized whole


def load_model(model: Any, tokenizer: Any = None) -> tuple[Any, Any, str]:
    """(model, tokenizer, name), from a name, a folder or a loaded model. Loads as float32."""
    # Where torchao is installed, transformers imports it, and it warns about its CUDA libraries.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    try:
        import transformers
    except ImportError:
        raise LabError(
            "A survey needs transformers, which is labkit's models extra. ./lab installs it; "
            "elsewhere run `pip install transformers`."
        ) from None
    loaded = isinstance(model, nn.Module)
    name = (
        str(getattr(model, "name_or_path", "") or "your model")
        if loaded
        else os.path.expanduser(model)
    )
    if not loaded:
        _refuse_quantized(Path(name))
    bars = transformers.utils.logging
    # In a notebook its progress bars are widgets, which a saved notebook would show as broken.
    hide_bars = "ipykernel" in sys.modules and bars.is_progress_bar_enabled()
    try:
        if hide_bars:
            bars.disable_progress_bar()
        if not loaded:
            causal = transformers.AutoModelForCausalLM
            model = causal.from_pretrained(name, trust_remote_code=False).float()
        if tokenizer is None:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the file readers and the model classes each have theirs
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        if loaded:
            fix = "Pass tokenizer= too."
        elif Path(name).exists() or name.startswith(("/", ".")):
            fix = "The folder needs config.json, the weights and the tokenizer of a causal model."
        else:
            fix = f"Offline, run `hf download {name} --local-dir DIR` elsewhere, and pass DIR here."
        raise LabError(f"Cannot load {name}: {reason}\n{fix}") from None
    finally:
        if hide_bars:
            bars.enable_progress_bar()
    return model, tokenizer, name


def windows(tokenizer: Any, text: str, tokens: int, window: int, what: str) -> list[Tensor]:
    """The first `tokens` tokens of a text, in separate windows [1, window]."""
    start = text[: max(tokens * _CHARACTERS_PER_TOKEN, 4096)].replace("\r\n", "\n")
    ids = tokenizer(start, return_tensors="pt", verbose=False).input_ids[:, :tokens]
    if ids.shape[1] < 2:
        raise LabError(f"The {what} text has {ids.shape[1]} token(s). Give a few hundred or more.")
    return [part for part in ids.split(window, dim=1) if part.shape[1] > 1]


def _refuse_quantized(folder: Path) -> None:
    config = folder / "config.json"
    declared = config.is_file() and read_json(config).get("quantization_config")
    if declared or (folder.is_dir() and any(folder.glob("quant_model_description*.json"))):
        raise LabError(f"{folder} is already quantized. Survey the float model, or audit this one.")
