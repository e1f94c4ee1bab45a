"""Preparing a model's weights for inference."""

from torch import nn

from labkit.ascend.layouts import AclFormat
from labkit.extras.virtual import torch_npu
from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.torch_npu.contrib.module import (
    LinearA8W8Quant,
    LinearQuant,
    LinearWeightQuant,
)


def use_internal_format_weight(model: nn.Module) -> None:
    """Cast the linear layers' weights to NZ in place, and pack their scales for the fixpipe."""
    chip = machine.chip.name
    for layer in model.modules():
        if isinstance(layer, LinearA8W8Quant):
            layer.scale.data = torch_npu.npu_trans_quant_param(layer.scale, layer.offset)
            to_nz = chip == "310P"
        elif isinstance(layer, LinearWeightQuant):
            if (scale := layer.quant_scale) is not None:
                scale.data = torch_npu.npu_trans_quant_param(scale, layer.quant_offset)
            to_nz = chip in ("310P", "A2")
        elif isinstance(layer, nn.Linear | LinearQuant):
            to_nz = True
        else:
            continue
        if to_nz:
            layer.weight.data = torch_npu.npu_format_cast(layer.weight.data, AclFormat.FRACTAL_NZ)
