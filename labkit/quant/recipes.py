"""Recipes: ways to make a quantized layer from a float one."""

from dataclasses import dataclass
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn.functional import pad

from labkit.ascend.backends.base import Backend
from labkit.ascend.dtypes import REQUESTS
from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import Format, dtype_name
from labkit.ascend.formats.scales import e8m0_value
from labkit.ascend.ops.dynamic_mx_quant import DynamicMxQuant
from labkit.errors import LabError
from labkit.quant import scheme as schemes
from labkit.quant.loaded_linear import check_formats
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales, fold_bias
from labkit.quant.scales import static_scale
from labkit.quant.scheme import MX_GROUP, Scheme
from labkit.quant.transform import Stats
from labkit.quant.weights import Weight, WeightMethod, quantize_weight


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype  # the model's 16-bit type
    clip: float = 1.0  # the share of the calibrated range that a static scale covers
    asymmetric: bool = False  # static activations get a zero point
    group_size: int = 128
    method: WeightMethod = "min-max"

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise LabError(f"dtype is {dtype_name(self.dtype)}, but must be float16 or bfloat16.")
        if self.group_size <= 0:
            raise LabError(f"group_size is {self.group_size}, but must be a multiple of 32.")
        if self.method not in get_args(WeightMethod):
            choices = ", ".join(get_args(WeightMethod))
            raise LabError(f"method is {self.method!r}. Choose from {choices}.")


@dataclass(frozen=True)
class Recipe:
    name: str
    scheme: Scheme
    # The type that holds the weight's scales. Some operators take bfloat16 ones, but no float16.
    scales_in: Literal["float32", "model", "bfloat16 or float32"] = "float32"
    grouped: bool = False  # takes Options.group_size

    @property
    def takes_methods(self) -> bool:
        """Whether its weight can be chosen by another method than min-max."""
        return self.scheme.weight_format.is_integer

    def quantize(
        self, weight: Tensor, backend: Backend, options: Options, hessian: Tensor | None = None
    ) -> Weight:
        """From float32 [N, K]. `hessian` is that of the calibration rows, for GPTQ."""
        fmt = self.scheme.weight_format
        check_formats(self.scheme, backend)
        if options.method != "min-max" and not self.takes_methods:
            raise LabError(f"{options.method} needs integer weights. Use min-max for {self.name}.")
        if self.scheme.is_mx:
            return _microscaled(weight, fmt, backend)
        return quantize_weight(
            weight,
            fmt,
            self._scale_dtype(options.dtype),
            options.group_size if self.grouped else None,
            top=self.scheme.token_top,
            method=options.method,
            hessian=hessian,
        )

    def layer(
        self, weight: Weight, bias: Tensor | None, stats: Stats | None, options: Options
    ) -> QuantizedLinear:
        """`stats` describe the activations as the layer gets them. A static scheme needs them."""
        if not self.scheme.is_static:
            return QuantizedLinear(self.scheme, weight, bias)
        assert stats is not None
        scale, offset = static_scale(stats, options.dtype, options.clip, options.asymmetric)
        deq_scale = scale * weight.scale[:, 0]
        quant_bias = fold_bias(weight.codes, offset, deq_scale, bias)
        if options.dtype == torch.float16:  # as msModelSlim stores it for the fixpipe
            deq_scale = deq_scale.view(torch.int32).long()
        static = StaticScales(scale, offset, deq_scale, quant_bias)
        return QuantizedLinear(self.scheme, weight, bias, static)

    def _scale_dtype(self, model: torch.dtype) -> torch.dtype:
        narrow = self.scales_in == "model" or (
            self.scales_in != "float32" and model == torch.bfloat16
        )
        return model if narrow else torch.float32


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("w8a8-dynamic", schemes.W8A8_DYNAMIC, "bfloat16 or float32"),
        Recipe("w8a8-static", schemes.W8A8),
        Recipe("w4a16", schemes.W4A16, "model", grouped=True),
        Recipe("w4a8", schemes.W4A8_DYNAMIC),
        Recipe("w8a16", schemes.W8A16, "model"),
        Recipe("fp8", schemes.W8A8FP8_DYNAMIC),
        Recipe("hif8", schemes.HIF8_DYNAMIC),
        Recipe("mxfp4", schemes.W4A4_MXFP4),
        Recipe("mxfp8", schemes.W8A8_MXFP8),
    )
}


def recipe_named(name: str) -> Recipe:
    if name not in RECIPES:
        raise LabError(f"Unknown recipe {name!r}. Choose from {', '.join(RECIPES)}.")
    return RECIPES[name]


def own_dtype(x: Tensor | None, weight: Tensor) -> torch.dtype:
    """Return the type that a layer came in: that of x if it has 16 bits, or else the weight's."""
    if x is not None and x.dtype in (torch.float16, torch.bfloat16):
        return x.dtype
    return weight.dtype


def default_dtype(own: torch.dtype, backend: Backend) -> torch.dtype:
    """Choose the 16-bit type to run in: the data's own if the chip has it, or else its widest."""
    return own if own in backend.chip.floats else backend.chip.floats[-1]


def _microscaled(weight: Tensor, fmt: Format, backend: Backend) -> Weight:
    depth = weight.shape[1]
    # Zeros do not change a block's scale, and the operator wants float32 rows of a whole block.
    padded = pad(weight, (0, -depth % MX_GROUP))
    stages = backend.run(DynamicMxQuant(padded, dst_type=REQUESTS[fmt]))
    codes = unpack_nibbles(stages["y"], fmt) if fmt.bits == 4 else stages["y"]
    scale = e8m0_value(stages["mxscale"].flatten(1)[:, : padded.shape[1] // MX_GROUP])
    return Weight(codes[:, :depth].contiguous(), fmt, scale, MX_GROUP, 8)
