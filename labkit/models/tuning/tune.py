"""labkit.tune: estimate every option's harm, choose plans by it, and measure them."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from labkit.backends import choose_backend
from labkit.errors import LabError
from labkit.formats.records import dtype_name
from labkit.linear.fusion import scheme_groups
from labkit.linear.recipes import default_dtype
from labkit.linear.server import kind_of
from labkit.models.plans.exportable import adapter_for
from labkit.models.plans.plan import FLOAT_BITS, Choice, Plan, Step
from labkit.models.quantizing import caveats
from labkit.models.quantizing.calibration import Calibration, calibrated
from labkit.models.quantizing.harm import KV_CACHE, estimate
from labkit.models.quantizing.judging import Trial, judge
from labkit.models.quantizing.quantizer import Setup, Target
from labkit.models.quantizing.sizes import size_bytes, weight_count, weight_share
from labkit.models.running.loading import open_model
from labkit.models.running.model import Model
from labkit.models.running.texts import (
    CALIBRATION_TOKENS,
    Text,
    check_sizes,
    count_tokens,
    texts_of,
    window_for,
    windows,
)
from labkit.models.tuning.candidates import CHOICES, candidates
from labkit.models.tuning.result import Point, Tuned
from labkit.models.tuning.search import Menus, Option, cheapest, total_kl

ALPHAS = (0.0, 0.5, 0.75)
# Budgets, as fractions of the target. New text is often harder than the calibration text, so the
# first plan may fail its check.
_MARGINS = (1, 0.85, 0.7, 0.55, 0.4, 0.2)
_STEPS = (1, 1 / 2, 1 / 8, 1 / 32)  # and as fractions of the smallest plan's harm, for the curve


@dataclass(frozen=True, eq=False)
class _Found:
    smooth: float
    options: dict[str, Option]  # by group
    kl: float

    @property
    def cost(self) -> tuple[float, float]:
        chosen = self.options.values()
        return sum(option.size for option in chosen), sum(option.slowness for option in chosen)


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
    """The plan with the fewest bytes whose KL is at most `max_kl`, or else the nearest.

    Plans are chosen on `calibration` and checked on `text`, which are given as to `survey`.
    `kv_cache` holds the KV cache in int8, and counts its harm. `.save("plan.yaml")` writes the
    result for msModelSlim.
    """
    if not (isinstance(max_kl, int | float) and 0 < max_kl < math.inf):
        raise LabError(f"max_kl is {max_kl!r}, but must be a number above 0, such as 0.02.")
    check_sizes(window, tokens, calibration_tokens)
    backend = choose_backend(chip, "A2")
    texts = texts_of(text, "evaluation"), texts_of(calibration, "calibration")
    opened = open_model(model, tokenizer)
    if kv_cache and (backend.chip.family == "310P" or not adapter_for(opened.model_type).caches):
        raise LabError(
            f"An int8 KV cache of {opened.model_type} cannot be exported and served on "
            f"{backend.chip.name}. Turn kv_cache off."
        )
    window = window_for(opened, window, tokens)
    judged = windows(opened, texts[0], tokens, window, "evaluation")
    # The exporter is given strings, so calibrate on the tokens that it will make of them.
    cut = windows(opened, texts[1], calibration_tokens, window, "calibration")
    cut.sort(key=Tensor.numel)  # the last one sets the KV cache's scales
    samples = tuple(opened.tokenizer.decode(ids[0], skip_special_tokens=True) for ids in cut)
    seen = windows(opened, samples, 2 * calibration_tokens, opened.max_window, "calibration")
    target = Target(backend, default_dtype(opened.dtype, backend))

    with calibrated(opened, seen, kv_cache) as found:
        ladder = _ladder(_menus(found, target, kv_cache), max_kl)
        plans = [_plan(opened, target, each, kv_cache) for each in ladder]
        trials = [Trial(_setup(opened, plan), range(len(judged))) for plan in plans]
        judge(found, target, judged, trials)
    points = [_point(opened, *parts) for parts in zip(ladder, plans, trials, strict=True)]
    within = [at for at, point in enumerate(points) if point.estimated_kl <= max_kl]
    passed = [at for at in within if points[at].kl <= max_kl]
    chosen = passed[0] if passed else min(range(len(points)), key=lambda at: points[at].kl)
    notes = [*_limits(opened, target), *caveats.of_trial(found, target, trials[chosen])]
    if failed := sum(at < chosen for at in within if passed):
        notes.append(f"Cheaper plans met the target by estimate, but failed this check: {failed}.")
    if any(ids.equal(other) for ids in judged for other in cut):
        notes.append("The two texts overlap, so the check is too kind. Give another text.")
    return Tuned(
        model=opened.name,
        origin=backend.label,
        dtype=dtype_name(target.dtype),
        max_kl=max_kl,
        tokens=count_tokens(judged),
        calibration=samples,
        float_perplexity=trials[0].score.perplexity["float"],
        float_bytes=size_bytes(opened, {}),
        points=points,
        chosen=chosen,
        notes=notes,
    )


def _menus(calibration: Calibration, target: Target, kv_cache: bool) -> dict[float, Menus]:
    """Each group's options, for each strength of smoothing."""
    model = calibration.model
    offered = candidates(model, target)
    used = [choice for choice in CHOICES if any(choice in own for own in offered.values())]
    if not used:
        raise LabError(f"No scheme for {model.name} can be served on {target.backend.chip.name}.")
    alphas = ALPHAS if adapter_for(model.model_type).smooths else ALPHAS[:1]
    tried = [(alpha, choice) for alpha in alphas for choice in used]
    setups = [Setup({n: c for n in offered if c in offered[n]}, alpha) for alpha, c in tried]
    *harms, of_cache = estimate(calibration, target, [*setups, Setup({}, kv_cache=kv_cache)])
    menus: dict[float, dict[str, list[Option]]] = {alpha: {} for alpha in alphas}
    for group, layers in scheme_groups(model.layers, model.model_type).items():
        count = weight_count(model, layers)
        for menu in menus.values():
            menu[group] = [Option(None, count * FLOAT_BITS / 8, 0, 0)]
        for (alpha, choice), harm in zip(tried, harms, strict=True):
            kl = sum(harm.get(name, 0) for name in layers)
            if choice in offered[layers[0]] and math.isfinite(kl):
                size, slowness = count * choice.bits / 8, count * CHOICES.index(choice)
                menus[alpha][group].append(Option(choice, size, slowness, kl))
    for menu in menus.values() if kv_cache else ():
        menu[KV_CACHE] = [Option(None, 0, 0, of_cache[KV_CACHE])]
    return dict(menus)


def _ladder(menus: Mapping[float, Menus], max_kl: float) -> list[_Found]:
    """Plans for a range of budgets, the cheapest first. Each quantizes something."""

    def best(budget: float) -> _Found:
        chosen = {alpha: cheapest(menu, budget) for alpha, menu in menus.items()}
        found = [_Found(alpha, each, total_kl(each)) for alpha, each in chosen.items()]
        return min(found, key=lambda each: (each.cost, each.kl))

    menu = menus[0.0]
    least = min((o.kl for group in menu.values() for o in group if o.choice), default=0.0)
    floor = (least + (menu[KV_CACHE][0].kl if KV_CACHE in menu else 0)) * (1 + 1e-9)
    top = best(math.inf).kl
    budgets = [*(max_kl * part for part in _MARGINS), *(top * part for part in _STEPS)]
    ladder = {found.cost: found for found in (best(max(budget, floor)) for budget in budgets)}
    return [ladder[cost] for cost in sorted(ladder)]


def _plan(model: Model, target: Target, found: _Found, kv_cache: bool) -> Plan:
    names: dict[Choice, list[str]] = defaultdict(list)
    for group, layers in scheme_groups(model.layers, model.model_type).items():
        if choice := found.options[group].choice:
            names[choice] += [f"{group}.*"] if kind_of(layers[0]) == "routed expert" else layers
    steps = tuple(Step(choice, tuple(names[choice])) for choice in CHOICES if choice in names)
    chip = target.backend.chip.name
    return Plan(steps, found.smooth, kv_cache, chip=chip, model_type=model.model_type)


def _setup(model: Model, plan: Plan) -> Setup:
    return Setup(plan.choices(model.layers, model.model_type), plan.smooth, kv_cache=plan.kv_cache)


def _point(model: Model, found: _Found, plan: Plan, trial: Trial) -> Point:
    choices = trial.setup.choices
    shares = {
        step.choice.label: weight_share(model, (n for n, c in choices.items() if c == step.choice))
        for step in plan.steps
    }
    options = {group: option for group, option in found.options.items() if group != KV_CACHE}
    return Point(
        plan=plan,
        groups={group: o.choice.label if o.choice else "float" for group, o in options.items()},
        shares=shares | {"float": 1 - weight_share(model, choices)},
        size_bytes=size_bytes(model, choices),
        estimated_kl=found.kl,
        kl=trial.score.kl,
        perplexity=trial.score.perplexity["quantized"],
    )


def _limits(model: Model, target: Target) -> list[str]:
    notes = [caveats.static_objection(model, target)]
    if not adapter_for(model.model_type).smooths:
        notes.append(
            f"Smoothing was not tried: labkit does not know how msModelSlim smooths "
            f"{model.model_type}."
        )
    return list(filter(None, notes))
