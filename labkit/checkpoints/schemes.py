"""How each kind of stored layer is laid out, and how the two exporters name those kinds."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from labkit.formats.records import E2M1, E4M3, INT4, INT8, Format

FLOAT = "FLOAT"
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")  # as safetensors names them


@dataclass(frozen=True)
class Scheme:
    tag: str
    weight: Format
    activations: Literal["float", "static", "per-token", "mx"]
    required: tuple[str, ...]  # tensors under the layer's name, the weight first
    optional: tuple[str, ...] = ()
    activation_format: Format = INT8
    token_top: float | None = None  # the code that a token's peak maps to, if not the largest
    symmetric_tokens: bool = True
    group_size: int | None = None  # where the config states it
    packed_along: Literal["N", "K"] | None = None
    caveat: str = ""  # why vllm-ascend would not serve it as a dense layer

    @property
    def is_mx(self) -> bool:
        return self.activations == "mx"

    @property
    def home_chip(self) -> str:
        return "A2" if self.weight.is_integer else "950"


_STATIC = ("weight", "input_scale", "input_offset", "deq_scale", "quant_bias")
_SCALED, _OFFSET = ("weight", "weight_scale"), ("weight_offset",)
ASCEND_V1 = {
    scheme.tag: scheme
    for scheme in (
        Scheme("W8A8", INT8, "static", _STATIC, ("weight_scale", *_OFFSET)),
        Scheme("W8A8_MIX", INT8, "static", (*_STATIC, "weight_scale"), _OFFSET),
        Scheme("W8A8_DYNAMIC", INT8, "per-token", _SCALED, _OFFSET),
        Scheme("W8A16", INT8, "float", _SCALED, _OFFSET),
        Scheme("W4A4_DYNAMIC", INT4, "per-token", _SCALED, _OFFSET, INT4),
        Scheme(
            "W4A8_DYNAMIC",
            INT4,
            "per-token",
            _SCALED,
            (*_OFFSET, "scale_bias"),
            packed_along="N",
            caveat="vllm-ascend serves W4A8_DYNAMIC only in mixture-of-experts layers",
        ),
        Scheme("WFP8AFP8_DYNAMIC", E4M3, "per-token", _SCALED, _OFFSET, E4M3),
        Scheme("W8A8_MXFP8", E4M3, "mx", _SCALED, (), E4M3, group_size=32),
        Scheme("W4A8_MXFP", E2M1, "mx", _SCALED, (), E4M3, group_size=32, packed_along="K"),
        Scheme("W4A4_MXFP4", E2M1, "mx", _SCALED, (), E2M1, group_size=32, packed_along="K"),
    )
}
# Every tensor that only a quantized layer has.
PARAMETERS = {
    *_STATIC[1:],
    *("weight_scale", "weight_offset", "scale_bias", "weight_scale_second", "weight_offset_second"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", "input_zero_point"),
}


def compressed_group(config: dict[str, Any], layer: str) -> dict[str, Any] | None:
    """The config group of a linear layer in a compressed-tensors folder, or None for float."""

    def named(patterns: list[str]) -> bool:
        return any(re.match(p[3:], layer) if p.startswith("re:") else p == layer for p in patterns)

    groups = list(config["config_groups"].values())
    if named(config.get("ignore") or []):
        return None
    by_name = [group for group in groups if named(group["targets"])]
    return next(iter(by_name or [group for group in groups if "Linear" in group["targets"]]), None)


def compressed_scheme(group: dict[str, Any], packed: bool) -> tuple[str, Scheme | None]:
    """A tag for the group, and its scheme if labkit models it."""
    weights, inputs = group["weights"], group.get("input_activations")
    kind = "float" if inputs is None else "per-token" if inputs.get("dynamic") else "static"
    tag = f"W{weights['num_bits']}A{inputs['num_bits'] if inputs else 16}"
    tag += {"float": "", "static": " static", "per-token": " dynamic"}[kind]
    known = weights["type"] == "int" and weights["strategy"] in ("tensor", "channel", "group")
    known &= (weights["num_bits"], packed) in ((8, False), (4, False), (4, True))
    known &= weights.get("actorder") not in ("group", "dynamic", True)
    known &= weights["symmetric"] or not packed
    if inputs is not None:
        strategy = "token" if kind == "per-token" else "tensor"
        known &= (inputs["type"], inputs["num_bits"], inputs["strategy"]) == ("int", 8, strategy)
    if not known:
        return f"{tag} ({weights['type']}, {weights['strategy']})", None
    symmetric = inputs is None or inputs["symmetric"]
    matched = inputs is None or (
        symmetric and weights["symmetric"] and weights["strategy"] == "channel"
    )
    return tag, Scheme(
        tag,
        INT8 if weights["num_bits"] == 8 else INT4,
        kind,  # type: ignore[arg-type]
        (
            "weight_packed" if packed else "weight",
            "weight_scale",
            *["input_scale"] * (kind == "static"),
        ),
        ("weight_zero_point", "weight_shape", *["input_zero_point"] * (kind == "static")),
        token_top=127.5,
        symmetric_tokens=symmetric,
        group_size=weights.get("group_size") if weights["strategy"] == "group" else None,
        packed_along="K" if packed else None,
        caveat="" if matched else "vllm-ascend matches W8A8 only if symmetric and per channel",
    )
