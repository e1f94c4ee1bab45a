"""Run one projection of all routed experts as a single npu_grouped_matmul.

The arguments are those of vllm-ascend's ops/fused_moe/moe_mlp.py and device/device_op.py, where
the activation is not fused into the call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ascend.formats.records import E2M1, E4M3, INT4, INT8
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.vector import packed
from labkit.errors import ContractError, NotModelledError
from labkit.extras.fused.groups import COUNTS
from labkit.extras.fused.ops.grouped_matmul import GroupedMatmul
from labkit.extras.fused.ops.grouped_matmul.contract import ALONG_M
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.server_rules import mx_scale_alg
from labkit.quant.weights import Weight
from labkit.torch_defaults import standard_defaults

Grouped = Callable[[Tensor, Tensor], Tensor]  # (rows sorted by expert, how many each has) to y
Experts = Sequence[LoadedLinear]
Arguments = dict[str, Any]


@standard_defaults()
def grouped(experts: Experts) -> Grouped | None:
    """Return one call for all the experts, or None if they differ or no such call can run."""
    first = experts[0]
    if len({_kind(expert) for expert in experts}) > 1:
        return None
    if any(expert.layer.bias is not None for expert in experts):
        return None
    stored = _stored(experts)
    if stored is None:
        return None
    stored = {"output_dtype": first.dtype} | stored

    @standard_defaults()
    def forward(x: Tensor, counts: Tensor) -> Tensor:
        parts = zip(experts, x.detach().split(counts.tolist()), strict=True)
        rows = torch.cat([expert.operand(part) for expert, part in parts if len(part)])
        call = GroupedMatmul(
            **_activations(first, first.backend.place(rows)),
            **stored,
            group_list=first.backend.place(counts.long()),
            group_list_type=COUNTS,
            group_type=ALONG_M,
            split_item=2,
        )
        return first.backend.run(call)["y"].to(x.device, x.dtype)

    one_row = torch.tensor([1] + [0] * (len(experts) - 1))
    try:
        forward(torch.zeros(1, first.layer.shape[1]), one_row)
    except (ContractError, NotModelledError):
        return None
    return forward


def _kind(expert: LoadedLinear) -> tuple[object, ...]:
    layer = expert.layer
    return layer.scheme, layer.shape, layer.weight.group_size, expert.dtype


def _activations(expert: LoadedLinear, x: Tensor) -> Arguments:
    scheme, run = expert.layer.scheme, expert.backend.run
    if scheme.activations == "float":
        return {"x": [x]}
    fmt = scheme.activation_format
    if not scheme.is_mx:
        quantized = run(DynamicQuant(x, dst_type=REQUESTS[fmt]))
        return {"x": [quantized["y"]], "per_token_scale": [quantized["scale"]]}
    # Unlike the dense FP4 call, this one leaves round_mode at its default.
    algorithm = mx_scale_alg(expert.placement, scheme)
    quantized = run(DynamicMxQuant(x, dst_type=REQUESTS[fmt], scale_alg=algorithm))
    return {"x": [quantized["y"]], "per_token_scale": [quantized["mxscale"]]}


def _stored(experts: Experts) -> Arguments | None:
    """The arguments that do not depend on x."""
    layer = experts[0].layer
    scheme, weight, (width, depth) = layer.scheme, layer.weight, layer.shape
    if scheme.is_mx:
        return None if weight.format is E2M1 and depth % 2 else _microscaled(experts)
    if weight.format is INT4:
        if width % 8 or depth % weight.group_size:
            return None
    elif weight.format not in (INT8, E4M3) or weight.scale.shape[1] > 1:
        return None
    if scheme.activations == "float":
        return _weight_only(experts)
    if scheme.activations != "per-token" or scheme.activation_format is INT4:
        return None
    return _int8_by_int4(experts) if weight.format is INT4 else _per_token(experts)


def _stacked(experts: Experts, part: Callable[[Weight], Tensor]) -> Tensor:
    """A part of each expert's `Weight`, on the device."""
    parts = [part(expert.layer.weight) for expert in experts]
    return experts[0].backend.place(torch.stack(parts))


def _along_n(weight: Weight) -> Tensor:
    """The codes as [K, N], four-bit ones packed along N."""
    return packed(weight.codes.T.contiguous(), weight.format)


def _per_token(experts: Experts) -> Arguments:
    """int8 with bfloat16 output takes bfloat16 scales. All else needs float32 ones."""
    first = experts[0]
    narrow = first.dtype == torch.bfloat16 and first.layer.weight.format is INT8
    dtype = torch.bfloat16 if narrow else torch.float32
    return {
        "weight": [_stacked(experts, lambda weight: weight.codes).mT],
        "scale": [_stacked(experts, lambda weight: weight.scale[:, 0].to(dtype))],
    }


def _int8_by_int4(experts: Experts) -> Arguments:
    """The server asks for bfloat16 whatever the model's dtype."""

    def words(weight: Weight) -> Tensor:
        return weight.scale.T.contiguous().view(torch.int32).long()

    return {
        "weight": [_stacked(experts, _along_n)],
        "scale": [_stacked(experts, words)],
        "bias": [_stacked(experts, lambda weight: 8 * weight.values().sum(1).float())],
        "output_dtype": torch.bfloat16,
    }


def _weight_only(experts: Experts) -> Arguments:
    """As in the dense call, any zero point is passed as the offset, unnegated."""
    dtype = experts[0].dtype

    def laid_out(per_group: Tensor) -> Tensor:
        return per_group.T.squeeze(0).to(dtype)

    def offset(weight: Weight) -> Tensor:
        zero = torch.zeros_like(weight.scale) if weight.zero_point is None else weight.zero_point
        return laid_out(zero)

    return {
        "weight": [_stacked(experts, _along_n)],
        "antiquant_scale": [_stacked(experts, lambda weight: laid_out(weight.scale))],
        "antiquant_offset": [_stacked(experts, offset)],
    }


def _microscaled(experts: Experts) -> Arguments:
    scheme = experts[0].layer.scheme

    def pairs(weight: Weight) -> Tensor:
        exponents = weight.scale.to(torch.float8_e8m0fnu).view(torch.uint8)
        return pad(exponents, (0, exponents.shape[1] % 2)).unflatten(1, (-1, 2))

    formats = {"x_dtype": scheme.activation_format, "weight_dtype": scheme.weight_format}
    return {name: REQUESTS[fmt] for name, fmt in formats.items() if fmt is E2M1} | {
        "weight": [_stacked(experts, lambda weight: packed(weight.codes, weight.format)).mT],
        "scale": [_stacked(experts, pairs).transpose(1, 2)],
        "scale_dtype": FLOAT8_E8M0,
        "per_token_scale_dtype": FLOAT8_E8M0,
    }
