"""A recipe, and the callable layer that it prepares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.data.tensors import as_tensor
from labkit.errors import ContractError, LabError
from labkit.formats.records import dtype_name
from labkit.ops.core.operator import Stages
from labkit.quant.transform import Stats, Transform, channel_stats, smoothing_factors
from labkit.quant.weights import Weight

# forward(x [M, K] in the layer's dtype, trace) gives "y". With trace it also gives the matmul's
# TRACED stages and "x_seen", the float64 values that the matmul takes x for. A recipe that can
# clip adds "x_low" and "x_high", the limits past which it does.
Forward = Callable[[Tensor, bool], Stages]
TRACED = ("accumulator", "biased", "scaled")


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype  # the model's 16-bit type
    clip: float = 1.0  # the share of the calibrated range that a static scale covers
    asymmetric: bool = False  # static activations get a zero point
    group_size: int = 128

    def __post_init__(self) -> None:
        if self.dtype not in (torch.float16, torch.bfloat16):
            raise LabError(f"dtype is {dtype_name(self.dtype)}, but must be float16 or bfloat16.")
        if self.group_size <= 0:
            raise LabError(f"group_size is {self.group_size}, but must be a multiple of 32.")


@dataclass(frozen=True, eq=False)
class Layer:
    weight: Weight
    forward: Forward
    backend: Backend
    dtype: torch.dtype
    transform: Transform

    def __post_init__(self) -> None:
        if self.dtype not in self.backend.chip.floats:
            raise ContractError(f"{self.backend.chip.name} has no bfloat16. Use float16.")

    def __repr__(self) -> str:
        return f"<layer {list(self.weight.codes.shape)}, {self.backend.label}>"

    def __call__(self, x: Tensor) -> Tensor:
        x = x if isinstance(x, Tensor) else as_tensor(x, "x")
        y = self.run(x)["y"].reshape(*x.shape[:-1], -1)
        return y.to(x.device, x.dtype if x.is_floating_point() else self.dtype)

    def run(self, x: Tensor, *, trace: bool = False) -> Stages:
        depth = self.weight.codes.shape[1]
        if x.shape[-1:] != (depth,) or x.numel() == 0:
            raise LabError(f"x has shape {list(x.shape)}, but the layer takes [..., {depth}].")
        rows = x.detach().reshape(-1, depth)
        if self.transform.factors is not None or self.transform.rotate:
            rows = self.transform.activations(rows)
        return self.forward(rows.to(self.dtype), trace)


@dataclass(frozen=True)
class Recipe:
    name: str
    store: Callable[[Tensor, Backend, Options], Weight]  # what the exporter does
    bind: Callable[[Weight, Tensor | None, Stats | None, Backend, Options], Forward]  # the server
    home_chip: str = "A2"  # modelled when no chip is named
    is_static: bool = False  # its activation scale comes from calibration

    def check_chip(self, backend: Backend) -> None:
        if self.home_chip == "950" != backend.chip.name:
            raise ContractError(f"{backend.chip.name} has no operators for {self.name}. Use 950.")

    def prepare(
        self,
        weight: Tensor,
        stats: Stats | None,
        backend: Backend,
        options: Options,
        transform: Transform,
        bias: Tensor | None = None,
    ) -> Layer:
        """`stats` describe the activations after the transform."""
        self.check_chip(backend)
        stored = self.store(transform.weight(weight).float(), backend, options)
        forward = self.bind(stored, bias, stats, backend, options)
        return Layer(stored, forward, backend, options.dtype, transform)


def choose_transform(stats: Stats | None, weight: Tensor, smooth: float, rotate: bool) -> Transform:
    if not 0 <= smooth <= 1:
        raise LabError(f"smooth is {smooth}, but must lie in 0..1.")
    if not smooth or stats is None:
        return Transform(None, rotate)
    return Transform(smoothing_factors(stats.peak, channel_stats(weight).peak, smooth), rotate)


def default_dtype(own: torch.dtype, backend: Backend) -> torch.dtype:
    return own if own in backend.chip.floats else backend.chip.floats[-1]
