"""The ranges of a float block's activations, against which stored scales are judged."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from labkit.extras.models.layers import watching
from labkit.extras.models.running.attention import changing_cache
from labkit.extras.models.running.model import Model


@dataclass(frozen=True, eq=False)
class Ranges:
    """A layer that no token reached has none."""

    bounds: dict[str, Tensor] = field(default_factory=dict)  # each channel's peaks of x and of -x
    tokens: Counter[str] = field(default_factory=Counter)  # how many reached each layer
    outputs: dict[str, float] = field(default_factory=dict)  # the largest RMS of any window
    cached: dict[str, Tensor] = field(default_factory=dict)  # peaks [heads, size] of "k" and "v"


@contextmanager
def recording(model: Model, stage: str, with_cache: bool) -> Iterator[Ranges]:
    ranges = Ranges()

    def watch(name: str, x: Tensor, y: Tensor) -> None:
        low, high = x.reshape(-1, x.shape[-1]).aminmax(dim=0)
        _widen(ranges.bounds, name, torch.stack([high, -low]))
        ranges.tokens[name] += x.shape[:-1].numel()
        rms = float(y.norm()) / y.numel() ** 0.5
        ranges.outputs[name] = max(rms, ranges.outputs.get(name, 0))

    def watch_cache(kind: str, states: Tensor) -> Tensor:
        _widen(ranges.cached, kind, states[0].abs().amax(1))
        return states

    with (
        watching(model.layers_of(stage), watch),
        changing_cache(watch_cache if with_cache else None),
    ):
        yield ranges


def _widen(peaks: dict[str, Tensor], key: str, new: Tensor) -> None:
    peaks[key] = torch.maximum(peaks.get(key, new), new)
