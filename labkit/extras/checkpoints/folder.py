"""The index of a checkpoint folder: its config, its tags, and the headers of its shards."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from labkit.errors import LabError
from labkit.extras.checkpoints.compressed import Compression, read_compression
from labkit.extras.checkpoints.configs import Config, Description, description_of, read_config
from labkit.extras.checkpoints.layouts import (
    ASCEND_V1,
    FLOAT,
    FLOAT_TYPES,
    FP8_BLOCKS,
    PARAMETERS,
    Layout,
)
from labkit.files.documents import existing, read_json
from labkit.files.readers.safetensors import Entry, read_header, shard_map, sibling_shards
from labkit.quant.scheme import FP8_BLOCK_SIZE, Source
from labkit.quant.server_rules import Placement, kind_of, offered, serving_dtype

DESCRIPTION = "quant_model_description.json"
# Matrices that the server does not load as a quantized Linear: embeddings, heads and routers.
_NOT_LINEAR = re.compile(r"embed|(^|\.)(wte|wpe|lm_head|gate|router|shared_expert_gate)(\.|$)")
Parts = dict[str, Entry]  # by the last part of each tensor's name


@dataclass(frozen=True, eq=False)
class Folder:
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
        return serving_dtype(self.config.document)

    @property
    def model_type(self) -> str:
        return self.config.model_type

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """Those of the quantized layers."""
        found = {name: self._layout(name, parts) for name, parts in self.layers.items()}
        return {name: layout for name, layout in found.items() if layout is not None}

    def tag(self, layer: str) -> str | None:
        """None where the description leaves the layer out."""
        if layer in self.layouts:
            return self.layouts[layer].tag
        is_listed = self.source != "msmodelslim" or f"{layer}.weight" in self.description.tags
        return FLOAT if is_listed else None

    def placement(self, layer: str, chip: str | None, dtype: torch.dtype) -> Placement:
        """Without a chip, on the first that has a method for the layer."""
        layout, kind = self.layouts[layer], kind_of(layer)
        beside = self._routed_methods.get(layer.partition("shared_expert")[0], "")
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
        """By the prefix that routed experts have in common with the shared ones beside them."""
        return {
            name.rpartition("experts")[0]: layout.method
            for name, layout in self.layouts.items()
            if kind_of(name) == "routed expert"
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
        if looks_float and (weight is None or len(weight.shape) != 2 or _NOT_LINEAR.search(layer)):
            return None
        return self.compression.layout(layer, "weight_packed" in parts)

    def _fp8_layout(self, weight: Entry, parts: Parts) -> Layout:
        if self.config.quantization.weight_block_size != [FP8_BLOCK_SIZE] * 2:
            return Layout("FP8 (not in blocks of 128)", "FP8")
        if weight.dtype in ("I8", "U8"):
            return Layout("FP8 (packed FP4)", "FP8")
        return FP8_BLOCKS["scale" if "scale" in parts else "weight_scale_inv"]


def weight_of(parts: Parts) -> Entry | None:
    return parts.get("weight") or parts.get("weight_packed")


def read_folder(path: str | os.PathLike[str]) -> Folder:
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
    """Whose format the folder is in, and the description if that is msModelSlim's."""
    method = config.quantization.quant_method
    # The server prefers tags in config.json to those in a file.
    if method in (None, "ascend") and any(key.endswith(".weight") for key in config.declared):
        return "msmodelslim", description_of(config.declared, folder / "config.json")
    if described := sorted(folder.glob("quant_model_description*.json")):
        file = folder / DESCRIPTION if folder / DESCRIPTION in described else described[0]
        return "msmodelslim", description_of(read_json(file), file)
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
    """The files that should be there, and the index's shard for each tensor."""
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
