"""What each fused group may be given: only what msModelSlim exports and the server serves."""

from functools import cache

import torch

from labkit.ascend.backends import backend
from labkit.errors import LabError
from labkit.extras.checkpoints.fusion import scheme_groups
from labkit.extras.models.layers import shape_of
from labkit.extras.models.plans.exportable import export_objection
from labkit.extras.models.plans.plan import Choice
from labkit.extras.models.quantizing.quantizer import Target
from labkit.extras.models.running.model import Model
from labkit.quant.loaded_linear import run_anyway, serving_fault
from labkit.quant.recipes import recipe_named
from labkit.quant.server_rules import Placement, kind_of
from labkit.quant.transform import channel_stats

# The fastest first: w8a16 multiplies in 16 bits. Static W8A8 is no smaller than per-token W8A8, and
# clips on text that passes its calibrated range, which no calibration text can show.
CHOICES = (
    Choice("w8a8-dynamic"),
    Choice("w8a16"),
    Choice("w4a8", "ssz"),
    Choice("w4a8"),
    Choice("mxfp8"),
    Choice("mxfp4"),
)
_TRIED_ROWS = 64  # contracts ask whether N is a multiple of some number up to this


def candidates(model: Model, target: Target) -> dict[str, list[Choice]]:
    """By layer. The layers of a group have the same."""
    exported = [choice for choice in CHOICES if not export_objection(choice)]

    def serves(name: str, choice: Choice) -> bool:
        layer, (n, k) = model.layers[name], shape_of(model.layers[name])
        # Shared experts are held to what is served beside any routed ones.
        place = Placement(
            target.backend.chip.name, target.dtype, kind_of(name), model.model_type, "W8A8_DYNAMIC"
        )
        return _serves(choice, n % _TRIED_ROWS + _TRIED_ROWS, k, layer.bias is not None, place)

    found: dict[str, list[Choice]] = {}
    for layers in scheme_groups(model.layers, model.model_type).values():
        offered = [choice for choice in exported if all(serves(name, choice) for name in layers)]
        found |= dict.fromkeys(layers, offered)
    return found


@cache
def _serves(choice: Choice, n: int, k: int, has_bias: bool, placement: Placement) -> bool:
    """Try a layer of ones, since only shapes and types decide it."""
    recipe, options = recipe_named(choice.recipe), choice.options(placement.dtype)
    chip, weight = backend(placement.chip), torch.ones(n, k)
    try:
        bias = torch.zeros(n) if has_bias else None
        stored = recipe.quantize(weight, chip, options)
        layer = recipe.layer(stored, bias, channel_stats(weight), options)
        run_anyway(layer, chip, placement.dtype)(weight[:1])
        return not serving_fault(layer, placement)
    except LabError:
        return False
