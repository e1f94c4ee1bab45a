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
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from labkit.ascend.backends.npu import NotInstalledError, load_torch_npu
from labkit.errors import LabError, within_memory
from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.checkpoints.folder import (
    DESCRIPTION,
    DESCRIPTIONS,
    Config,
    plain_config,
    read_config,
    read_folder,
)
from labkit.extras.checkpoints.layouts import FLOAT
from labkit.extras.models.layers import is_linear, separate_experts
from labkit.extras.models.left_out import LeftOut, left_out, remove_towers
from labkit.extras.models.model import Model
from labkit.extras.models.names import Origin, origins, saved_keys, stored_names
from labkit.extras.models.releases import dequantized, release_format, release_notes
from labkit.files.readers import Shelf, safetensors

_ONE_FILE = "model.safetensors"
_STAGES = "modules.json"  # sentence-transformers lists an embedding model's stages in it
_OPTIONAL: dict[str, Any] = {"_raise_exceptions_for_missing_entries": False}
# The endings of transformers' classes that do not predict the next token.
_NOT_CAUSAL = re.compile(r"((?<!Head)(?<!Heads)Model|MaskedLM|Classification|Answering|CTC)$")
_ROUTER_BUFFERS = (".e_score_correction_bias", ".tid2eid")
_OWN_CODE = "If you trust that code, pass --trust-remote-code (trust_remote_code=True in Python)."


@torch.inference_mode(False)
def open_model(model: Any, tokenizer: Any = None, *, trust_remote_code: bool = False) -> Model:
    """Open a model from its name, its folder or memory. Weights in safetensors stay on disk.

    With `trust_remote_code`, its own code may run for what transformers has no class for.
    """
    if isinstance(model, nn.Module):
        return _from_memory(model, tokenizer, trust_remote_code)
    if not isinstance(model, str | os.PathLike):
        raise LabError(f"model is a {type(model).__name__}. Give a name, a folder or a model.")
    name = os.path.expanduser(model)
    if (isinstance(model, os.PathLike) or is_path(name)) and not Path(name).is_dir():
        raise LabError(f"There is no folder {name}. The working folder is {Path.cwd()}.")
    if Path(name).is_dir():
        _refuse_unfit(Path(name), name)
    with loading(name) as transformers:
        folder = Path(name) if is_path(name) else _fetch_config(name, trust_remote_code)
        module, dtype = skeleton_of(transformers, folder, trust_remote_code, name)
        tokenizer = tokenizer or tokenizer_of(transformers, name, trust_remote_code)
        if not is_path(name):
            _fetch_weights(name)  # last, so that a refusal costs no long download
        config = read_config(folder)
        stored = _stored(folder, config)
        if any(folder.glob(DESCRIPTIONS)):
            add_biases(module, stored)
        weights, missing = bind(module, stored)
        if not missing:
            names = stored_names(module, stored)
            _refuse_bare_routers(module, names)
            return Model(
                name,
                _lasting(name),
                module,
                weights,
                dtype,
                tokenizer,
                remarks=release_notes(config),
                stored_names=names,
                left_out=_left_out(module, stored, names),
                folder=folder,
            )
        if config.declared or any(folder.glob(DESCRIPTIONS)):
            raise ValueError(f"its files lack {missing[0]}")
        # Only transformers knows its other file formats, and how to compute tensors from others.
        whole, report = type(module).from_pretrained(
            name, config=module.config, output_loading_info=True
        )
        if absent := sorted(report["missing_keys"]):
            raise ValueError(f"its files lack {absent[0]}")
    note = f"The model was loaded whole, since no safetensors file holds {missing[0]} by that name."
    opened = _from_memory(whole, tokenizer, trust_remote_code)
    return replace(opened, dtype=dtype, remarks=(note,), folder=folder)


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


def skeleton_of(
    transformers: Any, folder: Path, trust_remote_code: bool = False, name: str = ""
) -> tuple[Any, torch.dtype]:
    """Return the weightless modules that config.json implies, and the dtype that it names."""
    if not (folder / "config.json").is_file():
        raise ValueError("there is no config.json")
    stored, name = read_config(folder), name or str(folder)
    known_as = architecture_of(stored.model_type).runs_as or stored.model_type
    is_own = known_as not in transformers.CONFIG_MAPPING
    if is_own:
        config = _own_config(transformers, folder, stored, trust_remote_code)
    else:
        config = transformers.CONFIG_MAPPING[known_as].from_dict(plain_config(stored.document))
        _refuse_not_causal(name, config, config.architectures or ())
    named = getattr(config, "dtype", None) or getattr(config.get_text_config(), "dtype", None)
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = auto if is_causal else transformers.AutoModelForImageTextToText
    with within_memory(f"One block of {name}"):
        module = built(lambda: auto.from_config(config, trust_remote_code=is_own))
    return module, named if isinstance(named, torch.dtype) else torch.float32


def _own_config(transformers: Any, folder: Path, stored: Config, trust_remote_code: bool) -> Any:
    """Build a config by the model's own code, if the user allows that."""
    unknown = (
        f"transformers {transformers.__version__} does not know the model_type of {folder}, "
        f"{stored.model_type!r}"
    )
    if "auto_map" not in stored.document:
        raise LabError(f"{unknown}. Upgrade transformers, or load the model yourself and pass it.")
    if not trust_remote_code:
        raise LabError(f"{unknown}, and labkit never runs a model's own code unasked. {_OWN_CODE}")
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    vars(config).pop("quantization_config", None)
    return config


def tokenizer_of(transformers: Any, name: str, trust_remote_code: bool = False) -> Any:
    """Load the tokenizer of a name or folder. Code of its own runs only if it is trusted."""
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise LabError(f"The tokenizer of {name} is code of its own. {_OWN_CODE}") from None


def _from_memory(model: Any, tokenizer: Any, trust_remote_code: bool) -> Model:
    source = str(getattr(model, "name_or_path", ""))
    name = source or "your model"
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise LabError(
            f"{type(model).__name__} is not one of transformers' causal models. "
            "Load it with AutoModelForCausalLM. labkit.capture takes any module."
        )
    _refuse_not_causal(name, model.config, [type(model).__name__])
    if getattr(model.config, "quantization_config", None):
        raise _quantized(name)
    with loading(name, "Pass tokenizer= too.") as transformers:
        tokenizer = tokenizer or tokenizer_of(transformers, name, trust_remote_code)
    module, keys = copied(model), saved_keys(model)
    stored = {key: parameter.detach for key, parameter in model.named_parameters()}
    weights, names = bind(module, stored, convert=False)[0], stored_names(module, keys)
    return Model(
        name,
        _lasting(source),
        module,
        weights,
        model.dtype,
        tokenizer,
        stored_names=names,
        left_out=_left_out(module, keys, names),
    )


def _left_out(module: Any, keys: Collection[str], names: Mapping[str, str]) -> LeftOut:
    blocks = getattr(module.config.get_text_config(), "num_hidden_layers", 0)
    return left_out(set(keys).difference(names.values()), blocks)


def _refuse_bare_routers(module: Any, names: Mapping[str, str]) -> None:
    """Refuse files without a router's bias or table, which would stay at zero unnoticed."""
    for name, _ in module.named_buffers():
        if name.endswith(_ROUTER_BUFFERS) and name not in names:
            raise ValueError(f"its files lack {name}")


def _fetch_config(name: str, trust_remote_code: bool) -> Path:
    """Download the small files that say what a model on the hub is, and return their folder."""
    from huggingface_hub import snapshot_download
    from transformers.utils import cached_file

    folder = Path(cached_file(name, "config.json")).parent
    for file in (DESCRIPTION, _STAGES):
        cached_file(name, file, **_OPTIONAL)
    _refuse_unfit(folder, name)
    if trust_remote_code and "auto_map" in read_config(folder).document:
        snapshot_download(name, allow_patterns="*.py")
    return folder


def _fetch_weights(name: str) -> None:
    from transformers.utils import cached_file

    if cached_file(name, _ONE_FILE, **_OPTIONAL):
        return
    if index := cached_file(name, f"{_ONE_FILE}.index.json", **_OPTIONAL):
        for file in sorted({shard.name for shard in safetensors.shard_map(Path(index)).values()}):
            cached_file(name, file, **_OPTIONAL)


def _stored(folder: Path, config: Config) -> Shelf:
    """Return the folder's tensors as floats. As in transformers, one file outranks an index."""
    if any(folder.glob(DESCRIPTIONS)):
        export = read_folder(folder)
        if export.damage:
            raise LabError(next(iter(export.damage.values())))
        files = {entry.file for parts in export.layers.values() for entry in parts.values()}
        return safetensors.read(*sorted(files))
    if (folder / _ONE_FILE).is_file():
        stored = safetensors.read(folder / _ONE_FILE)
    else:
        stored = safetensors.read_folder(folder) if any(folder.glob("*.safetensors")) else {}
    return dequantized(stored, config) if release_format(config) else stored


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
    remove_towers(model)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            wide = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, buffer.to("cpu", wide))
    return model.eval()


def bind(module: Any, stored: Shelf, *, convert: bool = True) -> tuple[Shelf, list[str]]:
    """Load the buffers, and return each parameter's reader and the names of those with none.

    Without `convert`, the stored tensors already have transformers' names.
    """
    whole = lru_cache(2)(lambda key: stored[key]())  # the two 3-D parameters being cut up
    found = origins(module, stored, convert=convert)

    def find(name: str) -> Callable[[], Tensor] | None:
        if (origin := found.get(name)) is None:
            return None
        if origin.expert is None:
            return stored[origin.key]
        shape = module.get_parameter(name).shape
        return partial(_of_expert, partial(whole, origin.key), origin, shape)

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


def add_biases(model: Any, keys: Collection[str]) -> frozenset[str]:
    """Make room for stored biases that the config does not imply, and return their modules.

    The exporter's asymmetric smoothing gives them to norms and to linear layers.
    """
    added, names = set(), stored_names(model, keys)
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or getattr(module, "bias", None) is not None:
            continue
        is_stored = name in names and f"{names[name]}.bias" in keys
        is_head = module is model.get_output_embeddings()  # which is in no stage, and gets none
        if not is_stored or is_head or not (weight.dim() == 1 or is_linear(module)):
            continue
        module.bias = nn.Parameter(torch.empty(len(weight), device="meta"), requires_grad=False)
        if weight.dim() == 1:
            module.register_forward_hook(lambda norm, _, output: output + norm.bias)
        added.add(name)
    return frozenset(added)


def _of_expert(whole: Callable[[], Tensor], origin: Origin, shape: torch.Size) -> Tensor:
    """Cut a projection [N, K] out of the tensor that stacks all of a block's experts."""
    matrix = whole()[origin.expert]
    if origin.may_be_transposed and matrix.shape[1] != shape[1]:
        matrix = matrix.T
    if origin.projection == "down_proj":
        return matrix
    gate, up = matrix.chunk(2)
    return up if origin.projection == "up_proj" else gate


def is_path(name: str) -> bool:
    """Return whether it cannot be meant as a name on the hub, which is like owner/model."""
    return Path(name).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII)


def _lasting(name: str) -> str:
    return str(Path(name).resolve()) if name and is_path(name) else name


def _fix(name: str) -> str:
    if is_path(name):
        return "The folder needs config.json, the weights and the tokenizer of a causal model."
    return (
        f"There is no folder {name} in {Path.cwd()}, so it was taken for a name on the hub. "
        f"Offline, run `hf download {name} --local-dir DIR` elsewhere, and pass DIR here."
    )


def _refuse_unfit(folder: Path, name: str) -> None:
    """Refuse what the folder's small files show to be quantized, or to be an embedding model."""
    config = read_config(folder)
    if any(folder.glob(DESCRIPTIONS)):
        description = read_folder(folder).description
        if set(description.tags.values()) != {FLOAT}:
            raise _quantized(name)
    elif config.declared and not release_format(config):
        raise _quantized(name)
    if (folder / _STAGES).is_file():
        raise _not_causal(name, "an embedding model")


def _refuse_not_causal(name: str, config: Any, classes: Collection[str]) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise _not_causal(name, f"an encoder and a decoder ({config.model_type})")
    if classes and all(map(_NOT_CAUSAL.search, classes)):
        raise _not_causal(name, f"a {next(iter(classes))}")


def _not_causal(name: str, kind: str) -> LabError:
    return LabError(
        f"{name} is {kind}, and no causal language model. labkit judges a model by its predictions "
        "of the next token of a text, which would mean nothing here. To study its layers, "
        "run it under labkit.capture."
    )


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
