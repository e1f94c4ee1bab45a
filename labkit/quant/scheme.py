"""How a layer's weight and activations are quantized."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from labkit.ascend.formats.records import E2M1, E4M3, HIF8, INT4, INT8, Format, FormatName
from labkit.ascend.formats.rounding import grid
from labkit.quant.quantizer import MX_GROUP, Quantizer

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
        return self.activations == "static"

    @property
    def is_mx(self) -> bool:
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
    def home_chip(self) -> str:
        """Name the chip that is modelled when none is named."""
        return "A2" if self.weight_format.is_integer else "950"


def rounding_range(fmt: Format) -> tuple[float, float]:
    """Return the limits past which a value is clipped: half a step beyond the outermost codes."""
    values = grid(fmt)
    half_step = float(values[-1] - values[-2]) / 2
    return float(values[0]) - half_step, float(values[-1]) + half_step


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
