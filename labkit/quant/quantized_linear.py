"""A quantized layer as an exporter stores it, and what the exporter meant by it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.formats.records import E2M1, INT32
from labkit.ascend.formats.rounding import decode, encode
from labkit.ascend.formats.scales import scale_value
from labkit.errors import LabError
from labkit.quant.scales import affine_scale, mx_scale, row_peaks, symmetric_scale
from labkit.quant.scheme import Scheme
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
    """Recipes make one, and checkpoints decode into one. `linear.serving` runs it as served."""

    scheme: Scheme
    weight: Weight
    bias: Tensor | None = None  # [N]
    static: StaticScales | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K]."""
        return tuple(self.weight.codes.shape)

    def channels(self, kept: slice) -> "QuantizedLinear":
        """Return the layer that gives only these output channels. It shares this one's memory."""

        def part(per_channel: Tensor | None) -> Any:
            return None if per_channel is None else per_channel[kept]

        weight, static = self.weight, self.static
        weight = replace(
            weight,
            codes=part(weight.codes),
            scale=part(weight.scale),
            zero_point=part(weight.zero_point),
        )
        if static is not None:
            static = replace(
                static, deq_scale=part(static.deq_scale), quant_bias=part(static.quant_bias)
            )
        return QuantizedLinear(self.scheme, weight, part(self.bias), static)

    @standard_defaults()
    def meant(self, x: Tensor) -> Tensor:
        """x [M, K] to [M, N] in float64, with no rounding but that to codes."""
        y, bias = self.meant_activations(x) @ self.meant_weight().T, self.meant_bias()
        return y if bias is None else y + bias

    @standard_defaults()
    def meant_weight(self) -> Tensor:
        """[N, K] in float64."""
        if self.static is None or self.static.deq_scale is None:
            return self.weight.values()
        scale = scale_value(self.static.deq_scale).double() / self.static.input_scale
        return self.weight.codes.double() * scale[:, None]

    def meant_bias(self) -> Tensor | None:
        """[N] in float64. A quant_bias is only a copy of the float bias, if that was stored."""
        return self.folded_bias() if self.bias is None else self.bias.double()

    def folded_bias(self) -> Tensor | None:
        """The real bias that quant_bias stands for, in float64."""
        static = self.static
        if static is None or static.quant_bias is None or static.deq_scale is None:
            return None
        total = static.quant_bias + _offset_sums(self.weight.codes, static.input_offset)
        return total * scale_value(static.deq_scale)

    @standard_defaults()
    def meant_activations(self, x: Tensor) -> Tensor:
        """x [M, K] after the exporter's fake quantization, in float64."""
        scheme, wide = self.scheme, x.float()
        if scheme.activations == "float":
            return x.double()
        fmt, (scale, zero_point) = scheme.activation_format, self._activation_scales(wide)
        codes = encode(wide / scale + zero_point, fmt, "away" if scheme.is_mx else None)
        return (decode(codes, fmt).double() - zero_point) * scale

    def _activation_scales(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The scale and zero point, each of which broadcasts to x."""
        scheme, fmt, zero = self.scheme, self.scheme.activation_format, torch.zeros(1)
        if self.static is not None:
            return self.static.input_scale, self.static.input_offset
        if scheme.activations == "per-token" and scheme.symmetric_tokens:
            return symmetric_scale(row_peaks(x)[:, None], fmt, scheme.token_top), zero
        if scheme.activations == "per-token":
            return affine_scale(x.amin(1, keepdim=True), x.amax(1, keepdim=True), fmt)
        size = self.weight.group_size
        peak = row_peaks(pad(x, (0, -x.shape[1] % size)).unflatten(1, (-1, size)))
        if not scheme.is_mx:
            return self.weight.spread(symmetric_scale(peak, fmt)), zero
        return self.weight.spread(
            mx_scale(peak * _FP4_HEADROOM if fmt is E2M1 else peak, fmt)
        ), zero


def fold_bias(codes: Tensor, offset: Tensor, deq_scale: Tensor, bias: Tensor | None) -> Tensor:
    """quant_bias: the bias in units of the integer sum, less what the zero point adds to that."""
    total = torch.zeros(len(codes), dtype=torch.float64)
    if bias is not None:
        total += bias.double() / deq_scale
    if offset:
        total -= _offset_sums(codes, offset)
    if not total.abs().max() <= INT32.max:
        raise LabError("The bias overflows int32 at these scales. Use w8a8-dynamic.")
    return total.round().int()


def _offset_sums(codes: Tensor, offset: Tensor) -> Tensor:
    """What the zero point of x adds to each integer sum, in float64."""
    return offset.double() * code_sums(codes)
