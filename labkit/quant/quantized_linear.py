"""A quantized layer as an exporter stores it, and what the exporter meant by it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.records import E2M1, INT32
from labkit.ascend.formats.scales import scale_value
from labkit.errors import LabError
from labkit.quant.quantizer import Scaling
from labkit.quant.recipes import Scheme
from labkit.quant.scales import onto_grid
from labkit.quant.weights import Weight, code_sums
from labkit.torch_defaults import standard_defaults

_FP4_HEADROOM = 8 / 7  # msModelSlim's rule for FP4 widens each peak, so that less is clipped


@dataclass(frozen=True, eq=False)
class StaticScales:
    """What calibration fixed. compressed-tensors stores only the first two."""

    input_scale: Tensor  # [1] float32
    input_offset: Tensor  # [1] float32, a whole number
    deq_scale: Tensor | None = None  # [N] float32, or float32 bits in int64
    quant_bias: Tensor | None = None  # [N] int32, which already holds any float bias


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """Recipes make one, and checkpoints decode into one. `loaded_linear` runs it."""

    scheme: Scheme
    weight: Weight
    bias: Tensor | None = None  # [N]
    static: StaticScales | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Return [N, K]."""
        return tuple(self.weight.codes.shape)

    def channels(self, kept: slice) -> "QuantizedLinear":
        """Return the layer that gives only these output channels. It shares this one's memory."""

        def part(per_channel: Tensor | None) -> Any:
            return None if per_channel is None else per_channel[kept]

        weight, static = self.weight.rows(kept), self.static
        if static is not None:
            static = replace(
                static, deq_scale=part(static.deq_scale), quant_bias=part(static.quant_bias)
            )
        return QuantizedLinear(self.scheme, weight, part(self.bias), static)

    @standard_defaults()
    def meant(self, x: Tensor) -> Tensor:
        """Map x [M, K] to [M, N] in float64, with no rounding but that to codes."""
        y, bias = self.meant_activations(x) @ self.meant_weight().T, self.meant_bias()
        return y if bias is None else y + bias

    @standard_defaults()
    def meant_weight(self) -> Tensor:
        """Return the weight [N, K] that the codes stand for, in float64."""
        if self.static is None or self.static.deq_scale is None:
            return self.weight.values()
        scale = scale_value(self.static.deq_scale).double() / self.static.input_scale
        return self.weight.codes.double() * scale[:, None]

    def meant_bias(self) -> Tensor | None:
        """Return the bias [N] in float64: the float one if it was stored, or else quant_bias's."""
        return self.folded_bias() if self.bias is None else self.bias.double()

    def folded_bias(self) -> Tensor | None:
        """Return the real bias that quant_bias stands for, in float64."""
        static = self.static
        if static is None or static.quant_bias is None or static.deq_scale is None:
            return None
        total = static.quant_bias + _offset_sums(self.weight.codes, static.input_offset)
        return total * scale_value(static.deq_scale)

    @standard_defaults()
    def meant_activations(self, x: Tensor) -> Tensor:
        """Return x [M, K] after the exporter's fake quantization, in float64."""
        quantizer = self.scheme.x_quantizer
        if quantizer is None:
            return x.double()
        fmt, blocks = quantizer.number_format, quantizer.blocks(x)
        zero_point: Tensor | None
        if self.static is not None:
            scale, zero_point = self.static.input_scale, self.static.input_offset
        elif fmt is E2M1:
            widened = replace(blocks, values=blocks.values * _FP4_HEADROOM)
            scale, zero_point = quantizer.calibrate(widened)
        else:
            scale, zero_point = quantizer.calibrate(blocks)
        scaling = Scaling(scale, scale, zero_point)
        steps = scaling.in_steps(blocks.values, quantizer.habits)
        real = scaling.real(onto_grid(steps, fmt, quantizer.rounding_rule).double())
        return real.reshape(len(x), -1)[:, : x.shape[1]]


def fold_bias(codes: Tensor, offset: Tensor, deq_scale: Tensor, bias: Tensor | None) -> Tensor:
    """Make quant_bias, int32 [N]: the bias in units of the sum, less what the zero point adds."""
    total = torch.zeros(len(codes), dtype=torch.float64)
    if bias is not None:
        total += bias.double() / deq_scale
    if offset:
        total -= _offset_sums(codes, offset)
    if not total.abs().max() <= INT32.max:
        raise LabError("The bias overflows int32 at these scales. Use w8a8-dynamic.")
    return total.round().int()


def _offset_sums(codes: Tensor, offset: Tensor) -> Tensor:
    """Return what the zero point of x adds to each integer sum, in float64."""
    return offset.double() * code_sums(codes)
