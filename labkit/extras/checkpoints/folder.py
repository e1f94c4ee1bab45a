"""The index of a checkpoint folder: its config, its tags, and the headers of its shards."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, RootModel, StrictStr

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import Architecture, architecture_of
from labkit.extras.checkpoints.layouts import (
    ASCEND_V1,
    FLOAT,
    FLOAT_TYPES,
    FP8_BLOCKS,
    PARAMETERS,
    Compression,
    Layout,
    read_compression,
)
from labkit.files.documents import Shape, existing, read_json, validated
from labkit.files.readers.safetensors import Entry, read_header, shard_map, sibling_shards
from labkit.quant.recipes import FP8_BLOCK_SIZE, Source
from labkit.quant.server_rules import Placement, offered, serving_dtype

# With these a config could name code to fetch and run, or have the model built quantized.
_UNUSED_KEYS = ("auto_map", "implementation", "quantization_config", "backbone")

DESCRIPTION = "quant_model_description.json"
DESCRIPTIONS = "quant_model_description*.json"
Parts = dict[str, Entry]  # by the last part of each tensor's name


class ConfigError(LabError):
    """A key of the wrong type. The audit gives it as a finding."""

    def __init__(self, file: Path, message: str) -> None:
        super().__init__(message)
        self.file = file


class _Strict(BaseModel):
    """The server converts none of these: to it, the text "false" is true."""

    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=())


class Quantization(_Strict):
    quant_method: str | None = None
    weight_block_size: list[int] | None = None


class ModelSettings(_Strict):
    """What a multimodal model nests under text_config, and any other has at the top."""

    dtype: str | dict[str, Any] | None = None  # a model of several parts may name one for each
    torch_dtype: str | dict[str, Any] | None = None
    quantization_config: Quantization | None = None
    num_hidden_layers: int | None = None
    tie_word_embeddings: bool | None = None
    topk_method: str | None = None
    num_nextn_predict_layers: int | None = None
    num_mtp_modules: int | None = None
    mtp_num_layers: int | None = None
    num_mtp_layers: int | None = None

    @property
    def draft_blocks(self) -> int:
        """Return how many blocks predict further tokens. They follow the model's own."""
        counts = (
            self.num_nextn_predict_layers,
            self.num_mtp_modules,
            self.mtp_num_layers,
            self.num_mtp_layers,
        )
        return max(count or 0 for count in counts)


class _TopLevel(ModelSettings):
    model_type: str | None = None
    text_config: ModelSettings | None = None


@dataclass(frozen=True, eq=False)
class Config:
    """What labkit reads from config.json."""

    document: dict[str, Any]  # the whole file, for transformers; empty if there is none
    model_type: str
    settings: ModelSettings  # those of the language model
    quantization: Quantization
    declared: dict[str, Any]  # the whole quantization_config

    def value(self, key: str) -> Any:
        """Return the language model's value for any key, unchecked, or None if there is none."""
        return (self.document.get("text_config") or {}).get(key, self.document.get(key))


class AttentionTypes(_Strict):
    kv_cache_type: str | None = None
    fa_quant_type: str | None = None
    indexer_quant_type: str | None = None


class _Settings(_Strict):
    group_size: int | None = None


class _Tags(RootModel[dict[str, StrictStr]]):
    pass


@dataclass(frozen=True, eq=False)
class Description:
    """msModelSlim's tags and settings. It is empty for any other checkpoint."""

    file: Path | None = None
    tags: dict[str, str] = field(default_factory=dict)  # by the name of each tensor
    attention: AttentionTypes = field(default_factory=AttentionTypes)
    group_size: int | None = None


def read_config(folder: Path) -> Config:
    """Read a folder's config.json, which may be missing. Raise ConfigError for a bad key."""
    file = folder / "config.json"
    document = read_json(file) if file.exists() else {}
    top = _checked(_TopLevel, document, file)
    nested = top.text_config or ModelSettings()
    settings = top.model_copy(update={key: getattr(nested, key) for key in nested.model_fields_set})
    if top.quantization_config is not None:
        quantization, declared = top.quantization_config, document["quantization_config"]
    elif nested.quantization_config is not None:
        quantization = nested.quantization_config
        declared = document["text_config"]["quantization_config"]
    else:
        quantization, declared = Quantization(), {}
    return Config(document, top.model_type or "", settings, quantization, declared)


def _description_of(document: dict[str, Any], file: Path) -> Description:
    """Split a description into tags, whose keys have a dot in them, and settings."""
    tags = _checked(_Tags, {key: tag for key, tag in document.items() if "." in key}, file)
    attention = _checked(AttentionTypes, document, file)
    return Description(file, tags.root, attention, _checked(_Settings, document, file).group_size)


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


@dataclass(frozen=True, eq=False)
class Folder:
    """A checkpoint's config, tags and headers. No tensor has been read."""

    path: Path
    config: Config
    source: Source
    description: Description
    compression: Compression | None
    layers: dict[str, Parts]
    lost: dict[str, Path]  # tensors that the index lists and their shard does not give
    damage: dict[Path, str]  # shards that are missing or unreadable

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype that a server would run it in."""
        return serving_dtype(self.config.document)

    @property
    def model_type(self) -> str:
        """Return the config's model_type, which is empty if it names none."""
        return self.config.model_type

    @property
    def architecture(self) -> Architecture:
        """Return its family's row of the table."""
        return architecture_of(self.model_type)

    @property
    def size_bytes(self) -> int:
        """Return the size of all stored tensors."""
        entries = (entry for parts in self.layers.values() for entry in parts.values())
        return sum(entry.count * entry.bits // 8 for entry in entries)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """Return the layout of each quantized layer."""
        found = {name: self._layout(name, parts) for name, parts in self.layers.items()}
        return {name: layout for name, layout in found.items() if layout is not None}

    def tag(self, layer: str) -> str | None:
        """Return a layer's tag, or None where the description leaves the layer out."""
        if layer in self.layouts:
            return self.layouts[layer].tag
        is_listed = self.source != "msmodelslim" or f"{layer}.weight" in self.description.tags
        return FLOAT if is_listed else None

    def folds_bias(self, layer: str) -> bool:
        """Say whether the server adds a layer's quant_bias in place of its bias."""
        return "quant_bias" in self.layers.get(layer, {}) and self.tag(layer) != "W8A8_MIX"

    def placement(self, layer: str, chip: str | None, dtype: torch.dtype) -> Placement:
        """Return where a layer is served: on `chip`, or else the first with a method for it."""
        layout, kind = self.layouts[layer], self.architecture.kind_of(layer)
        beside = self._routed_methods.get(self.architecture.mixture_of(layer), "")
        home = layout.scheme.home_chip if layout.scheme else "A2"
        chips = [chip] if chip else [home, "950", "310P"]
        places = [Placement(name, dtype, kind, self.model_type) for name in chips]
        place = next((p for p in places if layout.method in offered(p, self.source)), places[0])
        return replace(place, routed_tag=beside)

    def home_chip(self, dtype: torch.dtype) -> str:
        """Return the chip to judge the whole export for: A2, unless a layer needs another."""
        chips = {self.placement(layer, None, dtype).chip for layer in self.layouts}
        return next((chip for chip in ("950", "310P") if chip in chips), "A2")

    @cached_property
    def _routed_methods(self) -> dict[str, str]:
        """Return the method of the routed experts, by the module that holds them."""
        return {
            self.architecture.mixture_of(name): layout.method
            for name, layout in self.layouts.items()
            if self.architecture.kind_of(name) == "routed expert"
        }

    def _layout(self, layer: str, parts: Parts) -> Layout | None:
        if self.source == "msmodelslim":
            tag = self.description.tags.get(f"{layer}.weight", FLOAT)
            return None if tag == FLOAT else ASCEND_V1.get(tag, Layout(tag, tag))
        weight = weight_of(parts)
        is_float = weight is None or weight.dtype in FLOAT_TYPES
        looks_float = is_float and not PARAMETERS.intersection(parts)
        if self.compression is None:
            return None if looks_float or weight is None else self._fp8_layout(weight, parts)
        # The file does not say which modules are Linear, so go by their shapes and names.
        is_matrix = weight is not None and len(weight.shape) == 2
        if looks_float and (not is_matrix or self.architecture.is_always_float(layer)):
            return None
        return self.compression.layout(layer, self.architecture, packed="weight_packed" in parts)

    def _fp8_layout(self, weight: Entry, parts: Parts) -> Layout:
        if self.config.quantization.weight_block_size != [FP8_BLOCK_SIZE] * 2:
            return Layout("FP8 (not in blocks of 128)", "FP8")
        if weight.dtype in ("I8", "U8"):
            return Layout("FP8 (packed FP4)", "FP8")
        return FP8_BLOCKS["scale" if "scale" in parts else "weight_scale_inv"]


def weight_of(parts: Parts) -> Entry | None:
    """Return the header of a layer's weight, packed or not."""
    return parts.get("weight") or parts.get("weight_packed")


def read_folder(path: str | os.PathLike[str]) -> Folder:
    """Read a checkpoint's config and headers. A damaged shard is noted, and not refused."""
    folder = existing(path)
    folder = folder if folder.is_dir() else folder.parent
    config = read_config(folder)
    source, description = _source(folder, config)
    compression = None
    if source == "compressed-tensors":
        compression = read_compression(config.declared, folder / "config.json")
    files, listed = _shards(folder, source)
    layers: dict[str, Parts] = {}
    damage: dict[Path, str] = {}
    found: set[str] = set()
    for file in files:
        try:
            if not file.is_file():
                raise LabError(f"The shard {file.name} is missing. Download or copy it again.")
            entries = read_header(file)[0]
        except LabError as error:
            damage[file] = str(error)
            continue
        found.update(entries)
        for name, entry in entries.items():
            layer, _, part = name.rpartition(".")
            layers.setdefault(layer, {})[part] = entry
    lost = {name: shard for name, shard in listed.items() if name not in found}
    return Folder(folder, config, source, description, compression, layers, lost, damage)


def _source(folder: Path, config: Config) -> tuple[Source, Description]:
    """Return whose format the folder is in, and the description if that is msModelSlim's."""
    method = config.quantization.quant_method
    # The server prefers tags in config.json to those in a file.
    if method in (None, "ascend") and any(key.endswith(".weight") for key in config.declared):
        return "msmodelslim", _description_of(config.declared, folder / "config.json")
    if described := sorted(folder.glob(DESCRIPTIONS)):
        file = folder / DESCRIPTION if folder / DESCRIPTION in described else described[0]
        return "msmodelslim", _description_of(read_json(file), file)
    if method == "compressed-tensors":
        return "compressed-tensors", Description()
    if method == "fp8":
        return "fp8", Description()
    if method not in (None, "ascend"):
        raise LabError(
            f"{folder} is quantized with {method}, which labkit does not read. It reads "
            "msModelSlim AscendV1, compressed-tensors and fp8 checkpoints."
        )
    raise LabError(
        f"{folder} is not a quantized checkpoint: it has no {DESCRIPTION}, and no "
        "quantization_config in config.json that gives a method or tags."
    )


def _shards(folder: Path, source: Source) -> tuple[list[Path], dict[str, Path]]:
    """Return the files that should be there, and the index's shard for each tensor."""
    stems = ["quant_model_weight", "model"] if source == "msmodelslim" else ["model"]
    for stem in stems:
        # As in transformers, a single file wins over an index that an earlier save left behind.
        for single in (folder / f"{stem}.safetensors", folder / f"{stem}s.safetensors"):
            if single.is_file():
                return [single], {}
        if indexes := sorted(folder.glob(f"{stem}*.safetensors.index.json")):
            listed = shard_map(indexes[0])
            if listed:
                return sorted(set(listed.values())), listed
        if files := sorted(folder.glob(f"{stem}*.safetensors")):
            return sibling_shards(files), {}
    if source == "msmodelslim":
        return [folder / "quant_model_weights.safetensors"], {}
    return [folder / "model.safetensors"], {}
