"""Work out what each fused group may become, and estimate the harm of each such option."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from labkit.ascend.backends import backend
from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration
from labkit.extras.models.expert_limits import experts_fault
from labkit.extras.models.layers import shape_of
from labkit.extras.models.model import Model, weight_count, weight_share
from labkit.extras.models.plan import PreStep, export_objection
from labkit.extras.models.quantize import Setup, Target, is_weight_only
from labkit.extras.models.search import Menus, Option
from labkit.extras.models.sensitivity import KV_CACHE, estimate_sensitivity
from labkit.quant.layer_config import FLOAT_BITS, LayerCalibration, LayerConfig, quantize_layer
from labkit.quant.loaded_linear import serving_fault
from labkit.quant.server_rules import Placement
from labkit.quant.transforms import Transforms
from labkit.quant.transforms.smoothing import Smoothing

# Static W8A8 is no smaller than per-token W8A8, and clips on text that passes its calibrated range,
# which no calibration text can show.
CHOICES = (
    LayerConfig("w8a8-dynamic"),
    LayerConfig("w8a16"),
    LayerConfig("w4a8", "ssz"),
    LayerConfig("w4a8"),
    LayerConfig("mxfp8"),
    LayerConfig("mxfp4"),
)
# A menu with one option: the harm that no choice avoids, of rotating and of an int8 KV cache.
FIXED = "fixed harm"
# msModelSlim's process_scale sums W4A8's scale_bias only for these, and the server refuses others.
_W4A8_NAMES = re.compile(r"(up|gate|down|[qkvo])_proj|w[123]")
_TRIED_ROWS = 64  # contracts ask whether N is a multiple of some number up to this


@dataclass(frozen=True, eq=False)
class Start:
    """A float model to quantize: the original, or what the exporter's pre-steps made of it."""

    calibration: Calibration
    alphas: Sequence[float]  # the strengths of smoothing to try on it
    pre_steps: tuple[PreStep, ...] = ()
    kl: float = 0.0  # against the original, before anything is quantized


@dataclass(frozen=True, eq=False)
class Offer:
    """Every group's options, from one start and at one strength of smoothing."""

    start: Start
    transforms: Transforms
    menus: Menus


def offers_from(start: Start, target: Target, kv_cache: bool) -> list[Offer]:
    """Estimate every option's KL in one backward pass, and return an offer for each alpha."""
    model = start.calibration.model
    servable = servable_choices(model, target)
    used = [choice for choice in CHOICES if any(choice in own for own in servable.values())]
    smoothings = [(Smoothing(alpha),) if alpha else () for alpha in start.alphas]
    tried = [(transforms, choice) for transforms in smoothings for choice in used]
    setups = []
    for transforms, choice in tried:
        config = replace(choice, transforms=transforms)
        setups.append(Setup({name: config for name in servable if choice in servable[name]}))
    *estimates, of_cache = estimate_sensitivity(
        start.calibration, target, [*setups, Setup({}, kv_cache=kv_cache)]
    )

    fixed = Option(None, size=0, weight_only=0, kl=start.kl + of_cache.get(KV_CACHE, 0))
    menus = {transforms: {FIXED: [fixed]} for transforms in smoothings}
    for group, layers in model.architecture.scheme_groups(model.layers).items():
        for menu in menus.values():
            menu[group] = [_option(model, layers, None, kl=0)]
        for (transforms, choice), by_layer in zip(tried, estimates, strict=True):
            kl = sum(by_layer.get(name, 0) for name in layers)
            if choice in servable[layers[0]] and math.isfinite(kl):
                menus[transforms][group].append(_option(model, layers, choice, kl))
    return [Offer(start, transforms, menu) for transforms, menu in menus.items()]


def _option(model: Model, layers: Sequence[str], choice: LayerConfig | None, kl: float) -> Option:
    size = weight_count(model, layers) * (choice.bits if choice else FLOAT_BITS) / 8
    weight_only = weight_share(model, layers) if choice and is_weight_only(choice) else 0.0
    return Option(choice, size, weight_only, kl)


def servable_choices(model: Model, target: Target) -> dict[str, list[LayerConfig]]:
    """Return each layer's choices that can be exported and served. A group's are the same."""
    exported = [choice for choice in CHOICES if not export_objection(choice)]

    def serves(name: str, choice: LayerConfig) -> bool:
        layer, (n, k) = model.layers[name], shape_of(model.layers[name])
        kind = model.architecture.kind_of(name)
        if choice.recipe == "w4a8" and not _W4A8_NAMES.search(model.stored_name(name)):
            return False
        # SSZ is slow, and pays only where whole plans are in 4 bits.
        if choice.method == "ssz" and kind != "routed expert":
            return False
        # Shared experts are held to what is served beside any routed ones.
        place = Placement(
            target.backend.chip.name,
            target.dtype,
            kind=kind,
            model_type=model.model_type,
            routed_tag="W8A8_DYNAMIC",
        )
        return _serves(choice, n % _TRIED_ROWS + _TRIED_ROWS, k, layer.bias is not None, place)

    found: dict[str, list[LayerConfig]] = {}
    for layers in model.architecture.scheme_groups(model.layers).values():
        offered = [choice for choice in exported if all(serves(name, choice) for name in layers)]
        offered = [choice for choice in offered if not experts_fault(model, layers, choice, target)]
        found |= dict.fromkeys(layers, offered)
    if not any(found.values()):
        raise LabError(f"No scheme for {model.name} can be served on {target.backend.chip.name}.")
    return found


@cache
def _serves(choice: LayerConfig, n: int, k: int, has_bias: bool, placement: Placement) -> bool:
    """Try a layer of ones, since only shapes and types decide it."""
    config = replace(choice, dtype=placement.dtype)
    chip, weight = backend(placement.chip), torch.ones(n, k)
    try:
        bias = torch.zeros(n) if has_bias else None
        loaded = quantize_layer(weight, LayerCalibration.of(weight), config, chip, bias=bias)
        loaded(weight[:1])
        return not serving_fault(loaded.layer, placement)
    except LabError:
        return False
