"""The quantization_config of a compressed-tensors folder, and the layout that it gives a layer."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator

from labkit.ascend.formats.records import E4M3, INT4, INT8
from labkit.errors import LabError
from labkit.extras.checkpoints.configs import Whole
from labkit.extras.checkpoints.fusion import fused_groups
from labkit.extras.checkpoints.layouts import Layout
from labkit.files.documents import validated
from labkit.quant.scheme import Activations, Scheme
from labkit.quant.server_rules import kind_of

# A target may name a class of module. These are the ones that hold routed experts.
_EXPERT_CLASSES = {"MoE", "FusedMoE", "RoutedExperts"}
_TOKEN_TOP = 127.5  # llm-compressor's symmetric int8 scale is the peak over this
_TAG_ENDINGS = {"float": "", "static": " static", "per-token": " dynamic"}


class Quantizer(BaseModel):
    """As in compressed-tensors itself, "8" is 8 and "false" is false."""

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


class Group(BaseModel):
    targets: list[str]
    weights: Quantizer | None = None
    input_activations: Quantizer | None = None


class Compression(BaseModel):
    config_groups: dict[str, Group]
    ignore: list[str] | None = None

    def layout(self, layer: str, packed: bool) -> Layout | None:
        """That of a linear layer, or None if it is left in float."""
        names = {layer, *fused_groups([layer])}
        if _named(names, self.ignore or []):
            return None
        groups = list(self.config_groups.values())
        found = [group for group in groups if _named(names, group.targets)]
        if kind_of(layer) == "routed expert":
            found += [group for group in groups if _EXPERT_CLASSES.intersection(group.targets)]
        found += [group for group in groups if "Linear" in group.targets]
        if not found or found[0].weights is None:
            return None
        return _layout(found[0].weights, found[0].input_activations, packed)


def read_compression(declared: dict[str, Any], source: Path) -> Compression:
    return validated(Compression, declared, f"The quantization_config of {source}")


def _named(names: set[str], patterns: list[str]) -> bool:
    expressions = [pattern[3:] for pattern in patterns if pattern.startswith("re:")]
    try:
        matched = any(re.match(expression, name) for expression in expressions for name in names)
    except re.error as error:
        raise LabError(
            f"quantization_config has the bad pattern {error.pattern!r} ({error}). Correct it."
        ) from None
    return matched or not names.isdisjoint(patterns)


def _layout(weights: Quantizer, inputs: Quantizer | None, packed: bool) -> Layout:
    kind: Activations = "float"
    if inputs is not None:
        kind = "per-token" if inputs.dynamic else "static"
    widths = f"W{weights.num_bits}A{inputs.num_bits if inputs else 16}"
    tag, method = widths + _TAG_ENDINGS[kind], _method(widths, weights, inputs)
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


def _method(widths: str, weights: Quantizer, inputs: Quantizer | None) -> str:
    """As `_detect_quant_type` in vllm-ascend's compressed_tensors_config.py names it.

    What that does not match is named for the reason, and the server's table has no such method.
    """
    if inputs is None:
        if weights.type != "int":
            return f"{weights.type} {widths}"
        return widths if weights.strategy == "group" else f"per-{weights.strategy} {widths}"
    if not (weights.symmetric and inputs.symmetric):
        return f"asymmetric {widths}"
    if weights.strategy != "channel" and (widths, weights.strategy) != ("W4A8", "group"):
        return f"per-{weights.strategy} {widths}"
    if inputs.strategy != ("token" if inputs.dynamic else "tensor"):
        return f"{widths} with activations per {inputs.strategy}"
    if not inputs.dynamic:
        return widths if weights.type == "int" else f"static {weights.type} {widths}"
    return f"{widths}FP8_DYNAMIC" if weights.type == "float" else f"{widths}_DYNAMIC"


def _is_plain_integer(weights: Quantizer, inputs: Quantizer | None, packed: bool) -> bool:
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
