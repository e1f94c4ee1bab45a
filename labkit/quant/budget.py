"""The error budget: a layer's output error as terms that add up to it exactly.

Each term is the difference between two float64 products that differ in one thing, so the sum
telescopes from the reference to the chip's output.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from labkit.ascend.formats.scales import scale_value
from labkit.ascend.operator import Stages
from labkit.quant.loaded_linear import LoadedLinear
from labkit.quant.recipes import rounding_range
from labkit.quant.weights import Weight
from labkit.torch_defaults import standard_defaults


@dataclass(frozen=True, eq=False)
class Budget:
    """An error, and the terms that add up to it. All are float64."""

    reference: Tensor  # [M, N]
    error: Tensor  # [M, N] output minus reference
    terms: dict[str, Tensor]  # each [M, N]


def clipping_limits(stored: Weight) -> tuple[Tensor, Tensor]:
    """Return the real values below and above which it clips. They broadcast to its codes."""
    zero_point = 0 if stored.zero_point is None else stored.zero_point
    low, high = ((limit - zero_point) * stored.scale for limit in rounding_range(stored.format))
    return stored.spread(low), stored.spread(high)


def weight_clipping(weight: Tensor, stored: Weight, stored_values: Tensor) -> Tensor | None:
    """Return the error [N, K] of the weights that lay beyond their grid, if any did."""
    low, high = clipping_limits(stored)
    clipped = (weight < low) | (weight > high)
    return (stored_values - weight).mul_(clipped) if clipped.any() else None


def error_budget(
    reference: Tensor,
    x: Tensor,
    weight: Tensor,
    stored_weight: Tensor,
    trace: Stages,
    weight_clipped: Tensor | None = None,
    *,
    rounded_both: Tensor | None = None,
    sum_term: str = "scale truncation",
) -> Budget:
    """Split the way from reference = x @ weight.T to the traced output of a layer without a bias.

    All is float64. x and the weight are those after any smoothing or rotation. The whole error of
    a value that was clipped counts as clipping; `weight_clipped` is that of the weight.
    `rounded_both` is the exact product of the quantized operands, if the caller has it, and
    `sum_term` names the step from there to the trace's "scaled".
    """
    clipped = reference
    if "x_low" in trace:
        beyond = (x < trace["x_low"]) | (x > trace["x_high"])
        if len(columns := beyond.any(0).nonzero()[:, 0]):
            excess = (trace["x_seen"][:, columns] - x[:, columns]).mul_(beyond[:, columns])
            clipped = reference + excess @ weight[:, columns].T
    clipped_both = rounded_x = trace["x_seen"] @ weight.T
    if weight_clipped is not None:
        clipped_both = rounded_x + trace["x_seen"] @ weight_clipped.T
    if rounded_both is None:
        rounded_both = trace["x_seen"] @ stored_weight.T
    scaled, y = trace["scaled"].double(), trace["y"].double()
    terms = {
        "activation rounding": rounded_x - clipped,
        "activation clipping": clipped - reference,
        "weight rounding": rounded_both - clipped_both,
        "weight clipping": clipped_both - rounded_x,
        sum_term: scaled - rounded_both,
        "output cast": y - scaled,
    }
    return Budget(reference, y - reference, terms)


@standard_defaults()
def serving_budget(loaded: LoadedLinear, x: Tensor) -> Budget:
    """Split the way from what the exporter meant to what `loaded` gives for x [M, K].

    Its terms are named for what serving changes.
    """
    layer, rows = loaded.layer, x.to(loaded.dtype)
    trace = loaded.trace(rows)
    is_static, is_weight_only = "x_zero_point" in trace, layer.scheme.activations == "float"
    meant_x, meant_weight = layer.meant_activations(rows), layer.meant_weight()
    served_weight, zero_point = meant_weight, layer.weight.zero_point
    if zero_point is not None:
        # The weight-only operator adds the offset that the file subtracts; the others drop it.
        served_zero = -zero_point if is_weight_only else None
        served_weight = replace(layer.weight, zero_point=served_zero).values()
    meant_bias = served_bias = _or_zero(layer.meant_bias())
    if is_static and layer.static is not None:
        served_bias = _or_zero(layer.folded_bias(), meant_bias)
        if layer.static.quant_bias is not None and layer.static.deq_scale is not None:
            # A quant_bias near the end of int32 makes the sum wrap round.
            added = trace["biased"].double() - trace["accumulator"].double()
            wrapped = added - layer.static.quant_bias
            served_bias = served_bias + wrapped * scale_value(layer.static.deq_scale)
        # The matmul reads the codes by the exporter's scale, whatever reciprocal made them.
        codes = trace["x_codes"].double()
        trace["x_seen"] = (codes - layer.static.input_offset) * layer.static.input_scale
    unbiased = {name: trace[name].double() - served_bias for name in ("scaled", "y")}
    product = meant_x @ meant_weight.T
    found = error_budget(
        product, meant_x, meant_weight, served_weight, unbiased | {"x_seen": trace["x_seen"]}
    )
    scale_term = "16-bit weights" if is_weight_only else "scale width"
    if is_static and loaded.dtype == torch.float16:
        scale_term = "19-bit scale"
    names = {
        "activation rounding": "16-bit reciprocal" if is_static else "activation codes",
        "weight rounding": "offset's sign" if is_weight_only else "unused offset",
        "scale truncation": scale_term,
        "output cast": "output cast",
    }
    terms = {name: found.terms[term] for term, name in names.items()}
    bias_error = (served_bias - meant_bias).expand_as(product)
    if is_static:
        terms["quant_bias"] = bias_error
    return Budget(product + meant_bias, found.error + bias_error, terms)


def _or_zero(bias: Tensor | None, default: Tensor | None = None) -> Tensor:
    if bias is not None:
        return bias
    return torch.zeros(1, dtype=torch.float64) if default is None else default
