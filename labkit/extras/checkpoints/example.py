"""A small AscendV1 checkpoint made from the bundled layers, for trying things without an export."""

import os
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from labkit.ascend.formats.records import INT8, dtype_name
from labkit.ascend.formats.rounding import encode
from labkit.errors import LabError
from labkit.files.documents import dump_json
from labkit.files.samples import LAYERS, bundled_layer
from labkit.files.tensors import read_dtype
from labkit.files.writing import SEAL, destination, is_unused, unchanged, write_files
from labkit.quant.layer_config import LayerConfig, static_layer
from labkit.quant.quantizer import Quantizer
from labkit.quant.transforms.base import channel_stats
from labkit.quant.weights import quantize_weight
from labkit.torch_defaults import standard_defaults

_MARK = "labkit_example"
_README = f"Three layers to try, from labkit.example_checkpoint. They are no model.\n{SEAL}\n"


@standard_defaults()
def example_checkpoint(folder: str | os.PathLike[str], dtype: object = "bfloat16") -> Path:
    """Write three real layers in msModelSlim's layout: W8A8, W8A8_DYNAMIC and asymmetric W8A16.

    They are not a whole model, and the audit rejects the last, which would be served as nonsense.
    """
    path, stored_in = destination(folder), read_dtype(dtype)
    if not is_unused(path) and _MARK.encode() not in _config(path):
        raise LabError(f"{path} holds other files. Choose a new folder for the example.")
    layers = {
        "outlier-channels": ("W8A8", _static(*bundled_layer("outlier-channels"), stored_in)),
        "outlier-tokens": ("W8A8_DYNAMIC", _dynamic(bundled_layer("outlier-tokens")[1], stored_in)),
        "mild": ("W8A16", _asymmetric(bundled_layer("mild")[1])),
    }
    tensors, description = {}, {"version": "1.0.0", "model_quant_type": "W8A8"}
    for key, (tag, parts) in layers.items():
        for part, tensor in parts.items():
            tensors[f"{LAYERS[key]}.{part}"], description[f"{LAYERS[key]}.{part}"] = tensor, tag
    config = {_MARK: True, "dtype": dtype_name(stored_in)}
    files = {
        path / "config.json": dump_json(config).encode(),
        path / "quant_model_description.json": dump_json(description).encode(),
        path / "quant_model_weights.safetensors": save(tensors),
        path / "README.txt": _README.encode(),
    }
    write_files(files)
    return path


def is_example(folder: Path, dtype: str) -> bool:
    """Say whether the folder is the example in this dtype, with none of its files changed."""
    if not all(word.encode() in _config(folder) for word in (_MARK, dtype)):
        return False
    files = [folder / "README.txt", folder / "config.json", *folder.glob("quant_model_*")]
    return unchanged(files) == files


def _config(folder: Path) -> bytes:
    file = folder / "config.json"
    return file.read_bytes() if file.is_file() else b""


def _by_channel(dtype: torch.dtype) -> Quantizer:
    return Quantizer(granularity="channel", storage="fp16" if dtype == torch.float16 else "bf16")


def _static(x: Tensor, weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    stored = quantize_weight(weight, _by_channel(dtype))
    config = LayerConfig("w8a8-static", asymmetric=True, dtype=dtype)
    static = static_layer(stored, None, channel_stats(x), config).static
    assert static is not None
    return {"weight": stored.codes, **vars(static)}


def _dynamic(weight: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    stored = quantize_weight(weight, _by_channel(dtype))
    return {"weight": stored.codes, "weight_scale": stored.scale, "weight_offset": stored.scale * 0}


def _asymmetric(weight: Tensor) -> dict[str, Tensor]:
    low, high = weight.float().aminmax(dim=1, keepdim=True)
    scale = (high - low) / 255
    offset = (-low / scale).round() - 128
    codes = encode(weight.float() / scale + offset, INT8)
    return {"weight": codes, "weight_scale": scale, "weight_offset": offset}
