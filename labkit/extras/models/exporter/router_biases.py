"""Gives an export the routers' correction biases, where msModelSlim has left them out.

It saves only parameters, and transformers holds these as buffers, as for GLM-4.5. The server loads
such an export without a word, and chooses its experts without the biases. No step changes them.
"""

import json
from pathlib import Path

from safetensors.torch import save_file

from labkit.files.documents import read_json
from labkit.files.readers.safetensors import read_folder

_BIAS = ".e_score_correction_bias"
_SHARD = "quant_model_weights-router-biases.safetensors"


def restore_router_biases(source: Path, export: Path) -> None:
    """Copy each bias whose router the export has, and list it in the description and the index."""
    description = export / "quant_model_description.json"
    if not (description.is_file() and any(source.glob("*.safetensors"))):
        return
    tags = read_json(description)
    biases = {
        name: read()
        for name, read in read_folder(source).items()
        if name.endswith(_BIAS) and name not in tags and name.replace(_BIAS, ".weight") in tags
    }
    if not biases:
        return
    save_file(biases, export / _SHARD, {"format": "pt"})
    description.write_text(json.dumps(tags | dict.fromkeys(biases, "FLOAT"), indent=2))
    for file in export.glob("*.safetensors.index.json"):
        index = read_json(file)
        index["weight_map"] |= dict.fromkeys(biases, _SHARD)
        index["metadata"]["total_size"] += sum(bias.nbytes for bias in biases.values())
        file.write_text(json.dumps(index, indent=2))
