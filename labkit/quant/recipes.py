"""Schemes, which say how a layer is quantized, and the recipes that make one from float weights.

A recipe is a named pair of quantizers, for x and the weight, that a chip has operators for.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import E2M1, E4M3, HIF8, INT4, INT8, PLAIN16, Format, FormatName
from labkit.ascend.formats.rounding import grid
from labkit.ascend.formats.scales import MX_GROUP
from labkit.errors import LabError
from labkit.quant.quantizer import Quantizer

Activations = Literal["float", "static", "per-token", "per-group", "mx"]
# Whose description of the checkpoint the server reads. Each has a loader of its own there.
Source = Literal["msmodelslim", "compressed-tensors", "fp8"]
FP8_BLOCK_SIZE = 128
_FORMAT_NAMES: dict[Format, FormatName] = {
    INT8: "int",
    INT4: "int",
    E4M3: "e4m3",
    HIF8: "hif8",
    E2M1: "fp4",
}


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint's tag says of a layer. It also picks the chip's chain of calls."""

    tag: str  # the server's name for it, where it has one
    weight_format: Format
    activations: Activations
    activation_format: Format = INT8
    group_size: int | None = None  # values along K that share a scale, where the scheme fixes it
    token_top: float | None = None  # the code that a token's peak maps to, if not the largest
    symmetric_tokens: bool = True
    source: Source = "msmodelslim"

    @property
    def is_static(self) -> bool:
        """Say whether calibration fixes x's scale."""
        return self.activations == "static"

    @property
    def is_mx(self) -> bool:
        """Say whether the scales are microscaling's powers of two."""
        return self.activations == "mx"

    @cached_property
    def x_quantizer(self) -> Quantizer | None:
        """Return what the exporter means to be done to x, or None if x stays in float."""
        if self.activations == "float":
            return None
        settings: dict[str, Any] = {
            "static": {"granularity": "tensor", "static": True},
            "per-token": {"top": self.token_top} if self.symmetric_tokens else {"symmetric": False},
            "per-group": {"granularity": "group", "group_size": self.group_size or FP8_BLOCK_SIZE},
            "mx": {"granularity": "mx", "rounding": "away"},
        }
        fmt = self.activation_format
        return Quantizer(_FORMAT_NAMES[fmt], bits=fmt.bits, **settings[self.activations])

    @property
    def needs_950(self) -> bool:
        """Say whether its weights are narrow floats, which only 950 has operators for."""
        return not self.weight_format.is_integer and self.weight_format is not PLAIN16

    @property
    def home_chip(self) -> str:
        """Name the chip that is modelled when none is named."""
        return "950" if self.needs_950 else "A2"


def rounding_range(fmt: Format) -> tuple[float, float]:
    """Return the limits past which a value is clipped: half a step beyond the outermost codes."""
    if fmt.is_integer or fmt is PLAIN16:
        return fmt.min - 0.5, fmt.max + 0.5
    values = grid(fmt)
    below, above = float(values[1] - values[0]), float(values[-1] - values[-2])
    return float(values[0]) - below / 2, float(values[-1]) + above / 2


UNQUANTIZED = Scheme("FLOAT", PLAIN16, "float")
W8A8 = Scheme("W8A8", INT8, "static")
W8A8S = Scheme("W8A8S", INT8, "static")  # with sparse codes
W8A8_MIX = Scheme("W8A8_MIX", INT8, "static")  # on a decode node; elsewhere it is served per token
W8A8_DYNAMIC = Scheme("W8A8_DYNAMIC", INT8, "per-token")
W8A16 = Scheme("W8A16", INT8, "float")
W4A16 = Scheme("W4A16", INT4, "float", source="compressed-tensors")
W4A8_DYNAMIC = Scheme("W4A8_DYNAMIC", INT4, "per-token")
W4A4_DYNAMIC = Scheme("W4A4_DYNAMIC", INT4, "per-token", INT4)
# The same arithmetic under two names: the server's, and the one that msModelSlim writes.
W8A8FP8_DYNAMIC = Scheme("W8A8FP8_DYNAMIC", E4M3, "per-token", E4M3)
WFP8AFP8_DYNAMIC = Scheme("WFP8AFP8_DYNAMIC", E4M3, "per-token", E4M3)
W8A8_MXFP8 = Scheme("W8A8_MXFP8", E4M3, "mx", E4M3, MX_GROUP)
W4A8_MXFP = Scheme("W4A8_MXFP", E2M1, "mx", E4M3, MX_GROUP)
W4A4_MXFP4 = Scheme("W4A4_MXFP4", E2M1, "mx", E2M1, MX_GROUP)
# Weights in blocks of 128 x 128, whose scale `Weight` repeats for each of the block's rows.
FP8_BLOCK = Scheme("FP8", E4M3, "per-group", E4M3, FP8_BLOCK_SIZE, source="fp8")
# HiFloat8 has three mantissa bits from 1/8 to 15, and one near its largest value. So peaks go
# to 15, the lowest dst_type_max that the vendor's block quantizer offers.
HIF8_TOP = 15.0
HIF8_DYNAMIC = Scheme("HiFloat8", HIF8, "per-token", HIF8, token_top=HIF8_TOP)


@dataclass(frozen=True)
class Recipe:
    """A way to make a quantized layer from a float one."""

    name: str
    scheme: Scheme  # holds x's quantizer, and picks the chain of calls
    weight_quantizer: Quantizer | None  # None leaves the weight in the model's 16-bit type
    # In a model of one of these types, the weight's scales are held in that type, not in float32.
    narrow_scales: tuple[torch.dtype, ...] = ()

    @property
    def x_quantizer(self) -> Quantizer | None:
        """Return what is done to x, or None if it stays in float."""
        return self.scheme.x_quantizer

    @property
    def grouped(self) -> bool:
        """Say whether it takes a group size."""
        return self.weight_quantizer is not None and self.weight_quantizer.granularity == "group"

    @property
    def takes_methods(self) -> bool:
        """Say whether its weight can be chosen by another method than min-max."""
        return self.scheme.weight_format.is_integer

    def weight_quantizer_in(self, dtype: torch.dtype, group_size: int) -> Quantizer | None:
        """Return the weight's quantizer for a model of this type, with any group of this size."""
        quantizer = self.weight_quantizer
        if quantizer is None:
            return None
        if dtype in self.narrow_scales:
            quantizer = quantizer.changed(storage="fp16" if dtype == torch.float16 else "bf16")
        return quantizer.changed(group_size=group_size) if self.grouped else quantizer


_INT8 = Quantizer(granularity="channel")
_EITHER = torch.float16, torch.bfloat16
RECIPES = {
    recipe.name: recipe
    for recipe in (
        # Its operator takes bfloat16 scales, but no float16 ones.
        Recipe("w8a8-dynamic", W8A8_DYNAMIC, _INT8, narrow_scales=(torch.bfloat16,)),
        Recipe("w8a8-static", W8A8, _INT8),
        Recipe("w4a16", W4A16, Quantizer(bits=4, granularity="group"), _EITHER),
        Recipe("w4a8", W4A8_DYNAMIC, Quantizer(bits=4, granularity="channel")),
        Recipe("w8a16", W8A16, _INT8, _EITHER),
        Recipe("fp8", W8A8FP8_DYNAMIC, Quantizer("e4m3", granularity="channel")),
        Recipe(
            "hif8",
            HIF8_DYNAMIC,
            Quantizer("hif8", granularity="channel", top=HIF8_TOP),
        ),
        Recipe("mxfp4", W4A4_MXFP4, Quantizer("fp4", granularity="mx")),
        Recipe("mxfp8", W8A8_MXFP8, Quantizer("e4m3", granularity="mx")),
        Recipe("fp8-block", FP8_BLOCK, Quantizer("e4m3", granularity="block")),
        Recipe("w16a16", UNQUANTIZED, None),
    )
}
BASELINE = "w16a16"  # it quantizes nothing, so it is never the best recipe, nor a remedy


def recipe_named(name: str) -> Recipe:
    """Return the recipe of this name, or raise an error that lists them all."""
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
