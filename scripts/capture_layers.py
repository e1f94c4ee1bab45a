"""Write the bundled layers from SmolLM2-135M: .venv/bin/python scripts/capture_layers.py"""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from labkit.files.samples import BUNDLED, LAYERS, MODEL

TOKENS = 256


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    text = (BUNDLED / "evaluation.txt").read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    revision = Path(hf_hub_download(MODEL, "config.json")).parent.name
    inputs = {}
    for layer in LAYERS.values():
        model.get_submodule(layer).register_forward_pre_hook(
            lambda module, args: inputs.update({module: args[0][0]})
        )
    with torch.no_grad():
        model(ids)
    for name, layer in LAYERS.items():
        module = model.get_submodule(layer)
        tensors = {"x": inputs[module].bfloat16(), "weight": module.weight.detach().bfloat16()}
        metadata = {"model": MODEL, "revision": revision, "layer": layer}
        save_file(tensors, BUNDLED / f"{name}.safetensors", metadata)


if __name__ == "__main__":
    main()
