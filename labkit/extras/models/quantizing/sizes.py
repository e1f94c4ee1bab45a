"""How much of a model a set of choices quantizes, and how large the result is."""

from collections.abc import Iterable, Mapping

from labkit.extras.models.plans.plan import FLOAT_BITS, Choice
from labkit.extras.models.running.model import Model


def weight_count(model: Model, layers: Iterable[str]) -> int:
    return sum(model.layers[name].weight.numel() for name in layers)


def weight_share(model: Model, layers: Iterable[str]) -> float:
    return weight_count(model, layers) / model.linear_weights


def size_bytes(model: Model, choices: Mapping[str, Choice]) -> int:
    """Of the whole model, with all else in 16 bits."""
    saved = sum(weight_count(model, [n]) * (FLOAT_BITS - c.bits) for n, c in choices.items())
    return round((model.parameter_count * FLOAT_BITS - saved) / 8)
