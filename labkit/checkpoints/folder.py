"""The index of a checkpoint folder: its config, its tags, and the headers of its shards."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from labkit.checkpoints.schemes import (
    ASCEND_V1,
    FLOAT,
    PARAMETERS,
    Scheme,
    compressed_group,
    compressed_scheme,
)
from labkit.data.documents import existing, read_json, well_formed
from labkit.data.readers.safetensors import Entry, read_header, shard_map, sibling_shards
from labkit.errors import LabError


@dataclass(frozen=True, eq=False)
class Folder:
    path: Path
    config: dict[str, Any]
    description: dict[str, str] | None  # AscendV1's tag for each tensor
    layers: dict[str, dict[str, Entry]]  # by layer, then by the last part of the tensor's name
    lost: dict[str, Path]  # tensors that the index lists and their shard does not give
    damage: dict[Path, str]  # shards that are missing or unreadable

    @property
    def dtype(self) -> torch.dtype:
        """What a server runs it in. vLLM takes a float32 model down to 16 bits."""
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        return torch.bfloat16 if named == "bfloat16" else torch.float16

    def scheme(self, layer: str) -> tuple[str | None, Scheme | None]:
        """The layer's tag (None if it has none), and its scheme if quantized and modelled."""
        if self.description is not None:
            tag = self.description.get(f"{layer}.weight")
            return tag, ASCEND_V1.get(tag or "")
        parts = self.layers.get(layer, {})
        weight = parts.get("weight") or parts.get("weight_packed")
        # The file does not say which modules are Linear, so go by what the others look like.
        other = (
            weight is None
            or len(weight.shape) != 2
            or "embed" in layer
            or layer.endswith(("wte", "wpe"))
        )
        if other and not PARAMETERS.intersection(parts):
            return FLOAT, None
        with well_formed(f"quantization_config in {self.path / 'config.json'}"):
            group = compressed_group(self.config["quantization_config"], layer)
            return (
                (FLOAT, None)
                if group is None
                else compressed_scheme(group, "weight_packed" in parts)
            )


def read_folder(path: str | os.PathLike[str]) -> Folder:
    folder = existing(path)
    folder = folder if folder.is_dir() else folder.parent
    config = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    if isinstance(config.get("text_config"), dict):  # a multimodal model nests its language model
        config |= config["text_config"]
    description = None
    if described := sorted(folder.glob("quant_model_description*.json")):
        items = read_json(described[0]).items()
        description = {key: tag for key, tag in items if "." in key and isinstance(tag, str)}
    elif not _is_compressed(config):
        raise LabError(
            f"{folder} is not a quantized checkpoint: it has no quant_model_description.json, and "
            "no compressed-tensors quantization_config in config.json."
        )
    stem = "model" if description is None else "quant_model_weight"
    indexes = sorted(folder.glob(f"{stem}*.safetensors.index.json"))
    listed = shard_map(indexes[0]) if indexes else {}
    files = sorted(set(listed.values())) or sibling_shards(
        sorted(folder.glob(f"{stem}*.safetensors"))
    )
    layers: dict[str, dict[str, Entry]] = {}
    damage: dict[Path, str] = {}
    found: set[str] = set()
    for file in files or [folder / f"{stem}{'s' * (description is not None)}.safetensors"]:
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
    return Folder(folder, config, description, layers, lost, damage)


def _is_compressed(config: dict[str, Any]) -> bool:
    declared = config.get("quantization_config")
    return isinstance(declared, dict) and declared.get("quant_method") == "compressed-tensors"
