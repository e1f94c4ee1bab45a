"""Find the smallest plan that meets a target. `tune`'s steps follow it, in the order it takes them.

It cuts the texts into windows, calibrates, estimates each option's KL for each fused group,
searches those for a ladder of plans, measures each plan in a full pass, and chooses one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import backend, choose_backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.models.calibration import Calibration, calibrated
from labkit.extras.models.layers import shape_of
from labkit.extras.models.loading import open_model
from labkit.extras.models.measure import PlanTrial, measure, trial_notes
from labkit.extras.models.model import Model, weight_count, weight_share
from labkit.extras.models.plan import Plan, Step, export_objection
from labkit.extras.models.quantize import Setup, Target, size_bytes
from labkit.extras.models.sensitivity import KV_CACHE, estimate_sensitivity
from labkit.extras.models.texts import (
    CALIBRATION_TOKENS,
    Text,
    check_sizes,
    count_tokens,
    files_among,
    spread_windows,
    texts_of,
    unseen,
    window_for,
    windows,
)
from labkit.extras.models.tune_result import Tuned, TunedPoint
from labkit.quant.layer_config import FLOAT_BITS, LayerCalibration, LayerConfig, quantize_layer
from labkit.quant.loaded_linear import serving_fault
from labkit.quant.recipes import default_dtype
from labkit.quant.server_rules import Placement
from labkit.quant.transforms import Transforms
from labkit.quant.transforms.smoothing import Smoothing
from labkit.torch_defaults import standard_defaults

# The fastest first: w8a16 multiplies in 16 bits. Static W8A8 is no smaller than per-token W8A8, and
# clips on text that passes its calibrated range, which no calibration text can show.
CHOICES = (
    LayerConfig("w8a8-dynamic"),
    LayerConfig("w8a16"),
    LayerConfig("w4a8", "ssz"),
    LayerConfig("w4a8"),
    LayerConfig("mxfp8"),
    LayerConfig("mxfp4"),
)
_TRIED_ROWS = 64  # contracts ask whether N is a multiple of some number up to this
ALPHAS = (0.0, 0.5, 0.75)
# The part of the target that a plan may use on the calibration text. New text is often harder.
MARGIN = 2 / 3
_BUDGETS = (1, 0.8, 0.6, 0.3)  # as fractions of that, since a full pass may exceed the estimate
_STEPS = (1, 1 / 4, 1 / 16)  # and as fractions of the smallest plan's harm, for the curve


@dataclass(frozen=True)
class Option:
    """One way to treat a fused group, with what it costs and its estimated KL."""

    choice: LayerConfig | None  # None is float
    size: float  # bytes
    slowness: float  # tells apart options of one size
    kl: float


Menus = Mapping[str, Sequence[Option]]  # by group


@dataclass(frozen=True, eq=False)
class _Selection:
    """An option for every group, at one strength of smoothing."""

    smooth: float
    options: dict[str, Option]  # by group
    kl: float

    @property
    def size(self) -> float:
        return sum(option.size for option in self.options.values())

    @property
    def slowness(self) -> float:
        return sum(option.slowness for option in self.options.values())


@standard_defaults()
def tune(
    model: Any,
    text: Text = None,
    *,
    max_kl: float,
    calibration: Text = None,
    tokens: int = 4096,
    calibration_tokens: int = CALIBRATION_TOKENS,
    window: int | None = None,
    kv_cache: bool = False,
    chip: str | None = None,
    tokenizer: Any = None,
) -> Tuned:
    """Find the plan with the fewest bytes whose KL is at most `max_kl`, or else the nearest.

    It is chosen on `calibration` alone, and its KL is of `text`. Both are given as to `survey`.
    `kv_cache` holds the KV cache in int8, and counts its harm. `.save("plan.yaml")` writes the
    result for msModelSlim.
    """
    if not (isinstance(max_kl, int | float) and 0 < max_kl < math.inf):
        raise LabError(f"max_kl is {max_kl!r}, but must be a number above 0, such as 0.02.")
    check_sizes(window, tokens, calibration_tokens)
    backend = choose_backend(chip, "A2")
    judged_texts = texts_of(text, "evaluation")
    calibration_texts = texts_of(calibration, "calibration")
    opened = open_model(model, tokenizer)
    if kv_cache and (backend.chip.family == "310P" or not opened.architecture.adapter.caches):
        raise LabError(
            f"An int8 KV cache of {opened.model_type} cannot be exported and served on "
            f"{backend.chip.name}. Turn kv_cache off."
        )

    window = window_for(opened, window, tokens)
    samples = _samples(opened, calibration_texts, calibration_tokens, window)
    seen = windows(opened, samples, 2 * calibration_tokens, opened.max_window, "calibration")
    judged, overlap = _held_out(opened, judged_texts, seen, tokens, window)
    target = Target(backend, default_dtype(opened.dtype, backend))

    with calibrated(opened, seen, kv_cache) as observed:
        menus = _menus(observed, target, kv_cache)
        ladder = _ladder(menus, MARGIN * max_kl)
        plans = [_plan(opened, target, each, kv_cache) for each in ladder]
        setups = [_setup(opened, plan) for plan in plans]
        # Each plan runs on both texts: its check decides the choice, and its trial is reported.
        checks = [PlanTrial(setup, range(len(seen))) for setup in setups]
        trials = [PlanTrial(setup, range(len(seen), len(seen) + len(judged))) for setup in setups]
        measure(observed, target, seen + judged, checks + trials)
    chosen = _choose(ladder, [check.score.kl for check in checks], MARGIN * max_kl)
    points = [_point(opened, *parts) for parts in zip(ladder, plans, checks, trials, strict=True)]
    notes = [*overlap, *_limits(opened), *trial_notes(observed, target, trials[chosen])]
    tuned = Tuned(
        model=opened.source or opened.name,
        source=opened.source,
        origin=backend.label,
        dtype=dtype_name(target.dtype),
        max_kl=max_kl,
        tokens=count_tokens(judged),
        calibration=samples,
        bundled=calibration is None,
        float_perplexity=trials[0].score.perplexity["float"],
        float_bytes=size_bytes(opened, {}),
        points=points,
        chosen=chosen,
        notes=notes,
    )
    tuned._model, tuned._sources = opened, files_among(text, calibration)
    return tuned


def _samples(model: Model, texts: Sequence[str], tokens: int, window: int) -> tuple[str, ...]:
    """Return the calibration windows as strings, which is how the exporter is given them."""
    cut = spread_windows(model, texts, tokens, window)
    cut.sort(key=Tensor.numel)  # the last one sets the KV cache's scales
    decoded = (model.tokenizer.decode(ids[0], skip_special_tokens=True) for ids in cut)
    # A window may start or end inside a character.
    return tuple(filter(None, (text.strip("\N{REPLACEMENT CHARACTER}") for text in decoded)))


def _held_out(
    model: Model, texts: Sequence[str], seen: Sequence[Tensor], tokens: int, window: int
) -> tuple[list[Tensor], list[str]]:
    """Return windows to judge on that calibration has not seen, and a note if any had to go."""
    given = windows(model, texts, tokens, window, "evaluation")
    kept = unseen(model, given, seen)
    if len(kept) == len(given):
        return kept, []
    if kept:
        lost = count_tokens(given) - count_tokens(kept)
        return kept, [f"The two texts overlap, so {lost:,} tokens were left out of the KL."]
    own = windows(model, texts_of(None, "evaluation"), tokens, window, "evaluation")
    if kept := unseen(model, own, seen):
        return kept, ["The two texts overlap throughout, so the KL is of labkit's own text."]
    raise LabError("The text and the calibration text overlap throughout. Give two different ones.")


def _menus(calibration: Calibration, target: Target, kv_cache: bool) -> dict[float, Menus]:
    """Return each group's options with their estimated KL, for each strength of smoothing."""
    model = calibration.model
    offered = _candidates(model, target)
    used = [choice for choice in CHOICES if any(choice in own for own in offered.values())]
    if not used:
        raise LabError(f"No scheme for {model.name} can be served on {target.backend.chip.name}.")
    alphas = ALPHAS if model.architecture.adapter.smooths else ALPHAS[:1]
    tried = [(alpha, choice) for alpha in alphas for choice in used]
    setups = []
    for alpha, choice in tried:
        config = replace(choice, transforms=_smoothing(alpha))
        setups.append(Setup({name: config for name in offered if choice in offered[name]}))
    *estimates, of_cache = estimate_sensitivity(
        calibration, target, [*setups, Setup({}, kv_cache=kv_cache)]
    )
    menus: dict[float, dict[str, list[Option]]] = {alpha: {} for alpha in alphas}
    for group, layers in model.architecture.scheme_groups(model.layers).items():
        count = weight_count(model, layers)
        for menu in menus.values():
            menu[group] = [Option(None, size=count * FLOAT_BITS / 8, slowness=0, kl=0)]
        for (alpha, choice), by_layer in zip(tried, estimates, strict=True):
            kl = sum(by_layer.get(name, 0) for name in layers)
            if choice in offered[layers[0]] and math.isfinite(kl):
                size, slowness = count * choice.bits / 8, count * CHOICES.index(choice)
                menus[alpha][group].append(Option(choice, size, slowness, kl))
    if kv_cache:
        for menu in menus.values():
            menu[KV_CACHE] = [Option(None, size=0, slowness=0, kl=of_cache[KV_CACHE])]
    return dict(menus)


def _candidates(model: Model, target: Target) -> dict[str, list[LayerConfig]]:
    """Return each layer's choices that can be exported and served. A group's are the same."""
    exported = [choice for choice in CHOICES if not export_objection(choice)]

    def serves(name: str, choice: LayerConfig) -> bool:
        layer, (n, k) = model.layers[name], shape_of(model.layers[name])
        # Shared experts are held to what is served beside any routed ones.
        place = Placement(
            target.backend.chip.name,
            target.dtype,
            kind=model.architecture.kind_of(name),
            model_type=model.model_type,
            routed_tag="W8A8_DYNAMIC",
        )
        return _serves(choice, n % _TRIED_ROWS + _TRIED_ROWS, k, layer.bias is not None, place)

    found: dict[str, list[LayerConfig]] = {}
    for layers in model.architecture.scheme_groups(model.layers).values():
        offered = [choice for choice in exported if all(serves(name, choice) for name in layers)]
        found |= dict.fromkeys(layers, offered)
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


def _smoothing(alpha: float) -> Transforms:
    return (Smoothing(alpha),) if alpha else ()


def _ladder(menus: Mapping[float, Menus], budget: float) -> list[_Selection]:
    """Return plans for a range of budgets, the smallest first. Each quantizes something."""
    plain = menus[0.0]
    least = min((o.kl for group in plain.values() for o in group if o.choice), default=0.0)
    # No budget may fall below what the least harmful quantized option needs.
    floor = (least + (plain[KV_CACHE][0].kl if KV_CACHE in plain else 0)) * (1 + 1e-9)

    def each_alpha(
        search: Callable[[Menus, float], dict[str, Option]], kl: float
    ) -> list[_Selection]:
        chosen = {alpha: search(menu, max(kl, floor)) for alpha, menu in menus.items()}
        return [_Selection(alpha, options, _total_kl(options)) for alpha, options in chosen.items()]

    def best(kl: float) -> _Selection:
        return min(each_alpha(smallest, kl), key=lambda found: (found.size, found.kl))

    top = best(math.inf).kl
    budgets = [*(budget * part for part in _BUDGETS), *(top * part for part in _STEPS)]
    fast = min(each_alpha(fastest, budget), key=lambda one: (one.size, one.slowness, one.kl))
    ladder = {(found.size, found.slowness): found for found in (fast, *map(best, budgets))}
    return [ladder[cost] for cost in sorted(ladder)]


def smallest(menus: Menus, budget: float) -> dict[str, Option]:
    """Return the options with the fewest bytes, and at those sizes the least harm."""
    return _knapsack(menus, budget, lambda option: option.size)


def fastest(menus: Menus, budget: float) -> dict[str, Option]:
    """Return the options with the fewest bytes, and at those sizes the most speed."""
    sized = smallest(menus, budget)
    alike = {g: [o for o in menus[g] if o.size == chosen.size] for g, chosen in sized.items()}
    return _knapsack(alike, budget, lambda option: option.slowness)


def _total_kl(chosen: Mapping[str, Option]) -> float:
    """Return the sum of the options' estimated KL."""
    return sum(option.kl for option in chosen.values())


def _knapsack(menus: Menus, budget: float, cost: Callable[[Option], float]) -> dict[str, Option]:
    """Return cheap options within the budget, or the least harmful if it is out of reach.

    It is greedy, so near the best and not proven to be it.
    """
    chosen = {group: min(menu, key=lambda o: (cost(o), o.kl)) for group, menu in menus.items()}

    def gain(move: tuple[str, Option]) -> float:
        """Harm removed for each unit of cost. What goes past the budget counts for nothing."""
        now, then = chosen[move[0]], move[1]
        return min(now.kl - then.kl, excess) / (cost(then) - cost(now))

    while (excess := _total_kl(chosen) - budget) > 0:
        moves = [
            (group, option)
            for group, now in chosen.items()
            for option in menus[group]
            if option.kl < now.kl and cost(option) > cost(now)
        ]
        if not moves:
            break
        group, option = max(moves, key=gain)
        chosen[group] = option
    # A late, large step may have made an earlier one needless.
    for group in sorted(chosen, key=lambda group: -cost(chosen[group])):
        room = chosen[group].kl + max(budget - _total_kl(chosen), 0)
        chosen[group] = min(
            (o for o in menus[group] if o.kl <= room), key=lambda o: (cost(o), o.kl)
        )
    return chosen


def _plan(model: Model, target: Target, found: _Selection, kv_cache: bool) -> Plan:
    """Write the chosen options as a plan, with a step for each choice."""
    names: dict[LayerConfig, list[str]] = defaultdict(list)
    for group, layers in model.architecture.scheme_groups(model.layers).items():
        if choice := found.options[group].choice:
            is_routed = model.architecture.kind_of(layers[0]) == "routed expert"
            names[choice] += [f"{group}.*"] if is_routed else layers
    steps = tuple(Step(choice, tuple(names[choice])) for choice in CHOICES if choice in names)
    chip = target.backend.chip.name
    return Plan(steps, _smoothing(found.smooth), kv_cache, chip=chip, model_type=model.model_type)


def _setup(model: Model, plan: Plan) -> Setup:
    return Setup(plan.configs(model.layers, model.architecture), plan.kv_cache)


def _choose(ladder: Sequence[_Selection], measured: Sequence[float], budget: float) -> int:
    """Return the smallest plan within the budget, and at that size the most accurate."""
    every = range(len(ladder))
    if within := [at for at in every if measured[at] <= budget]:
        return min(within, key=lambda at: (ladder[at].size, measured[at]))
    return min(every, key=measured.__getitem__)


def _point(
    model: Model, found: _Selection, plan: Plan, check: PlanTrial, trial: PlanTrial
) -> TunedPoint:
    """Record a plan with its size, and its KL as estimated and as measured on both texts."""
    configs, shares = trial.setup.configs, {}
    for label in (step.config.label for step in plan.steps):
        shares[label] = weight_share(model, (n for n, c in configs.items() if c.label == label))
    options = {group: option for group, option in found.options.items() if group != KV_CACHE}
    return TunedPoint(
        plan=plan,
        groups={group: o.choice.label if o.choice else "float" for group, o in options.items()},
        shares=shares | {"float": 1 - weight_share(model, configs)},
        size_bytes=size_bytes(model, configs),
        estimated_kl=found.kl,
        calibration_kl=check.score.kl,
        kl=trial.score.kl,
        perplexity=trial.score.perplexity["quantized"],
    )


def _limits(model: Model) -> list[str]:
    if model.architecture.adapter.smooths:
        return []
    return [
        f"Smoothing was not tried: labkit does not know how msModelSlim smooths {model.model_type}."
    ]
