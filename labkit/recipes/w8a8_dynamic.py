"""int8 weights per channel, and int8 activations with a scale found for each token."""

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.formats.records import INT8
from labkit.ops.core.operator import Stages
from labkit.ops.quant_matmul_dequant import QuantMatmulDequant
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.chains import per_token, then_add
from labkit.recipes.core.layer import TRACED, Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, INT8, _scale_dtype(options))


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    if backend.chip.family == "310P":
        return then_add(_fused(weight, backend), bias)
    scale = weight.scale[:, 0].to(_scale_dtype(options))
    return per_token(
        backend, INT8, weight.codes.T, scale, bias=None if bias is None else bias.float()
    )


def _scale_dtype(options: Options) -> torch.dtype:
    """vllm-ascend holds the scale in the model's dtype, but the operator refuses float16."""
    return torch.bfloat16 if options.dtype == torch.bfloat16 else torch.float32


def _fused(weight: Weight, backend: Backend) -> Forward:
    """310P has one operator for both steps."""
    scale = weight.scale[:, 0].contiguous()

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = backend.run(QuantMatmulDequant(x, weight.codes, scale), TRACED if trace else ())
        if trace:
            stages["x_seen"] = stages["codes"].double() * stages["x_scale"]
        return stages

    return forward


RECIPE = Recipe("w8a8-dynamic", store, bind)
