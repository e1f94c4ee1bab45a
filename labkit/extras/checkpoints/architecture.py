"""The parameters that a config implies, from transformers' own model on the meta device."""

import importlib.util
from typing import Any

import torch

from labkit.errors import LabError
from labkit.extras.checkpoints.configs import Config

Shapes = dict[str, tuple[int, ...]]
# With these a config could name code to fetch and run, or have the model built quantized.
_UNUSED_KEYS = ("auto_map", "implementation", "quantization_config", "backbone")


def implied_parameters(config: Config) -> list[Shapes]:
    """Their shapes by name, in each spelling that a checkpoint may use. A tied one comes once.

    Raises LabError with the reason, if transformers cannot tell.
    """
    model_type = config.model_type
    if not model_type:
        raise LabError("config.json names no model_type")
    if importlib.util.find_spec("transformers") is None:
        raise LabError("that needs transformers, from labkit's models extra")
    import transformers

    library = f"transformers {transformers.__version__}"
    if model_type not in transformers.CONFIG_MAPPING:
        raise LabError(f"{library} does not know {model_type}")
    try:
        model = _build(transformers, plain_config(config.document))
        spellings = [dict(model.named_parameters())]
        # transformers 5 fuses experts and renames keys on loading, and undoes that on saving.
        if importlib.util.find_spec("transformers.core_model_loading"):
            from transformers.core_model_loading import revert_weight_conversion

            spellings.insert(0, revert_weight_conversion(model, dict(spellings[0])))
    except Exception as error:  # a model's constructor may raise anything at a strange config
        reason = " ".join(str(error).split())[:200]
        raise LabError(f"{library} cannot build this {model_type} ({reason})") from None
    return [{name: tuple(p.shape) for name, p in spelling.items()} for spelling in spellings]


def _build(transformers: Any, settings: dict[str, Any]) -> Any:
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    named: list[Any] = [getattr(transformers, name, None) for name in config.architectures or []]
    own = [model for model in named if getattr(model, "config_class", None) is type(config)]
    with torch.device("meta"):
        if own:
            return own[0](config)
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in key for word in _UNUSED_KEYS)
    }
