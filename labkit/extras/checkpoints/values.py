"""Audit checks on stored values: each tensor alone, then a layer's tensors against each other."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from labkit.ascend.formats.records import INT4, INT32, dtype_name
from labkit.ascend.formats.scales import e8m0_value, is_word, scale_value
from labkit.extras.checkpoints.report import Finding
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.scheme import FP8_BLOCK, W4A8_DYNAMIC
from labkit.quant.server_rules import Placement

_PIECE = 2**22  # values widened at a time
_SCALE = re.compile(r"\.((weight|input|deq|kv_cache|k|v)_scale|weight_scale_inv|fa_[qkv]\.scale)$")
_SLICES = 16  # of K, in the scale_bias of a layer that the server splits along K


def is_readable(tensor: Tensor) -> bool:
    """Whether its values mean something without a scheme. Packed FP4 has no NaN to find."""
    return tensor.is_floating_point() and "float4" not in str(tensor.dtype)


def check_tensor(name: str, tensor: Tensor, dtype: torch.dtype) -> Iterator[Finding]:
    """At most one finding. `dtype` is what the model is served in."""
    layer, _, part = name.rpartition(".")
    if tensor.numel() == 0:
        return
    if _SCALE.search(name):
        yield from _scale(layer, part, tensor, dtype)
    elif is_readable(tensor):
        pieces = tensor.reshape(-1).split(_PIECE)
        peak = torch.stack([piece.float().abs().amax() for piece in pieces]).amax()
        if not peak.isfinite():
            yield Finding("error", layer, f"{part} holds NaN or inf. Export the layer again.")
        elif part in ("weight", "bias") and peak.to(dtype).isinf():
            yield _overflow(layer, part, float(peak), dtype)


def _scale(layer: str, part: str, stored: Tensor, dtype: torch.dtype) -> Iterator[Finding]:
    flat = stored.reshape(-1)
    scale = e8m0_value(flat.view(torch.uint8)) if flat.dtype == torch.uint8 else scale_value(flat)
    fix = "Calibrate again on other text, or exclude the layer."
    bad = (~(scale.isfinite() & (scale > 0))).nonzero()[:, 0]
    if len(bad):
        kinds = {
            "zero": scale == 0,
            "negative": scale < 0,
            "NaN": scale.isnan(),
            "infinite": scale.isposinf(),
        }
        found = " or ".join(kind for kind, where in kinds.items() if where.any())
        first = f"[{int(bad[0])}] is {float(scale[bad[0]]):g}"
        cause = f"{part} has {len(bad)} {found} value(s); {first}."
        yield Finding("error", layer, f"{cause} {fix}", f"{found} {part}")
        return
    largest = scale.amax()
    held = largest.to(dtype)
    # The server quantizes activations by the reciprocal of their scale.
    vanishes = held.reciprocal().isinf() if part == "input_scale" else held == 0
    if held.isinf():
        yield _overflow(layer, part, float(largest), dtype)
    elif vanishes and part != "deq_scale" and flat.itemsize > 1:
        cause = f"{part} is at most {float(largest):g}, too small for {dtype_name(dtype)}."
        yield Finding("error", layer, f"{cause} {fix}", f"small {part}")


def _overflow(layer: str, part: str, peak: float, dtype: torch.dtype) -> Finding:
    cause = f"{part} reaches {peak:g}, which overflows {dtype_name(dtype)}."
    fix = "Export it again in bfloat16, or exclude the layer."
    return Finding("error", layer, f"{cause} {fix}", f"large {part}")


def check_layer(
    name: str, layer: QuantizedLinear, scale_bias: Tensor | None, placement: Placement
) -> Iterator[Finding]:
    """For a layer whose tensors have each passed `check_tensor`."""
    problems = {
        "codes": _code_range(layer),
        "quant_bias": _quant_bias(layer),
        "input_offset": _input_offset(layer),
        "block scales": _block_scales(layer, placement),
        "scale_bias": _scale_bias(layer, scale_bias, placement),
        "expert groups": _expert_groups(layer, placement),
    }
    for fault, message in problems.items():
        if message:
            yield Finding("error", name, message, fault)
    if layer.weight.zero_point is not None:
        cause = "vllm-ascend ignores this layer's weight_offset, which is not zero."
        if layer.scheme.activations == "float":
            cause = (
                "The file subtracts weight_offset, but the operator adds it, and vllm-ascend "
                "does not change its sign."
            )
        yield Finding("error", name, f"{cause} Export symmetric weights.")


def _code_range(layer: QuantizedLinear) -> str:
    if layer.weight.format is not INT4:
        return ""
    low, high = map(int, layer.weight.codes.aminmax())
    if low >= -8 and high <= 7:
        return ""
    return (
        f"Its codes span {low}..{high}, but those of {layer.scheme.tag} are int4, in the range "
        "-8..7. Correct the tag, or export it again."
    )


def _quant_bias(layer: QuantizedLinear) -> str:
    static = layer.static
    if static is None or static.quant_bias is None or static.deq_scale is None:
        return ""
    stored = static.quant_bias.double()
    bias = torch.zeros_like(stored) if layer.bias is None else layer.bias
    folded = bias.double() / scale_value(static.deq_scale)
    correction = static.input_offset.double() * layer.weight.codes.sum(1, dtype=torch.int32)
    expected = folded - correction
    # The exporter rounds bias / deq_scale to the model's dtype, and the rest to float32.
    step = 2**-10 if is_word(static.deq_scale) else 2**-7
    allowed = 1 + folded.abs() * step + correction.abs() * 2**-22
    bad = ((stored - expected).abs() > allowed).nonzero()[:, 0]
    if not len(bad):
        return ""
    at = int(bad[0])
    cause = "It does not belong to these scales and weights. Export the layer again."
    if abs(stored[at]) >= INT32.max:
        cause = "bias / deq_scale overflowed in the exporter. Export in bfloat16, or exclude it."
    return (
        f"quant_bias is wrong in {len(bad)} channel(s): [{at}] is {stored[at]:.0f}, but its "
        f"bias and offset give {expected[at]:.0f}. {cause}"
    )


def _input_offset(layer: QuantizedLinear) -> str:
    if layer.static is None or (offset := float(layer.static.input_offset)) in range(-128, 128):
        return ""
    cause = f"input_offset is {offset:g}, but it is loaded as an int8."
    return f"{cause} Calibrate again, or export symmetric."


def _block_scales(layer: QuantizedLinear, placement: Placement) -> str:
    if layer.scheme is not FP8_BLOCK or placement.model_type != "deepseek_v4":
        return ""
    if (layer.weight.scale.frexp().mantissa == 0.5).all():
        return ""
    return "vllm-ascend keeps only the exponent of each block's scale. Export powers of two."


def _scale_bias(layer: QuantizedLinear, stored: Tensor | None, placement: Placement) -> str:
    """It is 8 times the sum of the real weight, over all of K or over each slice."""
    weight, (n, k) = layer.weight, layer.shape
    if layer.scheme is not W4A8_DYNAMIC or weight.scale.shape[1] > 1:
        return ""
    if stored is None:
        is_needed = placement.kind == "routed expert"
        return "It lacks scale_bias, which the server adds. Export it again." if is_needed else ""
    if stored.shape not in ((n, 1), (n, _SLICES)) or k % stored.shape[1]:
        cause = f"scale_bias is {list(stored.shape)}, but must be [{n}, 1] or [{n}, {_SLICES}]."
        return f"{cause} Export the layer again."
    codes = weight.codes.unflatten(1, (stored.shape[1], -1))
    expected = 8 * weight.scale * codes.sum(-1, dtype=torch.int32)
    # The exporter may round each real weight, and their sum, to bfloat16.
    spread = codes.square().sum(-1, dtype=torch.int32).sqrt()
    allowed = (8 * weight.scale * spread + expected.abs()) * 2**-6
    bad = ((stored.float() - expected).abs() > allowed).any(1)
    if not bad.any():
        return ""
    cause = f"scale_bias is not 8 times the weight's sum in {int(bad.sum())} channel(s)."
    return f"{cause} Export the layer again."


def _expert_groups(layer: QuantizedLinear, placement: Placement) -> str:
    scheme, groups = layer.scheme, layer.weight.scale.shape[1]
    if placement.kind != "routed expert" or scheme.activations != "per-token" or groups == 1:
        return ""
    return (
        f"vllm-ascend loads {scheme.tag} experts with one scale for each output channel, but "
        f"this weight has {groups}. Export it per channel."
    )
