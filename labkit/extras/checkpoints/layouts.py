"""How each kind of layer is stored, and how its tensors are decoded into a QuantizedLinear.

msModelSlim's and FP8 layouts are tables. A compressed-tensors one follows from its config.
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, BeforeValidator, Field, field_validator
from torch import Tensor

from labkit.ascend.formats.packing import unpack_nibbles
from labkit.ascend.formats.records import E4M3, INT4, INT8, UINT8, dtype_name
from labkit.ascend.formats.scales import MX_GROUP, e8m0_value, is_word, scale_value
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.architecture import DEFAULT, Architecture
from labkit.files.documents import validated
from labkit.files.tensors import describe
from labkit.quant import recipes
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales
from labkit.quant.recipes import FP8_BLOCK, FP8_BLOCK_SIZE, Activations, Scheme
from labkit.quant.weights import Weight

FLOAT = "FLOAT"
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")  # as safetensors names them

# A target may name a class of module. These are the ones that hold routed experts.
_EXPERT_CLASSES = {"MoE", "FusedMoE", "RoutedExperts"}
_TOKEN_TOP = 127.5  # llm-compressor's symmetric int8 scale is the peak over this
_MX_METHODS = {
    "W8A8": "W8A8_MXFP8",
    "W4A16": "W4A8_MXFP",
    "W4A8": "W4A8_MXFP",
    "W4A4": "W4A4_MXFP4",
}
_TAG_ENDINGS = {"float": "", "static": " static", "per-token": " dynamic"}


@dataclass(frozen=True)
class Layout:
    """The tensors that one kind of stored layer has, and the scheme that they stand for."""

    tag: str  # as `Checkpoint.layers` shows it
    method: str  # the name under which the server's table is asked about it
    scheme: Scheme | None = None  # None where labkit cannot decode it
    required: tuple[str, ...] = ()  # tensors under the layer's name, the weight first
    optional: tuple[str, ...] = ()
    packed_along: Literal["N", "K"] | None = None

    @property
    def used_parts(self) -> set[str]:
        """Return the names of all tensors that decoding such a layer may read."""
        return {*self.required, *self.optional, *SECOND_LEVEL, "bias"}

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which a weight [N, K] is stored."""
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
        _ascend(recipes.W8A8, _STATIC, ("weight_scale", *_OFFSET)),
        _ascend(recipes.W8A8S, _STATIC, ("weight_scale", *_OFFSET)),
        _ascend(recipes.W8A8_MIX, _STATIC, ("weight_scale", *_OFFSET)),
        _ascend(recipes.W8A8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(recipes.W8A16, _SCALED, _OFFSET),
        _ascend(recipes.W4A4_DYNAMIC, _SCALED, _OFFSET),
        _ascend(recipes.W4A8_DYNAMIC, _SCALED, (*_OFFSET, "scale_bias"), packed_along="N"),
        _ascend(recipes.WFP8AFP8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(recipes.W8A8FP8_DYNAMIC, _SCALED, _OFFSET),
        _ascend(recipes.W8A8_MXFP8, _SCALED),
        _ascend(recipes.W4A8_MXFP, _SCALED, packed_along="K"),
        _ascend(recipes.W4A4_MXFP4, _SCALED, packed_along="K"),
    )
}
# By the name of the blocks' scales. Despite its name, weight_scale_inv multiplies the codes.
FP8_BLOCKS = {
    part: Layout("FP8", "FP8", recipes.FP8_BLOCK, ("weight", part))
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


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a whole number, not true or false")
    return value


Whole = Annotated[int, BeforeValidator(_not_a_flag)]


class QuantizationArgs(BaseModel):
    """One operand's settings. As in compressed-tensors itself, "8" is 8 and "false" is false."""

    num_bits: Whole = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = "tensor"
    group_size: Whole | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | str | None = Field(None, union_mode="left_to_right")

    @field_validator("num_bits", mode="before")
    @classmethod
    def _one_width(cls, value: Any) -> Any:
        if isinstance(value, dict):
            raise ValueError(
                "it gives num_bits as a table by layer, which labkit does not read. "
                "Export it with one config group for each width"
            )
        return value


class ConfigGroup(BaseModel):
    targets: list[str]
    weights: QuantizationArgs | None = None
    input_activations: QuantizationArgs | None = None


class Compression(BaseModel):
    """The quantization_config of a compressed-tensors folder."""

    config_groups: dict[str, ConfigGroup]
    ignore: list[str] | None = None

    def layout(self, layer: str, architecture: Architecture, *, packed: bool) -> Layout | None:
        """Return a linear layer's layout, or None if it is left in float."""
        names = {layer, *DEFAULT.fused_groups([layer])}
        if _is_targeted(names, self.ignore or []):
            return None
        groups = list(self.config_groups.values())
        found = [group for group in groups if _is_targeted(names, group.targets)]
        if architecture.kind_of(layer) == "routed expert":
            found += [group for group in groups if _EXPERT_CLASSES.intersection(group.targets)]
        found += [group for group in groups if "Linear" in group.targets]
        if not found or found[0].weights is None:
            return None
        return _compressed_layout(found[0].weights, found[0].input_activations, packed)


def read_compression(declared: dict[str, Any], source: Path) -> Compression:
    """Check the quantization_config that the file `source` declares."""
    return validated(Compression, declared, f"The quantization_config of {source}")


def _is_targeted(names: set[str], patterns: list[str]) -> bool:
    expressions = [pattern[3:] for pattern in patterns if pattern.startswith("re:")]
    try:
        matched = any(re.match(expression, name) for expression in expressions for name in names)
    except re.error as error:
        raise LabError(
            f"quantization_config has the bad pattern {error.pattern!r} ({error}). Correct it."
        ) from None
    return matched or not names.isdisjoint(patterns)


def _compressed_layout(
    weights: QuantizationArgs, inputs: QuantizationArgs | None, packed: bool
) -> Layout:
    kind: Activations = "float"
    if inputs is not None:
        kind = "per-token" if inputs.dynamic else "static"
    widths = f"W{weights.num_bits}A{inputs.num_bits if inputs else 16}"
    tag, method = widths + _TAG_ENDINGS[kind], _server_method(widths, weights, inputs)
    described = f"{tag} ({weights.type}, {weights.strategy})"
    if method == "W8A8FP8_DYNAMIC":
        scheme = Scheme(method, E4M3, kind, E4M3, source="compressed-tensors")
        return Layout(described, method, scheme, ("weight", "weight_scale"))
    if not _is_plain_integer(weights, inputs, packed):
        return Layout(described, method)
    scheme = Scheme(
        method,
        INT8 if weights.num_bits == 8 else INT4,
        kind,
        group_size=weights.group_size if weights.strategy == "group" else None,
        token_top=_TOKEN_TOP,
        symmetric_tokens=inputs is None or inputs.symmetric,
        source="compressed-tensors",
    )
    required = ["weight_packed" if packed else "weight", "weight_scale"]
    optional = ["weight_zero_point", "weight_shape"]
    if kind == "static":
        required.append("input_scale")
        optional.append("input_zero_point")
    return Layout(tag, method, scheme, tuple(required), tuple(optional), "K" if packed else None)


def _server_method(widths: str, weights: QuantizationArgs, inputs: QuantizationArgs | None) -> str:
    """Name the method as `_detect_quant_type` in vllm-ascend's compressed_tensors_config.py does.

    What that does not match is named for the reason, and the server's table has no such method.
    """
    if (weights.type, weights.strategy, weights.group_size) == ("float", "group", MX_GROUP):
        is_matched = inputs is None or (inputs.type, inputs.group_size) == ("float", MX_GROUP)
        if is_matched and widths in _MX_METHODS:
            return _MX_METHODS[widths]
    if inputs is None:
        if weights.type != "int":
            return f"{weights.type} {widths}"
        return widths if weights.strategy == "group" else f"per-{weights.strategy} {widths}"
    if not (weights.symmetric and inputs.symmetric):
        return f"asymmetric {widths}"
    if weights.strategy != "channel":
        return f"per-{weights.strategy} {widths}"
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        return f"{widths} with activations per {inputs.strategy}"
    if not inputs.dynamic:
        return widths if weights.type == "int" else f"static {weights.type} {widths}"
    return f"{widths}FP8_DYNAMIC" if weights.type == "float" else f"{widths}_DYNAMIC"


def _is_plain_integer(
    weights: QuantizationArgs, inputs: QuantizationArgs | None, packed: bool
) -> bool:
    if inputs is not None:
        strategy = "token" if inputs.dynamic else "tensor"
        if (inputs.type, inputs.num_bits, inputs.strategy) != ("int", 8, strategy):
            return False
    return (
        weights.type == "int"
        and weights.strategy in ("tensor", "channel", "group")
        and (weights.num_bits, packed) in ((8, False), (4, False), (4, True))
        and weights.actorder not in ("group", "dynamic", True)
        and (weights.symmetric or not packed)
    )


class MisfitError(LabError):
    """A tensor whose shape or dtype does not fit its layer."""

    def __init__(
        self, name: str, part: str, tensor: Tensor, expectation: str, is_cast: bool
    ) -> None:
        super().__init__(
            f"{name}.{part} is {describe(tensor)}, but {expectation}. Export the layer again."
        )
        self.part = part
        self.is_cast = is_cast  # only its dtype is wrong, so a loader converts it without a word


def decode_layer(name: str, layout: Layout, tensors: dict[str, Tensor]) -> QuantizedLinear:
    """Turn one stored layer into a QuantizedLinear, or raise MisfitError.

    `tensors` go by the last part of their names, and include all that the layout requires.
    """
    if layout.scheme is None:
        raise NotModelledError(f"{name}, a {layout.tag} layer,")
    if SECOND_LEVEL.intersection(tensors):
        raise NotModelledError(f"{name}, with its two levels of scales,")
    stored = _Decoder(name, layout, layout.scheme, tensors)
    codes = stored.codes()
    bias = stored.vector("bias", len(codes)).float() if "bias" in tensors else None
    static = stored.static(len(codes)) if layout.scheme.is_static else None
    return QuantizedLinear(layout.scheme, stored.weight(codes, static), bias, static)


@dataclass(frozen=True, eq=False)
class _Decoder:
    """Reads each part of one layer, and refuses a part that does not fit."""

    name: str
    layout: Layout
    scheme: Scheme
    tensors: dict[str, Tensor]

    def codes(self) -> Tensor:
        """Return the codes [N, K], one to an element."""
        fmt, part = self.scheme.weight_format, self.layout.required[0]
        stored = self.tensors[part]
        wanted = torch.int32 if part == "weight_packed" else fmt.storage
        if stored.dtype != wanted or stored.dim() != 2 or stored.numel() == 0:
            expectation = f"a {self.layout.tag} weight is a matrix of {dtype_name(wanted)}"
            raise self.misfit(part, expectation, is_cast=stored.dim() == 2 and stored.numel() > 0)
        if part == "weight_packed":  # each nibble holds the code plus 8
            codes = unpack_nibbles(stored, UINT8).view(torch.int8) - 8
            if "weight_shape" not in self.tensors:
                return codes
            depth = float(self.vector("weight_shape", 2)[1])
            if not codes.shape[1] - 8 < depth <= codes.shape[1]:
                raise self.misfit("weight_shape", "its K is not that of weight_packed")
            return codes[:, : int(depth)]
        if self.layout.packed_along == "N":
            return unpack_nibbles(stored.T, INT4).T.contiguous()
        return unpack_nibbles(stored, fmt) if self.layout.packed_along else stored

    def static(self, n: int) -> StaticScales:
        scale = self.vector("input_scale", 1).float()
        offset = torch.zeros_like(scale)
        for part in self.tensors.keys() & {"input_offset", "input_zero_point"}:
            offset = self.vector(part, 1).float()
        if "deq_scale" not in self.tensors:
            return StaticScales(scale, offset)
        deq_scale, quant_bias = self.vector("deq_scale", n), self.vector("quant_bias", n)
        if not (is_word(deq_scale) or deq_scale.is_floating_point()):
            raise self.misfit("deq_scale", "it should be float32 or int64", is_cast=True)
        if quant_bias.dtype != torch.int32:
            raise self.misfit("quant_bias", "it should be int32", is_cast=True)
        return StaticScales(scale, offset, deq_scale, quant_bias)

    def weight(self, codes: Tensor, static: StaticScales | None) -> Weight:
        (n, k), fmt, group = codes.shape, self.scheme.weight_format, self.scheme.group_size
        if self.scheme is FP8_BLOCK:
            return Weight(codes, fmt, self.block_scales(n, k), FP8_BLOCK_SIZE, 32)
        if "weight_scale" in self.tensors:
            scale = self.by_group("weight_scale", n)
        else:
            assert static is not None and static.deq_scale is not None
            scale = (scale_value(static.deq_scale) / static.input_scale)[:, None]
        if self.scheme.is_mx:
            if scale.itemsize != 1:
                raise self.misfit("weight_scale", "MX scales are bytes", is_cast=True)
            scale = e8m0_value(scale.view(torch.uint8))
        groups = scale.shape[1]
        fits = math.ceil(k / group) == groups if group else k % groups == 0
        if not fits:
            raise self.misfit("weight_scale", f"that does not divide K = {k} into its groups")
        zero_point = None
        for part in self.tensors.keys() & {"weight_offset", "weight_zero_point"}:
            offset = self.by_group(part, n).float()
            if offset.shape != scale.shape:
                raise self.misfit(part, f"weight_scale is {list(scale.shape)}")
            zero_point = offset if offset.any() else None
        bits = 8 if self.scheme.is_mx else 32
        return Weight(codes, fmt, scale.float(), group or k // groups, bits, zero_point)

    def block_scales(self, n: int, k: int) -> Tensor:
        """Return each block's scale, repeated for its rows, as float32 [N, groups]."""
        part = self.layout.required[1]
        scale, wanted = self.tensors[part], [math.ceil(size / FP8_BLOCK_SIZE) for size in (n, k)]
        if list(scale.shape) != wanted:
            raise self.misfit(part, f"blocks of {FP8_BLOCK_SIZE} need {wanted}")
        scale = e8m0_value(scale.view(torch.uint8)) if scale.itemsize == 1 else scale.float()
        return scale.repeat_interleave(FP8_BLOCK_SIZE, 0)[:n]

    def vector(self, part: str, size: int) -> Tensor:
        if self.tensors[part].numel() != size:
            raise self.misfit(part, f"it should hold {size} value(s)")
        return self.tensors[part].reshape(-1)

    def by_group(self, part: str, n: int) -> Tensor:
        tensor = self.tensors[part]
        if tensor.numel() == 1:
            return tensor.reshape(1, 1).repeat(n, 1)
        if tensor.shape[:1] != (n,) or tensor.dim() > 2 or tensor.numel() == 0:
            raise self.misfit(part, f"the weight has N = {n} rows")
        return tensor.reshape(n, -1)

    def misfit(self, part: str, expectation: str, *, is_cast: bool = False) -> MisfitError:
        return MisfitError(self.name, part, self.tensors[part], expectation, is_cast)
