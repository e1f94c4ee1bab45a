"""Whole exports beyond the table of faults: the other schemes, and sizes that two cards cut badly.

Loading reads shapes and dtypes, so the codes here need not stand for the float weights.
"""

import json
import re

import torch

from tests.support.exports import PER_TOKEN, STATIC, compressed, write
from tests.support.faulty_exports import Export

_CODES = r"_proj\.weight$"


def _retagged(export, tag, recode):
    export.description = {
        name: tag if "_proj." in name else old for name, old in export.description.items()
    }
    return export.change(_CODES, recode)


def _int4_by_int4():
    return _retagged(Export(), "W4A4_DYNAMIC", lambda codes: codes // 16)


def _fp8(family):
    return _retagged(Export(family), "W8A8FP8_DYNAMIC", lambda w: w.to(torch.float8_e4m3fn))


def _mx(family, tag):
    export = Export(family, "W8A8_MXFP8").describe(group_size=32)
    if tag == "W8A8_MXFP8":
        return export
    return _retagged(export, tag, lambda codes: codes.view(torch.uint8)[:, ::2])


def _compressed(family, inputs):
    def build(folder):
        export = Export(family, "W8A8" if inputs is STATIC else "W8A8_DYNAMIC")
        tensors = export.remove("_offset|deq_scale|quant_bias").tensors
        ignore = ["lm_head", r"re:.*\.gate$"]
        compressed(folder, tensors, inputs=inputs, ignore=ignore)
        declared = json.loads((folder / "config.json").read_text())
        declared["quantization_config"]["format"] = "int-quantized"
        return write(folder, tensors, export.config | declared)

    return build


def _fp8_blocks(folder):
    export = Export(tag="FLOAT").change(_CODES, lambda weight: weight.to(torch.float8_e4m3fn))
    scales = {
        f"{name}_scale_inv": torch.ones([size // 128 for size in weight.shape])
        for name, weight in export.tensors.items()
        if re.search(_CODES, name)
    }
    blocks = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128] * 2}
    return write(folder, export.tensors | scales, export.config | {"quantization_config": blocks})


def _narrowed(family, tag, size):
    """Cut each MLP to `size` channels."""
    key = "intermediate_size" if family == "qwen3" else "moe_intermediate_size"
    export = Export(family, tag, **{key: size}).describe(group_size=32 if "MX" in tag else 0)
    export.floats = {
        name: weight.narrow(int("down_proj" in name), 0, size)
        for name, weight in export.floats.items()
        if re.search("(gate|up|down)_proj", name)
    }
    return export.quantize("", tag)


def _written(build, *arguments):
    return lambda folder: build(*arguments).write(folder)


# By name: the chip, and a function that writes the export into a folder.
SCHEMES = {
    "float": ("A2", _written(Export, "qwen3", "FLOAT")),
    "int4_by_int4": ("A2", _written(_int4_by_int4)),
    "compressed_static": ("A2", _compressed("qwen3", STATIC)),
    "compressed_per_token": ("A2", _compressed("qwen3_moe", PER_TOKEN)),
    "fp8": ("950", _written(_fp8, "qwen3_moe")),
    "fp8_blocks": ("950", _fp8_blocks),
    "mxfp8": ("950", _written(_mx, "qwen3_moe", "W8A8_MXFP8")),
    "mxfp4": ("950", _written(_mx, "qwen3_moe", "W4A4_MXFP4")),
    "mxfp8_by_mxfp4": ("950", _written(_mx, "qwen3_moe", "W4A8_MXFP")),
    "static_on_310p": ("310P", _written(Export, "qwen3", "W8A8", "float16")),
    "per_token_on_310p": ("310P", _written(Export, "qwen3_moe", "W8A8_DYNAMIC", "float16")),
}
UNEVEN = {
    "odd_size": ("A2", _written(_narrowed, "qwen3", "W8A8_DYNAMIC", 255)),
    "odd_experts": ("A2", _written(_narrowed, "qwen3_moe", "W8A8_DYNAMIC", 127)),
    "cut_groups": ("950", _written(_narrowed, "qwen3", "W8A8_MXFP8", 96)),
    "cut_groups_of_experts": ("950", _written(_narrowed, "qwen3_moe", "W8A8_MXFP8", 64)),
    "cut_packed_codes": ("A2", _written(_narrowed, "qwen3_moe", "W4A8_DYNAMIC", 16)),
}
