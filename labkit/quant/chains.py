"""Chains of operator calls that run one layer.

A chain converts nothing but what `Loading` says, so each operator's own contract refuses what the
chip would. The originals are in vllm-ascend, under vllm_ascend/quantization/methods.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from labkit.ascend.backends.base import Backend
from labkit.ascend.dtypes import FLOAT8_E8M0, REQUESTS
from labkit.ascend.formats.records import E2M1, HIF8, INT4, Format
from labkit.ascend.formats.rounding import code_values
from labkit.ascend.formats.scales import MX_GROUP, e8m0_value, scale_value, to_e8m0
from labkit.ascend.operator import Stages
from labkit.ascend.ops.dynamic_block_quant import DynamicBlockQuant
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.ascend.ops.dynamic_quant import DynamicQuant
from labkit.ascend.ops.quant_matmul import QuantMatmul
from labkit.ascend.ops.quant_matmul_dequant import QuantMatmulDequant
from labkit.ascend.ops.quantize import Quantize
from labkit.ascend.ops.weight_quant_batchmatmul import WeightQuantBatchMatmul
from labkit.ascend.vector import packed
from labkit.errors import ContractError
from labkit.quant.quantized_linear import QuantizedLinear, fold_bias
from labkit.quant.recipes import FP8_BLOCK_SIZE, rounding_range
from labkit.quant.weights import code_sums

# forward(x [M, K] in the layer's dtype, trace) gives "y". With trace it also gives the matmul's
# TRACED stages and "x_seen", the float64 values that the matmul takes x for. If x is quantized,
# they are ("x_codes" - any "x_zero_point") * "x_scale", which broadcast. A chain that can
# clip adds "x_low" and "x_high", the limits past which it does.
Forward = Callable[[Tensor, bool], Stages]
TRACED = ("accumulator", "biased", "scaled")


@dataclass(frozen=True)
class Loading:
    """Where a layer is put, and the types that its parameters are given there."""

    backend: Backend
    dtype: torch.dtype  # the model's
    scale_dtype: torch.dtype
    bias_dtype: torch.dtype
    mx_scale_alg: int = 0

    def place(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
        """Put a parameter on the device once, so that no call copies it."""
        return None if tensor is None else self.backend.place(tensor.to(dtype or tensor.dtype))

    def channel_scale(self, layer: QuantizedLinear) -> Tensor:
        """Return the weight's scales [N] as they are loaded, or refuse scales by group."""
        groups = layer.weight.scale.shape[1]
        if groups > 1:
            raise ContractError(
                f"{layer.scheme.tag} is loaded with one scale for each output channel, but this "
                f"weight has {groups}. Export it per channel."
            )
        return layer.weight.scale[:, 0].to(self.scale_dtype).contiguous()


Chain = Callable[[QuantizedLinear, Loading], Forward]


def unquantized(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Call torch's own linear on a device. Its model sums in float32, and casts once."""
    weight, bias = loading.place(layer.weight.codes), loading.place(layer.bias, loading.dtype)

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = {}
        if trace or not loading.backend.measured:
            sums = x.cpu().float() @ layer.weight.codes.float().T
            scaled = sums if bias is None else sums + bias.cpu()
            stages = {"accumulator": sums, "scaled": scaled, "y": scaled.to(loading.dtype)}
        if loading.backend.measured:
            stages["y"] = linear(x, weight, bias)
        return stages | {"x_seen": x.cpu().double()} if trace else {"y": stages["y"]}

    return forward


def static(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain npu_quantize by a reciprocal held in the model's dtype, and npu_quant_matmul."""
    assert layer.static is not None
    deq_scale, quant_bias = layer.static.deq_scale, layer.static.quant_bias
    if deq_scale is None:  # made as an exporter would have
        deq_scale = layer.static.input_scale * loading.channel_scale(layer)
        quant_bias = fold_bias(layer.weight.codes, layer.static.input_offset, deq_scale, layer.bias)
    return _static(layer, loading, deq_scale, quant_bias)


def static_unfolded(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain as `static` does, but with a float bias, and scales multiplied in the model's dtype.

    The server does so for compressed-tensors.
    """
    assert layer.static is not None
    deq_scale = layer.static.input_scale.to(loading.dtype) * loading.channel_scale(layer)
    bias = None if layer.bias is None else layer.bias.to(loading.bias_dtype)
    return _static(layer, loading, deq_scale, bias)


def _static(
    layer: QuantizedLinear, loading: Loading, deq_scale: Tensor, bias: Tensor | None
) -> Forward:
    assert layer.static is not None
    run, dtype, depth = loading.backend.run, loading.dtype, layer.shape[1]
    multiplier = layer.static.input_scale.to(dtype).reciprocal()
    offset = layer.static.input_offset.to(torch.int8).to(dtype)
    step, zero = 1 / multiplier.double(), offset.double()
    multipliers, offsets = (loading.place(part.repeat(depth)) for part in (multiplier, offset))
    x2, scale, added = (loading.place(part) for part in (layer.weight.codes.T, deq_scale, bias))

    def forward(x: Tensor, trace: bool) -> Stages:
        codes = run(Quantize(x, multipliers, offsets, torch.qint8, axis=-1, div_mode=False))["y"]
        stages = run(QuantMatmul(codes, x2, scale, bias=added, output_dtype=dtype), _kept(trace))
        if trace:
            stages |= {"x_codes": codes, "x_scale": step[:, None], "x_zero_point": zero[:, None]}
            stages["x_seen"] = codes.cpu().double().sub_(zero).mul_(step)
            stages["x_low"], stages["x_high"] = (-128.5 - zero) * step, (127.5 - zero) * step
        return stages

    return forward


def per_token(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain npu_dynamic_quant, and npu_quant_matmul with the tokens' scales and the bias."""
    x2 = _packed(layer.weight.codes, layer.weight.format, "K").T
    bias = loading.place(layer.bias, loading.bias_dtype)
    return _per_token(layer, loading, x2, loading.channel_scale(layer), bias=bias)


def per_token_from_static(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain as `per_token` does, with deq_scale / input_scale for the weight's scale."""
    assert layer.static is not None and layer.static.deq_scale is not None
    input_scale = layer.static.input_scale.to(loading.dtype).float()
    scale = scale_value(layer.static.deq_scale) / input_scale
    return per_token(replace(layer, weight=replace(layer.weight, scale=scale[:, None])), loading)


def per_token_then_bias(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain as `per_token` does, but add the bias after the matmul."""
    return _then_add(per_token(replace(layer, bias=None), loading), layer, loading)


def int4_by_int4(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain the int4 matmul, which gives float16 in any model, so large outputs overflow."""
    matmul = per_token(replace(layer, bias=None), replace(loading, dtype=torch.float16))

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = matmul(x, trace)
        return stages | {"y": stages["y"].to(loading.dtype)}

    return _then_add(forward, layer, loading)


def int8_by_int4(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain the form of npu_quant_matmul that splits each int8 code of x into two nibbles."""
    codes, scale = layer.weight.codes, loading.channel_scale(layer)
    scale_bias = loading.place(8 * code_sums(codes) * scale)
    x2 = _packed(codes.T.contiguous(), INT4, "N").contiguous()
    words = loading.backend.npu_trans_quant_param(scale)
    return _then_add(_per_token(layer, loading, x2, words, offset=scale_bias), layer, loading)


def _per_token(
    layer: QuantizedLinear, loading: Loading, x2: Tensor, scale: Tensor, **options: Any
) -> Forward:
    run, fmt = loading.backend.run, layer.scheme.activation_format
    top = layer.scheme.token_top if fmt is HIF8 else None  # no other format can be given one
    x2, scale = loading.place(x2), loading.place(scale)
    options |= _declared(fmt) | {"output_dtype": loading.dtype}

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = run(DynamicQuant(x, dst_type=REQUESTS[fmt], dst_type_max=top or 0.0))
        codes, token_scale = quantized["y"], quantized["scale"]
        call = QuantMatmul(codes, x2, scale, pertoken_scale=token_scale, **options)
        stages = run(call, _kept(trace))
        if trace:
            stages |= _x_stages(code_values(codes.cpu(), fmt), token_scale.cpu()[:, None])
        return stages

    return forward


def per_token_fused(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Call 310P's npu_quant_matmul_dequant, which both quantizes and multiplies."""
    codes, scale = loading.place(layer.weight.codes), loading.place(loading.channel_scale(layer))

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = loading.backend.run(QuantMatmulDequant(x, codes, scale), _kept(trace))
        if trace:
            stages |= _x_stages(stages["codes"], stages["x_scale"])
        return stages

    return _then_add(forward, layer, loading)


def weight_only(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Call npu_weight_quant_batchmatmul, with any zero point passed as its offset, unnegated."""
    weight = layer.weight
    group = weight.group_size if weight.scale.shape[1] > 1 else 0

    def load(per_group: Tensor | None) -> Any:
        if per_group is None:
            return None
        return loading.place(per_group.T if group else per_group[:, 0], loading.scale_dtype)

    codes = loading.place(_packed(weight.codes, weight.format, "K").T)
    scale, offset = load(weight.scale), load(weight.zero_point)
    bias = loading.place(layer.bias, loading.bias_dtype)

    def forward(x: Tensor, trace: bool) -> Stages:
        call = WeightQuantBatchMatmul(
            x.contiguous(), codes, scale, offset, bias=bias, antiquant_group_size=group
        )
        stages = loading.backend.run(call, _kept(trace))
        return stages | {"x_seen": x.cpu().double()} if trace else stages

    return forward


def weight_only_by_channel(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Call as `weight_only` does, but refuse scales by group."""
    loading.channel_scale(layer)
    return weight_only(layer, loading)


def microscaled(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain npu_dynamic_mx_quant, and the MX form of npu_quant_matmul."""
    run, weight, fmt = loading.backend.run, layer.weight, layer.scheme.activation_format
    exponents = to_e8m0(weight.scale)
    pairs = pad(exponents, (0, exponents.shape[1] % 2)).unflatten(1, (-1, 2))
    x2 = loading.place(_packed(weight.codes, weight.format, "K").T)
    scale = loading.place(pairs.transpose(0, 1))
    bias = None if layer.bias is None else layer.bias.to(loading.bias_dtype)
    quantizer: dict[str, Any] = {"dst_type": REQUESTS[fmt], "scale_alg": loading.mx_scale_alg}
    options: dict[str, Any] = _declared(fmt) | {
        "scale_dtype": FLOAT8_E8M0,
        "pertoken_scale_dtype": FLOAT8_E8M0,
        "bias": loading.place(bias, torch.float32),
        "output_dtype": loading.dtype,
        "group_sizes": [1, 1, MX_GROUP],
    }
    if weight.format is E2M1:
        options["x2_dtype"] = REQUESTS[E2M1]
    if fmt is E2M1:
        quantizer["round_mode"] = "round"
    low, high = rounding_range(fmt)

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = run(DynamicMxQuant(x, **quantizer))
        codes, x_scale = quantized["y"], quantized["mxscale"]
        call = QuantMatmul(codes, x2, scale, pertoken_scale=x_scale, **options)
        stages = run(call, _kept(trace))
        if trace:
            steps = weight.spread(e8m0_value(x_scale.cpu().flatten(1))).double()
            stages |= _x_stages(code_values(codes.cpu(), fmt), steps)
            stages |= {"x_low": low * steps, "x_high": high * steps}
        return stages

    return forward


def blocks_as_microscaled(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Run FP8 blocks as MXFP8. Only a scale's exponent is kept, so it must be a power of two."""
    weight = layer.weight
    if any(size % weight.group_size for size in layer.shape):
        raise ContractError(f"The weight is {list(layer.shape)}, but must be whole blocks of 128.")
    scale = weight.scale.repeat_interleave(weight.group_size // MX_GROUP, 1)
    regrouped = replace(weight, scale=scale, group_size=MX_GROUP)
    return microscaled(replace(layer, weight=regrouped), loading)


def blocks_requantized(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Widen FP8 blocks to the model's dtype, and quantize them again as MXFP8 if K allows."""
    widened = layer.weight.values().to(loading.dtype)
    if layer.shape[1] % MX_GROUP:
        return unquantized(replace(layer, weight=replace(layer.weight, codes=widened)), loading)
    request = REQUESTS[layer.weight.format]
    call = DynamicMxQuant(loading.place(widened), dst_type=request, scale_alg=loading.mx_scale_alg)
    quantized = loading.backend.run(call)
    scale = e8m0_value(quantized["mxscale"].cpu().flatten(1))[:, : layer.shape[1] // MX_GROUP]
    weight = replace(layer.weight, codes=quantized["y"].cpu(), scale=scale, group_size=MX_GROUP)
    return microscaled(replace(layer, weight=weight), loading)


def per_group(layer: QuantizedLinear, loading: Loading) -> Forward:
    """Chain npu_dynamic_block_quant, and the block form of npu_quant_matmul."""
    run, weight, fmt = loading.backend.run, layer.weight, layer.scheme.activation_format
    size = FP8_BLOCK_SIZE
    # The operator reads the layout from the strides, which `contiguous` leaves alone for one row.
    by_block = weight.scale[::size].clone(memory_format=torch.contiguous_format)
    x2, scale = loading.place(weight.codes.T), loading.place(by_block.T)

    def forward(x: Tensor, trace: bool) -> Stages:
        quantized = run(DynamicBlockQuant(x, dst_type=REQUESTS[fmt], col_block_size=size))
        codes, x_scale = quantized["y"], quantized["scale"]
        call = QuantMatmul(
            codes,
            x2,
            scale,
            pertoken_scale=x_scale,
            output_dtype=x.dtype,
            group_sizes=[1, size, size],
        )
        stages = run(call, _kept(trace))
        if trace:
            stages |= _x_stages(code_values(codes.cpu(), fmt), weight.spread(x_scale.cpu()))
        return stages

    return _then_add(forward, layer, loading)


def _then_add(matmul: Forward, layer: QuantizedLinear, loading: Loading) -> Forward:
    """Add the bias in a step of its own, after an operator that is given none."""
    if layer.bias is None:
        return matmul
    bias, placed = layer.bias.to(loading.bias_dtype), loading.place(layer.bias, loading.dtype)

    def forward(x: Tensor, trace: bool) -> Stages:
        stages = matmul(x, trace)
        if trace:
            stages["scaled"] = stages["scaled"] + bias.to(stages["scaled"])
        return stages | {"y": stages["y"] + placed}

    return forward


def _x_stages(codes: Tensor, scale: Tensor) -> Stages:
    return {"x_codes": codes, "x_scale": scale, "x_seen": codes.double() * scale}


def _kept(trace: bool) -> tuple[str, ...]:
    return TRACED if trace else ()


def _packed(codes: Tensor, fmt: Format, axis_name: str) -> Tensor:
    """Return codes as operators take them, four-bit ones packed along the last axis."""
    size, unit = codes.shape[1], 8 if fmt.is_integer else 2
    if fmt.bits == 4 and size % unit:
        raise ContractError(f"{axis_name} is {size}, but {fmt.name} needs a multiple of {unit}.")
    return packed(codes, fmt)


def _declared(fmt: Format) -> dict[str, Any]:
    """Name the formats that travel as uint8, HiFloat8 and FP4, for a call."""
    return dict.fromkeys(("x1_dtype", "x2_dtype"), REQUESTS[fmt]) if fmt in (HIF8, E2M1) else {}
