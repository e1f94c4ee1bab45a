"""Find the smallest plan that meets a target. `tune`'s steps follow it, in the order it takes them.

`estimated` cuts the texts into windows, has the exporter rotate the model, calibrates, and
estimates each option's KL for each fused group. `tuned` searches those for a ladder of plans,
measures each plan in a full pass, and chooses one.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.checkpoints.folder import read_config
from labkit.extras.models import search
from labkit.extras.models.calibration import calibrated
from labkit.extras.models.devices import backend_beside, choose_device, placed
from labkit.extras.models.loading import open_model
from labkit.extras.models.measure import PlanTrial, float_kl, measure, trial_notes
from labkit.extras.models.model import CPU, Model, weight_share
from labkit.extras.models.options import CHOICES, FIXED, Offer, Start, offers_from
from labkit.extras.models.plan import Plan, Step
from labkit.extras.models.quantize import Setup, Target, size_bytes, untied_bytes
from labkit.extras.models.ranks import check_same
from labkit.extras.models.sharing import digest
from labkit.extras.models.texts import (
    CALIBRATION_TOKENS,
    Entry,
    Text,
    cache_note,
    check_sizes,
    count_tokens,
    files_among,
    samples,
    texts_of,
    unjudged_notes,
    unseen,
    window_for,
    windows,
)
from labkit.extras.models.transformed import (
    Transformed,
    rotation_objection,
    rotation_steps,
    transformed,
)
from labkit.extras.models.tune_result import Tuned, TunedPoint
from labkit.quant.layer_config import LayerConfig
from labkit.quant.recipes import default_dtype
from labkit.torch_defaults import standard_defaults

ALPHAS = (0.0, 0.5, 0.75)
ROTATED_ALPHAS = (0.5,)
# The part of the target that a plan may use on the calibration text. New text is often harder.
MARGIN = 2 / 3
# The part of the layers' bytes that a plan must save, to be chosen over the 8-bit one. A few 4-bit
# layers can spend all that is left of the target, and save next to nothing.
LEAST_SAVING = 0.05
_BUDGETS = (1, 0.7, 0.3)  # as fractions of the margin, since a full pass may exceed the estimate
_CURVE = (1, 1 / 8)  # and as fractions of the smallest plan's harm, to show what else there is


@dataclass(frozen=True, eq=False)
class Estimates:
    """All that does not depend on the target. It is of use until `estimated` ends."""

    model: Model  # the original
    target: Target
    kv_cache: bool
    samples: tuple[str, ...]  # the calibration windows, as the exporter is given them
    seen: list[Tensor]  # and as tokens
    judged: list[Tensor]
    offers: list[Offer]  # the first is of the original model, unsmoothed
    notes: list[str]
    bundled: bool  # the calibration text is labkit's own
    sources: tuple[Path, ...]
    trust_remote_code: bool


@dataclass(frozen=True, eq=False)
class _Selection:
    """An option for every group, from one offer."""

    offer: Offer
    options: search.Chosen

    @property
    def kl(self) -> float:
        return search.total_kl(self.options)

    @property
    def size(self) -> float:
        return sum(option.size for option in self.options.values())

    @property
    def weight_only(self) -> float:
        return min(math.fsum(option.weight_only for option in self.options.values()), 1.0)


def tune(
    model: Any,
    text: Text = None,
    *,
    max_kl: float,
    weight_only: float = 1.0,
    calibration: Text = None,
    tokens: int = 4096,
    calibration_tokens: int = CALIBRATION_TOKENS,
    window: int | None = None,
    kv_cache: bool = False,
    chip: str | None = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Tuned:
    """Find the plan with the fewest bytes whose KL is at most `max_kl`, or else the nearest.

    It is chosen on `calibration` alone, and its KL is of `text`. Both are given as to `survey`.
    `weight_only` is the largest share of the weights that may be multiplied in 16 bits, as w8a16
    is. `kv_cache` holds the KV cache in int8, and counts its harm. Rotation is tried if
    msModelSlim is set up. `.save("plan.yaml")` writes the result for `export`. `device` is as
    for `survey`.
    """
    if not (isinstance(max_kl, int | float) and 0 < max_kl < math.inf):
        raise LabError(f"max_kl is {max_kl!r}, but must be a number above 0, such as 0.02.")
    if not (isinstance(weight_only, int | float) and 0 <= weight_only <= 1):
        raise LabError(f"weight_only is {weight_only!r}, but must be a share in 0..1, such as 0.1.")
    check_same("their options", (max_kl, weight_only))
    with estimated(
        model,
        text,
        calibration=calibration,
        tokens=tokens,
        calibration_tokens=calibration_tokens,
        window=window,
        kv_cache=kv_cache,
        chip=chip,
        device=device,
        tokenizer=tokenizer,
        trust_remote_code=trust_remote_code,
    ) as estimates:
        return tuned(estimates, max_kl, weight_only)


@contextmanager
def estimated(
    model: Any,
    text: Text = None,
    *,
    calibration: Text = None,
    tokens: int = 4096,
    calibration_tokens: int = CALIBRATION_TOKENS,
    window: int | None = None,
    kv_cache: bool = False,
    chip: str | None = None,
    device: str | torch.device | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Iterator[Estimates]:
    """Take the first half of `tune`, which serves any number of targets."""
    check_sizes(window, tokens, calibration_tokens)
    with standard_defaults(), ExitStack() as stack:
        place = choose_device(device)
        backend = backend_beside(place, chip, "A2")
        judged_texts = texts_of(text, "evaluation")
        calibration_texts = texts_of(calibration, "calibration")
        opened = placed(open_model(model, tokenizer, trust_remote_code=trust_remote_code), place)
        target = Target(backend, default_dtype(opened.dtype, backend))
        limits = _limits(opened, target, kv_cache)
        if objection := _export_objection(opened, trust_remote_code):
            limits.append(f"The plan cannot be exported here. {objection}")
            warnings.warn(limits[-1], stacklevel=4)

        window = window_for(opened, window, tokens, kv_cache)
        given = samples(opened, calibration_texts, calibration_tokens, window, joined=kv_cache)
        seen = windows(opened, given, 2 * calibration_tokens, opened.max_window, "calibration")
        judged, left_out = _held_out(opened, judged_texts, seen, tokens, window, kv_cache)

        smooths = opened.architecture.adapter.smooths
        original = stack.enter_context(calibrated(opened, seen, kv_cache))
        offers = offers_from(Start(original, ALPHAS if smooths else (0.0,)), target, kv_cache)
        rotated, rotation_note = _rotated(opened, given, trust_remote_code)
        check_same("whether msModelSlim rotated the model", rotated is not None)
        if rotated:
            observed = stack.enter_context(calibrated(placed(rotated.model, place), seen, kv_cache))
            alphas = ROTATED_ALPHAS if smooths else (0.0,)
            start = Start(observed, alphas, rotated.steps, float_kl(original, observed))
            offers += offers_from(start, target, kv_cache)

        notes = [*left_out, *limits, rotation_note]
        if kv_cache:
            notes.append(cache_note(opened, judged))
        yield Estimates(
            model=opened,
            target=target,
            kv_cache=kv_cache,
            samples=given,
            seen=seen,
            judged=judged,
            offers=offers,
            notes=notes,
            bundled=calibration is None,
            sources=files_among(text, calibration),
            trust_remote_code=trust_remote_code,
        )


def _limits(model: Model, target: Target, kv_cache: bool) -> list[str]:
    """Refuse what cannot be served, and return notes on what the family's plans lack."""
    adapter, chip = model.architecture.adapter, target.backend.chip
    if kv_cache and (chip.family == "310P" or not adapter.caches):
        raise LabError(
            f"An int8 KV cache of {model.model_type} cannot be exported and served on "
            f"{chip.name}. Turn kv_cache off."
        )
    notes = []
    if not adapter.smooths:
        notes.append(
            "Smoothing was not tried: labkit does not know how msModelSlim smooths "
            f"{model.model_type}."
        )
    if untied := untied_bytes(model):
        notes.append(
            f"Sizes count {untied / 1e6:,.1f} MB for the output head, which an export stores "
            "apart from the embeddings that it was tied to."
        )
    return notes


def _export_objection(model: Model, trust_remote_code: bool) -> str | None:
    """Return why the exporter cannot take the model's files. One in memory has none to judge."""
    if model.folder is None:
        return None
    config = read_config(model.folder).document
    return model.architecture.adapter.objection(config, trust_remote_code)


def _held_out(
    model: Model,
    texts: Sequence[Entry],
    seen: Sequence[Tensor],
    tokens: int,
    window: int,
    joined: bool,
) -> tuple[list[Tensor], list[str]]:
    """Return windows to judge on that calibration has not seen, and notes on what was left out."""
    given = windows(model, texts, tokens, window, "evaluation", joined)
    kept, rest = unseen(model, given, seen), unjudged_notes(model, texts, tokens)
    if len(kept) == len(given):
        return kept, rest
    if kept:
        lost = count_tokens(given) - count_tokens(kept)
        return kept, [f"The two texts overlap, so {lost:,} tokens were left out of the KL.", *rest]
    own = windows(model, texts_of(None, "evaluation"), tokens, window, "evaluation", joined)
    if kept := unseen(model, own, seen):
        return kept, ["The two texts overlap throughout, so the KL is of labkit's own text."]
    raise LabError("The text and the calibration text overlap throughout. Give two different ones.")


def _rotated(
    model: Model, texts: Sequence[str], trust_remote_code: bool
) -> tuple[Transformed | None, str]:
    """Return the model as the exporter rotates it, if it can, and a note either way."""
    if _export_objection(model, trust_remote_code):
        return None, "Rotation was not tried, since only the exporter can apply it."
    if objection := rotation_objection(model):
        return None, f"Rotation was not tried. {objection}"
    try:
        rotated = transformed(model, rotation_steps(model), texts, trust_remote_code)
    except LabError as error:
        # The message names folders, which a stored tuning must not.
        warnings.warn(f"Tuning goes on without rotation. {error}", stacklevel=2)
        return None, "Rotation was not tried, since msModelSlim failed at it."
    return rotated, f"Rotation was tried. {rotated.note}"


def tuned(estimates: Estimates, max_kl: float, weight_only: float, curve: bool = True) -> Tuned:
    """Take the second half of `tune`. `curve` adds plans to look at, and never sways the choice."""
    model, budget = estimates.model, MARGIN * max_kl
    offers = [replace(o, menus=search.limited(o.menus, weight_only)) for o in estimates.offers]
    plain, contenders = _contenders(offers, budget)
    ladder = _distinct([*contenders, *(_curve(offers, plain, budget) if curve else [])])
    ladder.sort(key=lambda found: (found.size, found.weight_only))

    # A contender's check decides the choice. Each plan's trial, on the other text, is reported.
    seen, judged = len(estimates.seen), len(estimates.judged)
    plans = {one: _plan(estimates, one) for one in ladder}
    setups = {one: Setup(plan.configs_for(model), plan.kv_cache) for one, plan in plans.items()}
    checks = {one: PlanTrial(setups[one], range(seen)) for one in contenders}
    trials = {one: PlanTrial(setups[one], range(seen, seen + judged)) for one in ladder}
    for start in dict.fromkeys(found.offer.start for found in ladder):
        own = [t for one, t in (*checks.items(), *trials.items()) if one.offer.start is start]
        measure(start.calibration, estimates.target, estimates.seen + estimates.judged, own, model)
    measured = {found: check.score.kl for found, check in checks.items()}
    chosen = _choose(measured, plain, budget)

    left_out = trial_notes(chosen.offer.start.calibration, estimates.target, trials[chosen])
    result = Tuned(
        model=model.source or model.name,
        source=model.source,
        origin=estimates.target.backend.label,
        dtype=dtype_name(estimates.target.dtype),
        max_kl=max_kl,
        max_weight_only_share=weight_only,
        tokens=count_tokens(estimates.judged),
        window=max(ids.shape[1] for ids in estimates.judged),
        judged_sha256=digest([ids[0].tolist() for ids in estimates.judged]),
        calibration=estimates.samples,
        bundled=estimates.bundled,
        float_perplexity=trials[chosen].score.perplexity["float"],
        float_bytes=size_bytes(model, {}),
        points=[_point(model, one, plans[one], measured.get(one), trials[one]) for one in ladder],
        chosen=ladder.index(chosen),
        notes=[*estimates.notes, *left_out],
    )
    result._model, result._sources = placed(model, CPU), estimates.sources
    result._trusted = estimates.trust_remote_code
    return result


def _contenders(offers: Sequence[Offer], budget: float) -> tuple[_Selection, list[_Selection]]:
    """Return the best 8-bit plan, and the plans to choose from, which include it."""
    plain = min((_Selection(o, search.eight_bit(o.menus)) for o in offers), key=lambda s: s.kl)
    return plain, _distinct([plain, *(_smallest(offers, budget * part) for part in _BUDGETS)])


def _curve(offers: Sequence[Offer], plain: _Selection, budget: float) -> list[_Selection]:
    """Return plans from the smallest of all upwards, and the fastest 8-bit plan for the budget."""
    top = _smallest(offers, math.inf).kl
    fast = _Selection(plain.offer, search.fastest(plain.offer.menus, plain.options, budget))
    return [fast, *(_smallest(offers, top * part) for part in _CURVE)]


def _smallest(offers: Sequence[Offer], budget: float) -> _Selection:
    """Return the smallest plan of any offer within the budget. It always quantizes something."""
    menus = offers[0].menus
    harms = [option.kl for menu in menus.values() for option in menu if option.choice]
    if not harms:
        raise LabError("Only weight-only schemes can be served here. Allow more with weight_only.")
    floor = (min(harms) + menus[FIXED][0].kl) * (1 + 1e-9)
    found = (_Selection(o, search.smallest(o.menus, max(budget, floor))) for o in offers)
    return min(found, key=lambda one: (one.size, one.kl))


def _distinct(selections: Sequence[_Selection]) -> list[_Selection]:
    """Return the first of each set of equal selections, of those that quantize something."""
    first: dict[object, _Selection] = {}
    for found in selections:
        if any(option.choice for option in found.options.values()):
            first.setdefault((found.offer, *found.options.values()), found)
    return list(first.values())


def _plan(estimates: Estimates, found: _Selection) -> Plan:
    """Write the options as a plan, with a step for each choice, in the checkpoint's own names."""
    model = estimates.model
    names: dict[LayerConfig, list[str]] = defaultdict(list)
    for group, layers in model.architecture.scheme_groups(model.layers).items():
        if choice := found.options[group].choice:
            is_routed = model.architecture.kind_of(layers[0]) == "routed expert"
            names[choice] += [f"{group}.*"] if is_routed else layers
    return Plan(
        steps=tuple(Step(choice, tuple(names[choice])) for choice in CHOICES if choice in names),
        transforms=found.offer.transforms,
        kv_cache=estimates.kv_cache,
        chip=estimates.target.backend.chip.name,
        model_type=model.model_type,
        pre_steps=found.offer.start.pre_steps,
    ).respelt(model)


def _choose(measured: dict[_Selection, float], plain: _Selection, budget: float) -> _Selection:
    """Return the smallest plan within the budget, or the 8-bit one if that is hardly larger."""
    within = [found for found, kl in measured.items() if kl <= budget]
    if not within:
        return min(measured, key=measured.__getitem__)
    smallest = min(within, key=lambda found: (found.size, measured[found]))
    if plain in within and smallest.size > (1 - LEAST_SAVING) * plain.size:
        return plain
    return smallest


def _point(
    model: Model, found: _Selection, plan: Plan, calibration_kl: float | None, trial: PlanTrial
) -> TunedPoint:
    """Record a plan with its size, and its KL as estimated and as measured on both texts."""
    configs, shares = trial.setup.configs, {}
    for label in (step.config.label for step in plan.steps):
        shares[label] = weight_share(model, (n for n, c in configs.items() if c.label == label))
    options = {group: option for group, option in found.options.items() if group != FIXED}
    return TunedPoint(
        plan=plan,
        groups={group: o.choice.label if o.choice else "float" for group, o in options.items()},
        shares=shares | {"float": 1 - weight_share(model, configs)},
        size_bytes=size_bytes(model, configs) + untied_bytes(model),
        estimated_kl=found.kl,
        calibration_kl=calibration_kl,
        kl=trial.score.kl,
        perplexity=trial.score.perplexity["quantized"],
    )
