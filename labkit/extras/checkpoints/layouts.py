"""Which tensors each kind of stored layer has, and the scheme that they stand for."""

from dataclasses import dataclass
from typing import Literal

from labkit.quant import scheme as schemes
from labkit.quant.scheme import Scheme

FLOAT = "FLOAT"
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")  # as safetensors names them


@dataclass(frozen=True)
class Layout:
    tag: str  # as `Checkpoint.layers` shows it
    method: str  # the name under which the server's table is asked about it
    scheme: Scheme | None = None  # None where labkit cannot decode it
    required: tuple[str, ...] = ()  # tensors under the layer's name, the weight first
    optional: tuple[str, ...] = ()
    packed_along: Literal["N", "K"] | None = None

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape in which a weight [N, K] is stored."""
        if self.packed_along is None:
            return shape
        n, k = shape
        if self.packed_along == "N":
            return n // 2, k
        per_element = 8 if self.required[0] == "weight_packed" else 2
        return n, (k + per_element - 1) // per_element


def _ascend(
    scheme: Scheme,
    required: tuple[str, ...],
    optional: tuple[str, ...] = (),
    packed_along: Literal["N", "K"] | None = None,
) -> Layout:
    return Layout(scheme.tag, scheme.tag, scheme, required, optional, packed_along)


_STATIC = ("weight", "input_scale", "input_offset", "deq_scale", "quant_bias")
_SCALED, _OFFSET = ("weight", "weight_scale"), ("weight_offset",)
ASCEND_V1 = {
    layout.tag: layout
    for layout in (
        _ascend(schemes.W8A8, _STATIC, ("weight_scale", *_OFFSET)),
        _ascend(schemes.W8A8S, _STATIC, ("weight_scale", *_OFFSET)),
        _ascend(schemes.W8A8_MIX, (*_STATIC, "weight_scale"), _OFFSET),
        _ascend(schemes.W8A8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(schemes.W8A16, _SCALED, _OFFSET),
        _ascend(schemes.W4A4_DYNAMIC, _SCALED, _OFFSET),
        _ascend(schemes.W4A8_DYNAMIC, _SCALED, (*_OFFSET, "scale_bias"), packed_along="N"),
        _ascend(schemes.WFP8AFP8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(schemes.W8A8FP8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(schemes.W8A8_MXFP8, _SCALED),
        _ascend(schemes.W4A8_MXFP, _SCALED, packed_along="K"),
        _ascend(schemes.W4A4_MXFP4, _SCALED, packed_along="K"),
    )
}
# By the name of the blocks' scales. Despite its name, weight_scale_inv multiplies the codes.
FP8_BLOCKS = {
    part: Layout("FP8", "FP8", schemes.FP8_BLOCK, ("weight", part))
    for part in ("weight_scale_inv", "scale")
}
SECOND_LEVEL = {"weight_scale_second", "weight_offset_second"}
# Every tensor that only a quantized layer has.
PARAMETERS = {
    *_STATIC[1:],
    *SECOND_LEVEL,
    *("weight_scale", "weight_offset", "scale_bias", "weight_scale_inv"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point"),
}
