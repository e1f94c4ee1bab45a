"""The settings of one matmul, a recipe's or a custom one, and where it runs."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import ContractError, NotModelledError
from labkit.explorer.context import Context
from labkit.explorer.quantizer_setting import QuantizerSetting
from labkit.explorer.study import control, quantizer_control
from labkit.quant.accumulator import Accumulator, AccumulatorType, Overflow
from labkit.quant.custom import CustomMatmul, quantizers_of, takes_methods
from labkit.quant.layer_config import LayerConfig
from labkit.quant.recipes import RECIPES
from labkit.quant.transforms import transform_words, transforms_from
from labkit.quant.weights import WeightMethod
from labkit.studies.core.custom import evaluate_plain
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control
from labkit.studies.core.layer import (
    Keep,
    LayerAccuracy,
    LayerSettings,
    Operands,
    describe_config,
    evaluate,
    gptq_cost,
    method_control,
    method_words,
    operands,
)

INPUTS = (*TENSORS, "calibration", "bias", "weight_peak", "x_peak")
_QUICK_ROUNDINGS = 2**28  # of running totals, which take about two seconds
_CUSTOM = {"recipe": ["custom"]}
_STATIC = {"recipe": [name for name, recipe in RECIPES.items() if recipe.scheme.is_static]}
_GROUPED = {"recipe": [name for name, recipe in RECIPES.items() if recipe.grouped]}
_TILED = _CUSTOM | {"accumulator": ["float32", "float16", "bfloat16", "int"]}
_INTEGER_SUMS = _CUSTOM | {"accumulator": ["int"]}
# Any of these makes the recipe custom. Under another recipe, they have these values.
_NOT_CUSTOM = {"x_quantizer": None, "weight_quantizer": None, "accumulator": "exact"}


class MatmulSettings(LayerSettings):
    dtype: Literal["auto", "own", "float16", "bfloat16"] = control(  # type: ignore[assignment]
        "auto", "Dtype",
        "Of the output, and of x on a chip. own is the data's 16-bit type, or bfloat16; auto is "
        "the same, but leaves a custom matmul's output uncast",
    )  # fmt: skip
    recipe: Literal[(*RECIPES, "custom")] = control(  # type: ignore[valid-type]
        "w8a8-static", "Recipe", "The chain of operators; custom starts from the one on screen"
    )
    x_quantizer: QuantizerSetting = quantizer_control("x", "How x is quantized", when=_CUSTOM)
    weight_quantizer: QuantizerSetting = quantizer_control(
        "Weight", "How the weight is quantized", when=_CUSTOM, operand="weight"
    )
    accumulator: AccumulatorType = control(
        "exact", "Accumulator",
        "The type that holds the running total; where operators run, exact is the chip's own",
        when=_CUSTOM,
    )  # fmt: skip
    accumulator_bits: int = control(
        32, "Accumulator bits", "Of the integer that holds the running total",
        between=(8, 32), when=_INTEGER_SUMS, axis="Accumulator (bits)",
    )  # fmt: skip
    overflow: Overflow = control(
        "wrap", "Overflow", "A total that does not fit wraps round, or stays at the limit",
        when=_INTEGER_SUMS,
    )  # fmt: skip
    k_tile: int = control(
        16, "K tile", "Products that are summed exactly, before the running total is rounded",
        between=(1, 2**16), log=True, when=_TILED, axis="Tile of K (products)",
    )  # fmt: skip
    clip: float = control(
        1.0, "Clip", "The share of the calibrated range that the static scale covers",
        between=(0.01, 1), step=0.01, when=_STATIC, axis="Clip (share of the range kept)",
    )  # fmt: skip
    asymmetric: bool = control(False, "Asymmetric", "Give x a zero point", when=_STATIC)
    group_size: Literal[32, 64, 128, 256] = control(
        128, "Group size", "Weights that share a scale", when=_GROUPED, axis="Group size (values)"
    )
    method: WeightMethod = method_control()
    chip: ChipChoice = chip_control()

    @property
    def takes_methods(self) -> bool:
        """Say whether `method` has an effect."""
        if self.recipe == "custom":
            return takes_methods(self.weight_quantizer)
        return RECIPES[self.recipe].takes_methods

    def relevant(self, input_count: int) -> dict[str, Any]:
        found = super().relevant(input_count)
        return {name: on for name, on in found.items() if name != "method" or self.takes_methods}

    def changed(self, changes: Mapping[str, Any]) -> Any:
        """Return a checked copy, in which a quantizer or an accumulator makes the recipe custom.

        Alone, they start from operands that stay as they are. Beside a recipe they start from
        that, and custom without them starts from the present recipe.
        """
        if width := re.fullmatch(r"(?:torch\.)?int(\d+)", str(changes.get("accumulator"))):
            changes = {**changes, "accumulator": "int", "accumulator_bits": width[1]}
        after = super().changed(changes)
        given = {name.partition(".")[0] for name in changes} & set(_NOT_CUSTOM)
        if after.recipe == "custom":
            is_picked = self.recipe != "custom" and not given and after.dtype != "own"
            return after._customized(self.recipe) if is_picked else after
        if given and "recipe" not in changes:
            return after.model_copy(update={"recipe": "custom"})
        new = {name for name in given if getattr(after, name) != _NOT_CUSTOM[name]}
        if new:
            own = {name: value for name, value in changes.items() if name.partition(".")[0] in new}
            return after._customized(after.recipe).changed(own)
        dtype = "auto" if after.dtype == "own" else after.dtype
        return after.model_copy(update=_NOT_CUSTOM | {"dtype": dtype})

    def _customized(self, recipe: str) -> Any:
        """Return the custom settings that give the same numbers as this recipe."""
        options = self.model_dump(include={"asymmetric", "group_size", "clip"})
        x, weight = quantizers_of(LayerConfig(recipe, **options))
        dtype = "own" if self.dtype == "auto" else self.dtype
        start = {"recipe": "custom", "x_quantizer": x, "weight_quantizer": weight, "dtype": dtype}
        return self.model_copy(update=_NOT_CUSTOM | start)


@dataclass(frozen=True, eq=False)
class MatmulRun:
    """A matmul's accuracy, and how it was run."""

    found: LayerAccuracy
    config: LayerConfig | None  # of the recipe whose operators ran it; None for plain arithmetic
    dtype: torch.dtype | None  # of the output, if it was cast
    accumulator: Accumulator
    description: str  # the dtype and the transforms, for a title
    origin: str
    note: str = ""  # a sentence on where it could not run
    refusal: str = ""

    @property
    def home_chip(self) -> str:
        return "A2" if self.config is None else self.config.definition.scheme.home_chip


def cost(context: Context, settings: MatmulSettings) -> str | None:
    """Say what a run costs, if it is too slow for a slider."""
    if settings.accumulator != "exact":
        data = operands(context, settings)
        tiles = math.ceil(data.x.shape[1] / settings.k_tile)
        roundings = tiles * len(data.x) * len(data.weight)
        if roundings > _QUICK_ROUNDINGS:
            return f"Tiles of {settings.k_tile} round the running totals {roundings:,} times."
    return gptq_cost(context, settings, fits=int(settings.takes_methods))


def run_layer(context: Context, settings: MatmulSettings, *, keep: Keep = False) -> MatmulRun:
    """Run the matmul through a chip's operators, or a custom one that none takes in float64.

    With `keep`, the totals of what it found hold the tensors too.
    """
    data = operands(context, settings)
    if keep:
        data = data.unsampled
    if settings.recipe != "custom":
        config = data.config(settings, RECIPES[settings.recipe], context.backend(settings.chip))
        return _run_recipe(context, data, settings, config, keep)
    matmul = custom_matmul(context, data, settings)
    matmul.check(data.x.shape[1])
    like = replace(matmul, dtype=matmul.dtype or torch.bfloat16).as_recipe()
    reason = "No chip's operators quantize and sum in this way."
    try:
        if like and matmul.dtype:
            config = replace(like, transforms=transforms_from(dict(settings)))
            ran = _run_recipe(context, data, settings, config, keep)
            return replace(ran, origin=f"{ran.origin}; run by the operators of {like.recipe}")
        if like:
            reason = f"With a dtype for the output, it would run by the operators of {like.recipe}."
        # The one output that an operator leaves uncast is the int32 sum of int8 codes.
        if like and like.recipe in ("w8a8-dynamic", "w8a8-static") and not like.asymmetric:
            backend = context.backend(settings.chip)
            on_chip = replace(matmul, accumulator=Accumulator("int"), backend=backend)
            origin = f"{backend.label}; npu_quant_matmul sums codes that the CPU makes and scales"
            return _run_custom(context, data, settings, on_chip, origin, keep)
    except (ContractError, NotModelledError) as error:
        reason = f"The chip's operators refuse it: {error}"
    origin = "modelled on the CPU in plain arithmetic, with no chip's operators"
    ran = _run_custom(context, data, settings, matmul, origin, keep)
    return replace(ran, note=reason, refusal="" if settings.chip == "auto" else reason)


def custom_matmul(context: Context, data: Operands, settings: MatmulSettings) -> CustomMatmul:
    """Gather the settings of the recipe custom into one record."""
    sums = settings.accumulator, settings.k_tile, settings.accumulator_bits, settings.overflow
    dtype = data.dtype(settings, context.backend(settings.chip))
    return CustomMatmul(
        settings.x_quantizer,
        settings.weight_quantizer,
        Accumulator(*sums),
        dtype=None if settings.dtype == "auto" else dtype,
        method=settings.method if settings.takes_methods else "min-max",
    )


def layer_stages(context: Context, settings: MatmulSettings) -> dict[str, Tensor]:
    """Return the tensors of the whole matmul.

    "exact", "output", "error", "accumulator" and "scaled" (before the cast) are [M, N]. "x_seen"
    and "weight_seen" are the values that it multiplies. Where an operand has codes, those values
    are ("x_codes" - any "x_zero_point") * "x_scale", which broadcast; the weight's likewise.
    """
    return run_layer(context.for_whole(), settings, keep=True).found.totals.tensors


def _run_custom(
    context: Context,
    data: Operands,
    settings: MatmulSettings,
    matmul: CustomMatmul,
    origin: str,
    keep: Keep,
) -> MatmulRun:
    transforms = transforms_from(dict(settings))
    output = f"output in {dtype_name(matmul.dtype)}" if matmul.dtype else "output not cast"
    return MatmulRun(
        evaluate_plain(context, data, matmul, transforms, keep=keep),
        config=None,
        dtype=matmul.dtype,
        accumulator=matmul.accumulator,
        description=", ".join([output, *transform_words(transforms)]),
        origin=origin + method_words(matmul.method, data),
    )


def _run_recipe(
    context: Context, data: Operands, settings: MatmulSettings, config: LayerConfig, keep: Keep
) -> MatmulRun:
    """Run a recipe on the chip. If none was named, a model takes over what the NPU refuses."""

    def run_on(backend: Backend, host_refusal: str = "") -> MatmulRun:
        own = replace(config, dtype=data.dtype(settings, backend))
        found = evaluate(context, data, own, backend, keep=keep)
        origin = backend.label + method_words(own.method, data)
        if backend.measured:
            origin += "; the budget's inner steps are modelled"
        accumulator = Accumulator("float32" if found.totals.sums_are_float else "int")
        refusal = host_refusal or found.unservable
        return MatmulRun(
            found, own, own.dtype, accumulator, describe_config(own), origin, host_refusal, refusal
        )

    home = config.definition.scheme.home_chip
    chosen = context.backend(settings.chip, home)
    try:
        return run_on(chosen)
    except ContractError as error:
        if settings.chip != "auto" or chosen.chip.family == home:
            raise
        return run_on(context.backend(home), f"This host's NPU refuses the recipe: {error}")
