"""Chains of calls that several recipes share, as vllm-ascend's quantization methods make them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.backends.base import Backend
from labkit.errors import ContractError
from labkit.formats.codes import code_values
from labkit.formats.packing import unpack_nibbles
from labkit.formats.records import E2M1, HIF8, Format
from labkit.formats.rounding import grid
from labkit.formats.scales import e8m0_value
from labkit.ops.core.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ops.core.operator import Stages
from labkit.ops.core.vector import packed
from labkit.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ops.dynamic_quant import DynamicQuant
from labkit.ops.quant_matmul.operator import QuantMatmul
from labkit.ops.weight_quant_batchmatmul import WeightQuantBatchMatmul
from labkit.quant.weights import Weight
from labkit.recipes.core.layer import TRACED, Forward

MX_BLOCK = 32


def per_token(
    backend: Backend, fmt: Format, x2: Tensor, scale: Tensor, *, top: float = 0.0, **options: Any
) -> Forward:
    """npu_dynamic_quant to `fmt`, then npu_quant_matmul with the tokens' scales."""

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = backend.run(DynamicQuant(x, dst_type=REQUESTS[fmt], dst_type_max=top))
        codes, token_scale = quantized["y"], quantized["scale"]
        call = QuantMatmul(
            codes,
            x2,
            scale,
            pertoken_scale=token_scale,
            output_dtype=x.dtype,
            **_declared(fmt),
            **options,
        )
        stages = backend.run(call, TRACED if trace else ())
        if trace:
            stages["x_seen"] = code_values(codes, fmt).double() * token_scale[:, None]
        return stages

    return forward


def weight_only(
    backend: Backend, weight: Weight, bias: Tensor | None, dtype: torch.dtype
) -> Forward:
    """npu_weight_quant_batchmatmul, with any zero point passed as its offset, unnegated."""
    grouped = weight.scale.shape[1] > 1
    codes = pack_weight(weight.codes, weight.format, "K").T

    def layout(per_group: Tensor) -> Tensor:
        return per_group.to(dtype).T if grouped else per_group.to(dtype)[:, 0]

    scale = layout(weight.scale)
    offset = None if weight.zero_point is None else layout(weight.zero_point)
    if bias is not None:
        bias = bias.to(dtype if dtype == torch.float16 else torch.float32)
    group = weight.group_size if grouped else 0

    def forward(x: Tensor, trace: bool) -> Stages:
        call = WeightQuantBatchMatmul(
            x, codes, scale, offset, bias=bias, antiquant_group_size=group
        )
        stages = backend.run(call, TRACED if trace else ())
        return stages | {"x_seen": x.double()} if trace else stages

    return forward


def store_mx(weight: Tensor, fmt: Format, backend: Backend) -> Weight:
    depth = weight.shape[1]
    # Zeros do not change a block's scale, and the operator wants float32 rows of a whole block.
    padded = pad(weight, (0, -depth % MX_BLOCK))
    stages = backend.run(DynamicMxQuant(padded, dst_type=REQUESTS[fmt]))
    codes = unpack_nibbles(stages["y"], fmt) if fmt.bits == 4 else stages["y"]
    scale = e8m0_value(stages["mxscale"].flatten(1)[:, : -(-depth // MX_BLOCK)])
    return Weight(codes[:, :depth].contiguous(), fmt, scale, MX_BLOCK, 8)


def microscaled(backend: Backend, weight: Weight, bias: Tensor | None, round_mode: str) -> Forward:
    """npu_dynamic_mx_quant, then the MX form of npu_quant_matmul."""
    fmt, x2 = weight.format, pack_weight(weight.codes, weight.format, "K").T
    exponents = (weight.scale.view(torch.int32) >> 23).to(torch.uint8)
    scale = pad(exponents, (0, exponents.shape[1] % 2)).unflatten(1, (-1, 2)).transpose(0, 1)
    # A value is clipped once it is more than half a step past the largest code.
    limit = fmt.max + float(grid(fmt).diff()[-1]) / 2

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = backend.run(DynamicMxQuant(x, dst_type=REQUESTS[fmt], round_mode=round_mode))
        call = QuantMatmul(
            quantized["y"],
            x2,
            scale,
            scale_dtype=FLOAT8_E8M0,
            pertoken_scale=quantized["mxscale"],
            pertoken_scale_dtype=FLOAT8_E8M0,
            bias=None if bias is None else bias.float(),
            output_dtype=x.dtype,
            group_sizes=[1, 1, MX_BLOCK],
            **_declared(fmt),
        )
        stages = backend.run(call, TRACED if trace else ())
        if trace:
            steps = weight.spread(e8m0_value(quantized["mxscale"].flatten(1))).double()
            seen = code_values(quantized["y"], fmt) * steps
            stages |= {"x_seen": seen, "x_low": -limit * steps, "x_high": limit * steps}
        return stages

    return forward


def then_add(matmul: Forward, bias: Tensor | None) -> Forward:
    """Add a bias in a step of its own, after an operator that takes none."""
    if bias is None:
        return matmul

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = matmul(x, trace)
        return stages | {k: stages[k] + bias.to(stages[k]) for k in ("y", "scaled") if k in stages}

    return forward


def pack_weight(codes: Tensor, fmt: Format, axis_name: str) -> Tensor:
    """Codes as operators take them, four-bit ones packed along the last axis."""
    size, unit = codes.shape[1], 8 if fmt.is_integer else 2
    if fmt.bits == 4 and size % unit:
        raise ContractError(f"{axis_name} is {size}, but {fmt.name} needs a multiple of {unit}.")
    return packed(codes, fmt)


def _declared(fmt: Format) -> dict[str, Any]:
    """HiFloat8 and FP4 travel as uint8, so the call has to name them."""
    return dict.fromkeys(("x1_dtype", "x2_dtype"), REQUESTS[fmt]) if fmt in (HIF8, E2M1) else {}
