"""Write the bundled data from SmolLM2-135M: .venv/bin/python scripts/capture_layers.py"""

from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import labkit
from labkit.files.samples import BUNDLED, HEAD, HEAD_LAYER, LAYERS, MODEL

TOKENS = 256
TEXT = Path(labkit.__file__).parent / "extras" / "models" / "bundled" / "evaluation.txt"


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL).float().eval()
    text = TEXT.read_text(encoding="utf-8")
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS]
    revision = Path(hf_hub_download(MODEL, "config.json")).parent.name
    layers = labkit.capture(model, ids, max_rows=None)

    def write(name: str, tensors: dict[str, Tensor], **metadata: str) -> None:
        narrow = {key: tensor.bfloat16().contiguous() for key, tensor in tensors.items()}
        metadata |= {"model": MODEL, "revision": revision}
        save_file(narrow, BUNDLED / f"{name}.safetensors", metadata)

    for name, layer in LAYERS.items():
        write(name, layers[layer], layer=layer)
    heads = layers.attention[HEAD_LAYER]
    shared = HEAD * len(heads["key"]) // len(heads["query"])
    head = {name: tensor[HEAD if name == "query" else shared] for name, tensor in heads.items()}
    write("attention-head", head, layer=HEAD_LAYER, head=str(HEAD))


if __name__ == "__main__":
    main()
