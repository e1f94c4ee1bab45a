"""Open a Hugging Face causal model: its modules without weights, and a reader for each weight.

transformers is imported only when it is needed.
"""

import copy
import logging
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from labkit.ascend.backends.npu import NotInstalledError, load_torch_npu
from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.checkpoints.folder import plain_config, read_config
from labkit.extras.models.layers import separate_experts
from labkit.extras.models.model import Model
from labkit.files.readers import Shelf, safetensors

_EXPERT = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.weight")
_ONE_FILE = "model.safetensors"


@torch.inference_mode(False)
def open_model(model: Any, tokenizer: Any = None) -> Model:
    """Open a model from its name, its folder or memory. Weights in safetensors stay on disk."""
    if isinstance(model, nn.Module):
        return _from_memory(model, tokenizer)
    if not isinstance(model, str | os.PathLike):
        raise LabError(f"model is a {type(model).__name__}. Give a name, a folder or a model.")
    name = os.path.expanduser(model)
    if (isinstance(model, os.PathLike) or _is_path(name)) and not Path(name).is_dir():
        raise LabError(f"There is no folder {name}. The working folder is {Path.cwd()}.")
    if Path(name).is_dir():
        _refuse_quantized(Path(name), name)
    with loading(name) as transformers:
        folder = _folder_of(name)
        module, dtype = skeleton_of(transformers, folder)
        tokenizer = tokenizer or tokenizer_of(transformers, name)
        weights, missing = bind(module, _stored(folder))
        if not missing:
            return Model(name, _lasting(name), module, weights, dtype, tokenizer)
        # Only transformers knows its other file formats, and all the names that it changes.
        whole, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        if absent := sorted(report["missing_keys"]):
            raise ValueError(f"its files lack {absent[0]}")
    note = f"The model was loaded whole, since no safetensors file holds {missing[0]} by that name."
    return replace(_from_memory(whole, tokenizer), dtype=dtype, notes=(note,))


@contextmanager
def loading(name: str, fix: str = "") -> Iterator[Any]:
    """Yield transformers, and turn what it raises into advice."""
    # Where torchao is installed, transformers imports it, and it warns about its CUDA libraries.
    for noisy in ("torchao", "torch.utils._pytree"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    try:
        import transformers
    except Exception as error:
        _refuse_broken_npu(error)
        if not isinstance(error, ImportError):
            raise
        raise LabError(
            "Running a model needs transformers, which is labkit's models extra. ./lab installs "
            "it; elsewhere run `pip install transformers`."
        ) from None
    bars = transformers.utils.logging
    # In a notebook its progress bars are widgets, which a saved notebook would show as broken.
    hide_bars = "ipykernel" in sys.modules and bars.is_progress_bar_enabled()
    try:
        if hide_bars:
            bars.disable_progress_bar()
        yield transformers
    except LabError:
        raise
    except Exception as error:  # the hub, the file readers and the model classes each have theirs
        _refuse_broken_npu(error)
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
        raise LabError(f"Cannot load {name}: {reason}\n{fix or _fix(name)}") from None
    finally:
        if hide_bars:
            bars.enable_progress_bar()


def skeleton_of(transformers: Any, folder: Path) -> tuple[Any, torch.dtype]:
    """Return the weightless modules that config.json implies, and the dtype that it names."""
    if not (folder / "config.json").is_file():
        raise ValueError("there is no config.json")
    stored = read_config(folder)
    if stored.model_type not in transformers.CONFIG_MAPPING:
        raise LabError(
            f"transformers {transformers.__version__} does not know the model_type of {folder}, "
            f"{stored.model_type!r}, and labkit never runs a model's own code. "
            "Upgrade transformers, or load the model yourself and pass it."
        )
    config = transformers.CONFIG_MAPPING[stored.model_type].from_dict(plain_config(stored.document))
    named = getattr(config, "dtype", None) or getattr(config, "torch_dtype", None)
    causal = transformers.AutoModelForCausalLM
    module = built(lambda: causal.from_config(config, trust_remote_code=False))
    return module, named if isinstance(named, torch.dtype) else torch.float32


def tokenizer_of(transformers: Any, name: str) -> Any:
    """Load the tokenizer of a name or folder, without running any code of its own."""
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _from_memory(model: Any, tokenizer: Any) -> Model:
    source = str(getattr(model, "name_or_path", ""))
    name = source or "your model"
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise LabError(
            f"{type(model).__name__} is not one of transformers' causal models. "
            "Load it with AutoModelForCausalLM. labkit.capture takes any module."
        )
    if getattr(getattr(model, "config", None), "quantization_config", None):
        raise _quantized(name)
    with loading(name, "Pass tokenizer= too.") as transformers:
        tokenizer = tokenizer or tokenizer_of(transformers, name)
    module = copied(model)
    stored = {key: parameter.detach for key, parameter in model.named_parameters()}
    return Model(name, _lasting(source), module, bind(module, stored)[0], model.dtype, tokenizer)


def _folder_of(name: str) -> Path:
    if _is_path(name):
        return Path(name)
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json")).parent
    optional = {"_raise_exceptions_for_missing_entries": False}
    cached_file(name, "quant_model_description.json", **optional)
    _refuse_quantized(folder, name)  # before its weights are fetched
    if cached_file(name, _ONE_FILE, **optional):
        return folder
    if index := cached_file(name, f"{_ONE_FILE}.index.json", **optional):
        for file in sorted({shard.name for shard in safetensors.shard_map(Path(index)).values()}):
            cached_file(name, file, **optional)
    return folder


def _stored(folder: Path) -> Shelf:
    """Return the tensors that transformers would load: a single file outranks an index."""
    if (folder / _ONE_FILE).is_file():
        return safetensors.read(folder / _ONE_FILE)
    return safetensors.read_folder(folder) if any(folder.glob("*.safetensors")) else {}


def built(make: Callable[[], Any]) -> Any:
    """Call `make` with parameters on the meta device. Buffers, which it computes, stay real."""

    def on_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:  # torch's stub says None
        return parameter if parameter.is_meta else _empty(parameter)

    with nn.modules.module.register_module_parameter_registration_hook(on_meta):
        return _ready(make())


def copied(model: nn.Module) -> Any:
    """Copy a model's modules and buffers, with its parameters on the meta device."""
    return _ready(copy.deepcopy(model, {id(p): _empty(p) for p in model.parameters()}))


def _empty(parameter: Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(parameter.shape, device="meta"), requires_grad=False)


def _ready(model: Any) -> Any:
    separate_experts(model)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            wide = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, buffer.to("cpu", wide))
    return model.eval()


def bind(module: Any, stored: Shelf) -> tuple[Shelf, list[str]]:
    """Load the buffers, and return each parameter's reader and the names of those with none."""
    whole = lru_cache(2)(lambda name: stored[name]())  # the two 3-D parameters being cut up

    def find(name: str) -> Callable[[], Tensor] | None:
        if key := next((key for key in spellings(name, module) if key in stored), None):
            return stored[key]
        if part := _EXPERT.fullmatch(name):
            fused = f"{part[1]}.{'down_proj' if part[3] == 'down' else 'gate_up_proj'}"
            if fused in stored:
                return partial(_of_expert, partial(whole, fused), int(part[2]), part[3])
        return None

    tied: dict[int, list[str]] = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        tied[id(parameter)].append(name)
    weights: Shelf = {}
    for names in tied.values():
        if read := next(filter(None, map(find, names)), None):
            weights |= dict.fromkeys(names, read)
    for name, buffer in module.named_buffers():
        if (read := find(name)) and (tensor := read()).shape == buffer.shape:
            buffer.copy_(tensor)  # such as a router's bias
    return weights, [names[0] for names in tied.values() if names[0] not in weights]


def spellings(name: str, module: Any) -> list[str]:
    """Return the names that a tensor or layer of this model may be stored under."""
    respelt = architecture_of(getattr(module.config, "model_type", "")).stored_name(name)
    return [name, name.removeprefix(f"{getattr(module, 'base_model_prefix', '')}."), respelt]


def _of_expert(whole: Callable[[], Tensor], number: int, kind: str) -> Tensor:
    return whole()[number] if kind == "down" else whole()[number].chunk(2)[kind == "up"]


def _is_path(name: str) -> bool:
    """Return whether it cannot be meant as a name on the hub, which is like owner/model."""
    return Path(name).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)


def _lasting(name: str) -> str:
    return str(Path(name).resolve()) if name and _is_path(name) else name


def _fix(name: str) -> str:
    if _is_path(name):
        return "The folder needs config.json, the weights and the tokenizer of a causal model."
    return (
        f"There is no folder {name} in {Path.cwd()}, so it was taken for a name on the hub. "
        f"Offline, run `hf download {name} --local-dir DIR` elsewhere, and pass DIR here."
    )


def _refuse_quantized(folder: Path, name: str) -> None:
    if read_config(folder).declared or any(folder.glob("quant_model_description*.json")):
        raise _quantized(name)


def _quantized(name: str) -> LabError:
    return LabError(
        f"{name} is already quantized. Give the float model, or audit or evaluate this one."
    )


def _refuse_broken_npu(error: Exception) -> None:
    """Blame torch_npu if it caused the error: transformers imports it wherever it is installed."""
    if "torch_npu" not in "".join(traceback.format_exception(error)):
        return
    try:
        load_torch_npu()
    except NotInstalledError:
        return
    except LabError as reason:
        raise LabError(
            f"transformers cannot start, since it imports torch_npu. {reason} "
            "Source CANN's set_env.sh, or uninstall torch_npu."
        ) from None
