"""int8 weights per channel, and int8 activations with one calibrated scale."""

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.errors import LabError
from labkit.formats.records import INT8, INT32
from labkit.ops.core.operator import Stages
from labkit.ops.quant_matmul.operator import QuantMatmul
from labkit.ops.quantize import Quantize
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, quantize_weight
from labkit.recipes.core.layer import TRACED, Forward, Options, Recipe


def store(weight: Tensor, backend: Backend, options: Options) -> Weight:
    return quantize_weight(weight, INT8, torch.float32)


def bind(
    weight: Weight, bias: Tensor | None, stats: Stats | None, backend: Backend, options: Options
) -> Forward:
    assert stats is not None
    scale, offset = input_parameters(stats, options)
    deq_scale = scale * weight.scale[:, 0]
    quant_bias = fold_bias(weight.codes, offset, deq_scale, bias)
    if options.dtype == torch.float16:
        deq_scale = backend.npu_trans_quant_param(deq_scale)
    return serve(backend, weight.codes, scale, offset, deq_scale, quant_bias)


def input_parameters(stats: Stats, options: Options) -> tuple[Tensor, Tensor]:
    """input_scale and input_offset, float32 [1], as msModelSlim's min-max finds them."""
    low, high = min(float(stats.low.min()), 0.0), max(float(stats.high.max()), 0.0)
    step, offset = max(-low, high) / 127, 0
    if options.asymmetric and high > low:
        step = (high - low) / 255
        offset = round(-low / step) - 128
    # The floor keeps the reciprocal finite in the model's dtype.
    scale = torch.tensor([max(step * options.clip or 1.0, torch.finfo(options.dtype).tiny)])
    return scale.to(options.dtype).float(), torch.tensor([float(offset)])


def fold_bias(codes: Tensor, offset: Tensor, deq_scale: Tensor, bias: Tensor | None) -> Tensor:
    """quant_bias: the bias in units of the integer sum, less what the zero point adds to that."""
    total = (
        torch.zeros(len(codes), dtype=torch.float64) if bias is None else bias.double() / deq_scale
    )
    if offset:
        total -= offset.double() * codes.sum(1, dtype=torch.int32)
    if not total.abs().max() <= INT32.max:
        raise LabError("The bias overflows int32 at these scales. Use w8a8-dynamic.")
    return total.round().int()


def serve(
    backend: Backend,
    codes: Tensor,
    input_scale: Tensor,
    input_offset: Tensor,
    deq_scale: Tensor,
    quant_bias: Tensor,
) -> Forward:
    """vllm-ascend's chain, which multiplies by a reciprocal held in the model's dtype."""

    def forward(x: Tensor, trace: bool) -> Stages:
        multiplier = input_scale.to(x.dtype).reciprocal().repeat(x.shape[1])
        offset = input_offset.to(torch.int8).to(x.dtype).repeat(x.shape[1])
        x_codes = backend.run(Quantize(x, multiplier, offset, torch.qint8, -1, False))["y"]
        call = QuantMatmul(x_codes, codes.T, deq_scale, bias=quant_bias, output_dtype=x.dtype)
        stages = backend.run(call, TRACED if trace else ())
        if trace:
            step, zero = 1 / multiplier[0].double(), offset[0].double()
            stages["x_codes"], stages["x_seen"] = x_codes, (x_codes.double() - zero) * step
            stages["x_low"], stages["x_high"] = (-128.5 - zero) * step, (127.5 - zero) * step
        return stages

    return forward


RECIPE = Recipe("w8a8-static", store, bind, is_static=True)
