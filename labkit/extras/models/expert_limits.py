"""Ask, before a model is quantized, whether the audit would refuse a scheme for its experts."""

from collections.abc import Sequence
from functools import cache

import torch

from labkit.ascend.backends import backend
from labkit.errors import LabError
from labkit.extras.checkpoints.expert_contracts import expert_refusal
from labkit.extras.checkpoints.experts import PROJECTIONS
from labkit.extras.models.layers import shape_of
from labkit.extras.models.model import Model
from labkit.extras.models.quantize import Target
from labkit.quant.layer_config import LayerConfig, quantize_layer
from labkit.quant.server_rules import Placement


def experts_fault(
    model: Model, layers: Sequence[str], choice: LayerConfig, target: Target
) -> str | None:
    """Say why the server's grouped calls refuse the routed experts among `layers`, if they do.

    Only shapes and types decide it, so one expert of ones is tried for each shape.
    """
    routed = (name for name in layers if model.architecture.kind_of(name) == "routed expert")
    gates = (name for name in routed if name.endswith(PROJECTIONS[0]))
    config = LayerConfig(choice.recipe, group_size=choice.group_size, dtype=target.dtype)
    place = Placement(target.backend.chip.name, target.dtype, "routed expert", model.model_type)
    activation = getattr(model.config, "hidden_activation", None)
    activation = activation or getattr(model.config, "hidden_act", "silu")
    shapes = dict.fromkeys(shape_of(model.layers[name]) for name in gates)
    return next(filter(None, (_fault(shape, config, place, activation) for shape in shapes)), None)


@cache
def _fault(
    shape: tuple[int, ...], config: LayerConfig, place: Placement, activation: str
) -> str | None:
    try:
        gate, down = (
            quantize_layer(torch.ones(size), None, config, backend(place.chip)).layer
            for size in (shape, shape[::-1])
        )
        return expert_refusal([gate, gate, down], place, {"hidden_act": activation})
    except LabError:  # it is not modelled, and the audit does not refuse it either
        return None
