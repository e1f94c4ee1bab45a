"""Serve a stored layer, also where the server's call is an operator that the lab does not have."""

from dataclasses import replace

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import INT4
from labkit.ascend.operator import Stages
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.vector import packed
from labkit.extras.fused.groups import COUNTS
from labkit.extras.fused.ops.grouped_matmul import GroupedMatmul
from labkit.extras.fused.ops.grouped_matmul.contract import ALONG_M
from labkit.quant.loaded_linear import LoadedLinear, serve
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.recipes import W4A8_DYNAMIC
from labkit.quant.server_rules import Placement
from labkit.quant.weights import code_sums


def serve_stored(
    layer: QuantizedLinear, backend: Backend, placement: Placement, scale_bias: Tensor | None
) -> LoadedLinear:
    """Load a layer as `serve` does, but dense W4A8 as the server's grouped matmul of one group.

    The original is AscendW4A8DynamicLinearMethod. A trace keeps npu_quant_matmul's inner stages.
    """
    loaded = serve(layer, backend, placement)
    if layer.scheme is not W4A8_DYNAMIC or placement.kind == "routed expert":
        return loaded
    place, dtype = backend.place, placement.dtype
    weight = place(packed(layer.weight.codes.T.contiguous(), INT4)[None])
    words = place(layer.weight.scale.float().view(torch.int32).long().reshape(1, 1, -1))
    sums = place(summed_scale_bias(layer, scale_bias)[None])
    bias = None if layer.bias is None else place(layer.bias.to(dtype))

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = backend.run(DynamicQuant(x))
        call = GroupedMatmul(
            [quantized["y"]],
            [weight],
            scale=[words],
            bias=[sums],
            per_token_scale=[quantized["scale"]],
            group_list=place(torch.tensor([len(x)])),
            group_list_type=COUNTS,
            group_type=ALONG_M,
            split_item=2,
            output_dtype=dtype,
        )
        y = backend.run(call)["y"]
        inner = loaded.forward(x, trace) if trace else {}
        return inner | {"y": y if bias is None else y + bias}

    return replace(loaded, forward=forward)


def summed_scale_bias(layer: QuantizedLinear, stored: Tensor | None) -> Tensor:
    """Return 8 times the sum of each channel's real weights [N]: as stored, or else worked out."""
    if stored is None or stored.shape[:1] != layer.shape[:1]:
        stored = 8 * layer.weight.scale[:, 0] * code_sums(layer.weight.codes)
    return stored.float().reshape(len(stored), -1).sum(1)
