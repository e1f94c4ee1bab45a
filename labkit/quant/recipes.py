"""Recipes: named pairs of quantizers, for x and the weight, that a chip has operators for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.errors import LabError
from labkit.quant import scheme as schemes
from labkit.quant.quantizer import Quantizer
from labkit.quant.scheme import Scheme


@dataclass(frozen=True)
class Recipe:
    """A way to make a quantized layer from a float one."""

    name: str
    scheme: Scheme  # holds x's quantizer, and picks the chain of calls
    weight_quantizer: Quantizer
    # In a model of one of these types, the weight's scales are held in that type, not in float32.
    narrow_scales: tuple[torch.dtype, ...] = ()

    @property
    def x_quantizer(self) -> Quantizer | None:
        """Return what is done to x, or None if it stays in float."""
        return self.scheme.x_quantizer

    @property
    def grouped(self) -> bool:
        """Say whether it takes a group size."""
        return self.weight_quantizer.granularity == "group"

    @property
    def takes_methods(self) -> bool:
        """Say whether its weight can be chosen by another method than min-max."""
        return self.weight_quantizer.number_format.is_integer

    def weight_quantizer_in(self, dtype: torch.dtype, group_size: int) -> Quantizer:
        """Return the weight's quantizer for a model of this type, with any group of this size."""
        quantizer = self.weight_quantizer
        if dtype in self.narrow_scales:
            quantizer = quantizer.changed(storage="fp16" if dtype == torch.float16 else "bf16")
        return quantizer.changed(group_size=group_size) if self.grouped else quantizer


_INT8 = Quantizer(granularity="channel")
_EITHER = torch.float16, torch.bfloat16
RECIPES = {
    recipe.name: recipe
    for recipe in (
        # Its operator takes bfloat16 scales, but no float16 ones.
        Recipe("w8a8-dynamic", schemes.W8A8_DYNAMIC, _INT8, narrow_scales=(torch.bfloat16,)),
        Recipe("w8a8-static", schemes.W8A8, _INT8),
        Recipe("w4a16", schemes.W4A16, Quantizer(bits=4, granularity="group"), _EITHER),
        Recipe("w4a8", schemes.W4A8_DYNAMIC, Quantizer(bits=4, granularity="channel")),
        Recipe("w8a16", schemes.W8A16, _INT8, _EITHER),
        Recipe("fp8", schemes.W8A8FP8_DYNAMIC, Quantizer("e4m3", granularity="channel")),
        Recipe(
            "hif8",
            schemes.HIF8_DYNAMIC,
            Quantizer("hif8", granularity="channel", top=schemes.HIF8_TOP),
        ),
        Recipe("mxfp4", schemes.W4A4_MXFP4, Quantizer("fp4", granularity="mx")),
        Recipe("mxfp8", schemes.W8A8_MXFP8, Quantizer("e4m3", granularity="mx")),
    )
}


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
