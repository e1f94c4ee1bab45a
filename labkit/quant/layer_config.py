"""How one layer is to be quantized, and the one function that does it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, get_args

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.formats.scales import MX_GROUP
from labkit.errors import LabError
from labkit.quant.loaded_linear import LoadedLinear, check_formats, run_anyway
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales, fold_bias
from labkit.quant.recipes import Recipe, default_dtype, recipe_named
from labkit.quant.scales import static_scale
from labkit.quant.transforms import Transforms, fit_transforms
from labkit.quant.transforms.base import (
    UNCHANGED,
    FittedTransform,
    Stats,
    channel_stats,
)
from labkit.quant.weights import (
    Weight,
    WeightMethod,
    hessian_of,
    in_pieces,
    map_pieces,
    needs_hessian,
    quantize_weight,
    unquantized,
)

Cache = Callable[[str, Hashable, Callable[[], Any]], Any]  # (slot, key, make) gives make()'s value
FLOAT_BITS = 16


@dataclass(frozen=True)
class LayerConfig:
    """Everything that decides how a layer is quantized, but for its data and the chip."""

    recipe: str = "w8a8-dynamic"
    method: WeightMethod = "min-max"
    asymmetric: bool = False  # static activations get a zero point
    group_size: int = 128  # for a recipe whose weight has groups of a free size
    clip: float = 1.0  # the share of the calibrated range that a static scale covers
    dtype: torch.dtype | None = None  # the 16-bit type to run in; see `default_dtype` for None
    transforms: Transforms = ()

    def __post_init__(self) -> None:
        recipe_named(self.recipe)
        if self.dtype not in (None, torch.float16, torch.bfloat16):
            raise LabError(f"dtype is {dtype_name(self.dtype)}, but must be float16 or bfloat16.")
        if self.group_size <= 0:
            raise LabError(f"group_size is {self.group_size}, but must be a multiple of 32.")
        if self.method not in get_args(WeightMethod):
            choices = ", ".join(get_args(WeightMethod))
            raise LabError(f"method is {self.method!r}. Choose from {choices}.")

    @property
    def definition(self) -> Recipe:
        """Return the recipe that `recipe` names."""
        return recipe_named(self.recipe)

    @property
    def has_zero_point(self) -> bool:
        """Say whether `asymmetric` is on, and has an effect."""
        return self.asymmetric and self.definition.scheme.is_static

    @property
    def needs_calibration(self) -> bool:
        """Say whether the layer cannot be made without some of its activations."""
        fitted = any(transform.needs_peaks for transform in self.transforms)
        return fitted or self.definition.scheme.is_static or needs_hessian(self.method)

    @property
    def label(self) -> str:
        """Name the recipe, and the method unless it is min-max."""
        return self.recipe if self.method == "min-max" else f"{self.recipe}, {self.method}"

    @property
    def bits(self) -> float:
        """Count the bits for each weight, less what a layer stores once for each channel."""
        recipe = self.definition
        bits = recipe.scheme.weight_format.bits
        if recipe.scheme.is_mx:
            return bits + 8 / MX_GROUP
        return bits + FLOAT_BITS / self.group_size if recipe.grouped else bits


@dataclass(frozen=True, eq=False)
class LayerCalibration:
    """What is known of a layer's activations, before any transform."""

    stats: Stats
    rows: Callable[[], Tensor]  # [..., K]; asked for only where `stats` will not do
    gptq_rows: Tensor | None = None  # if GPTQ is to see only some of them

    @staticmethod
    def of(x: Tensor) -> "LayerCalibration":
        """Make the calibration that activations [..., K] give."""
        return LayerCalibration(channel_stats(x), lambda: x)

    def stats_after(self, transform: FittedTransform) -> Stats:
        """Return the extremes of each channel as the quantizer gets it."""
        if transform.stats is not None:
            return transform.stats(self.stats)
        rows, found = self.rows(), None
        for piece in in_pieces(rows.reshape(-1, rows.shape[-1])):
            found = channel_stats(transform.activations(piece), found)
        assert found is not None
        return found

    def hessian_after(self, transform: FittedTransform) -> Tensor:
        """Return the float32 Hessian [K, K] of the transformed rows."""
        rows = self.rows() if self.gptq_rows is None else self.gptq_rows
        return hessian_of(transform.activations(rows))


def quantize_layer(
    weight: Tensor,
    calibration: LayerCalibration | None,
    config: LayerConfig,
    backend: Backend,
    *,
    bias: Tensor | None = None,
    transform: FittedTransform | None = None,
    cached: Cache = lambda slot, key, make: make(),
) -> LoadedLinear:
    """Transform and quantize weight [N, K], fix any static scale, and load the layer.

    `transform` is `config.transforms` as `fit_transforms` gives them, for a caller that fits them
    to more than this weight. `cached` lets a caller keep the slow steps for the same data.
    """
    recipe, dtype = config.definition, config.dtype or default_dtype(weight.dtype, backend)
    if transform is None:
        transform = _fit_to_layer(config.transforms, weight, calibration)
    if calibration is None and (recipe.scheme.is_static or needs_hessian(config.method)):
        raise LabError(f"{config.label} needs calibration=, some activations [..., K].")
    check_formats(recipe.scheme, backend)
    if config.method != "min-max" and not recipe.takes_methods:
        raise LabError(f"{config.method} needs integer weights. Use min-max for {recipe.name}.")

    def store() -> Weight:
        hessian = None
        if calibration and needs_hessian(config.method):
            hessian = calibration.hessian_after(transform)
        quantizer = recipe.weight_quantizer_in(dtype, config.group_size)
        transformed = weight.detach()
        if transform is not UNCHANGED:
            transformed = map_pieces(lambda rows: transform.weight(rows).float(), transformed)
        if quantizer is None:
            return unquantized(transformed, dtype)
        return quantize_weight(transformed, quantizer, method=config.method, hessian=hessian)

    stored = cached("weight", (replace(config, clip=1.0, asymmetric=False), backend.label), store)
    layer = QuantizedLinear(recipe.scheme, stored, bias)
    if calibration and recipe.scheme.is_static:
        stats = cached("stats", config.transforms, lambda: calibration.stats_after(transform))
        layer = static_layer(stored, bias, stats, replace(config, dtype=dtype))
    return replace(run_anyway(layer, backend, dtype), transform=transform)


def static_layer(
    weight: Weight, bias: Tensor | None, stats: Stats, config: LayerConfig
) -> QuantizedLinear:
    """Fix the scale of activations whose extremes are `stats`, and fold the bias into int32."""
    assert config.dtype is not None
    scale, offset = static_scale(stats, config.dtype, config.clip, config.asymmetric)
    deq_scale = scale * weight.scale[:, 0]
    quant_bias = fold_bias(weight.codes, offset, deq_scale, bias)
    if config.dtype == torch.float16:  # as msModelSlim stores it for the fixpipe
        deq_scale = deq_scale.view(torch.int32).long()
    static = StaticScales(scale, offset, deq_scale, quant_bias)
    return QuantizedLinear(config.definition.scheme, weight, bias, static)


def _fit_to_layer(
    transforms: Transforms, weight: Tensor, calibration: LayerCalibration | None
) -> FittedTransform:
    needy = [transform.noun for transform in transforms if transform.needs_peaks]
    if not needy:
        return fit_transforms(transforms, None, None)
    if calibration is None:
        raise LabError(f"{needy[0].capitalize()} needs calibration=, some activations [..., K].")
    return fit_transforms(transforms, calibration.stats.peak, channel_stats(weight).peak)
