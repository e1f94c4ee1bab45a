"""The keys that labkit reads from config.json and from msModelSlim's description."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, RootModel, StrictStr

from labkit.errors import LabError
from labkit.files.documents import Shape, read_json, validated

# With these a config could name code to fetch and run, or have the model built quantized.
_UNUSED_KEYS = ("auto_map", "implementation", "quantization_config", "backbone")


class ConfigError(LabError):
    """A key of the wrong type. The audit gives it as a finding."""

    def __init__(self, file: Path, message: str) -> None:
        super().__init__(message)
        self.file = file


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a whole number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag)]


class _Strict(BaseModel):
    """The server converts none of these: to it, the text "false" is true."""

    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=())


class Quantization(_Strict):
    quant_method: str | None = None
    weight_block_size: list[int] | None = None


class Settings(_Strict):
    """What a multimodal model nests under text_config, and any other has at the top."""

    dtype: str | dict[str, Any] | None = None  # a model of several parts may name one for each
    torch_dtype: str | dict[str, Any] | None = None
    quantization_config: Quantization | None = None
    num_hidden_layers: int | None = None
    tie_word_embeddings: bool | None = None
    num_nextn_predict_layers: int | None = None
    num_mtp_modules: int | None = None
    mtp_num_layers: int | None = None
    num_mtp_layers: int | None = None

    @property
    def draft_blocks(self) -> int:
        """Those that predict further tokens, which are stored after the model's own."""
        counts = (
            self.num_nextn_predict_layers,
            self.num_mtp_modules,
            self.mtp_num_layers,
            self.num_mtp_layers,
        )
        return max(count or 0 for count in counts)


class _TopLevel(Settings):
    model_type: str | None = None
    text_config: Settings | None = None


@dataclass(frozen=True, eq=False)
class Config:
    document: dict[str, Any]  # the whole file, for transformers; empty if there is none
    model_type: str
    settings: Settings  # those of the language model
    quantization: Quantization
    declared: dict[str, Any]  # the whole quantization_config


class Attention(_Strict):
    kv_cache_type: str | None = None
    fa_quant_type: str | None = None
    indexer_quant_type: str | None = None


class _Tags(RootModel[dict[str, StrictStr]]):
    pass


@dataclass(frozen=True, eq=False)
class Description:
    """Empty for a checkpoint that is not msModelSlim's."""

    file: Path | None = None
    tags: dict[str, str] = field(default_factory=dict)  # by the name of each tensor
    attention: Attention = field(default_factory=Attention)


def read_config(folder: Path) -> Config:
    file = folder / "config.json"
    document = read_json(file) if file.exists() else {}
    top = _checked(_TopLevel, document, file)
    nested = top.text_config or Settings()
    settings = top.model_copy(update={key: getattr(nested, key) for key in nested.model_fields_set})
    if top.quantization_config is not None:
        quantization, declared = top.quantization_config, document["quantization_config"]
    elif nested.quantization_config is not None:
        quantization = nested.quantization_config
        declared = document["text_config"]["quantization_config"]
    else:
        quantization, declared = Quantization(), {}
    return Config(document, top.model_type or "", settings, quantization, declared)


def description_of(document: dict[str, Any], file: Path) -> Description:
    """A key with a dot in it names a tensor. The others are settings."""
    tags = _checked(_Tags, {key: tag for key, tag in document.items() if "." in key}, file)
    return Description(file, tags.root, _checked(Attention, document, file))


def _checked(shape: type[Shape], document: dict[str, Any], file: Path) -> Shape:
    try:
        return validated(shape, document, file)
    except LabError as error:
        raise ConfigError(file, str(error)) from None


def plain_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of config.json from which transformers builds its own float model."""
    return {
        key: plain_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in key for word in _UNUSED_KEYS)
    }
