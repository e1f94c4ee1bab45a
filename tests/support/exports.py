"""Write small checkpoints by hand, in each exporter's layout."""

import json

import torch
from safetensors.torch import save_file

import labkit


def named(layer, parts):
    return {f"{layer}.{part}": tensor for part, tensor in parts.items()}


def write(folder, tensors, config, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, folder / file)
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", **config}))
    return folder


def ascend(folder, layers, config=(), settings=()):
    """layers is {name: (tag, parts)}, and settings are further keys of the description."""
    tensors, description = {}, {}
    for layer, (tag, parts) in layers.items():
        tensors |= named(layer, parts)
        description |= dict.fromkeys(named(layer, parts), tag)
    write(folder, tensors, dict(config), "quant_model_weights.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description | dict(settings)))
    return folder


def export_of(model, folder, top=127):
    """Every linear layer of the blocks, per token, with codes up to `top`."""
    layers = {}
    for key, tensor in model.state_dict().items():
        name, _, part = key.rpartition(".")
        if tensor.dim() == 2 and ".layers." in name:
            scale = tensor.abs().amax(1, keepdim=True) / top
            parts = {"weight": (tensor / scale).round().char(), "weight_scale": scale}
            layers[name] = "W8A8_DYNAMIC", parts
        else:
            layers.setdefault(name, ("FLOAT", {}))[1][part] = tensor
    return ascend(folder, layers, model.config.to_dict() | {"dtype": "bfloat16"})


def compressed(folder, tensors, weights=(), inputs=None, targets=("Linear",), ignore=()):
    plain = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
    group = {
        "targets": list(targets),
        "weights": plain | {"strategy": "channel"} | dict(weights),
        "input_activations": None if inputs is None else plain | inputs,
    }
    declared = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "ignore": list(ignore),
    }
    return write(folder, tensors, {"quantization_config": declared})


PER_TOKEN, STATIC = {"strategy": "token", "dynamic": True}, {"strategy": "tensor"}


def int8_parts(n=16, k=32, **changes):
    return {"weight": torch.ones(n, k).char(), "weight_scale": torch.ones(n, 1)} | changes


def errors(folder, **options):
    return [finding for finding in labkit.audit(folder, **options) if finding.severity == "error"]
