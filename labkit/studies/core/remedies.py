"""Find what makes a layer more accurate, by trying each change of settings on its data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import combinations, product
from typing import Any

from labkit.errors import LabError
from labkit.explorer.result import db_text, percent_text
from labkit.explorer.study import Remedy
from labkit.quant.custom import takes_methods
from labkit.quant.recipes import BASELINE, RECIPES
from labkit.quant.transforms import TRANSFORMS
from labkit.studies.core.layer import QUICK_GPTQ
from labkit.studies.core.tokens import Health

Changes = dict[str, Any]
Attempt = Callable[[Changes], "LayerOutcome"]
LEAST_GAIN_DB = 0.1
_MOST_REMEDIES = 6
_AMOUNT_STEPS = 10  # between a transform's limits
_TRANSFORMS = {kind.keyword: kind for kind in TRANSFORMS}
_CLIPS = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]
_WORDS: dict[str, Callable[[Any], str]] = {
    "recipe": lambda name: f"the {name} recipe",
    "clip": lambda share: f"a clip of {share:g}",
    "asymmetric": lambda on: "a zero point for x" if on else "no zero point",
    "method": lambda method: f"{method} weights",
    "dtype": str,
    "accumulator": lambda name: f"a {name} accumulator",
    "accumulator_bits": lambda bits: f"an accumulator of {bits} bits",
    "k_tile": lambda size: f"tiles of {size}",
    "chip": lambda chip: f"chip {chip}",
}


@dataclass(frozen=True)
class LayerOutcome:
    """What a layer gave under some settings."""

    sqnr_db: float
    health: Health
    refusal: str
    dtype: str
    chip: str  # the one that was asked, even if another had to be modelled
    is_sampled: bool

    def improves_on(self, other: "LayerOutcome") -> bool:
        """Say whether it gains SQNR without ruining more tokens or harming the median one."""
        return (
            self.sqnr_db - other.sqnr_db >= LEAST_GAIN_DB
            and self.health.ruined_share <= other.health.ruined_share
            and self.health.median_db >= other.health.median_db - LEAST_GAIN_DB
        )


@dataclass(frozen=True)
class _Trial:
    changes: Changes
    outcome: LayerOutcome


def find_remedies(
    settings: Changes, depth: int, attempt: Attempt, confirm: Attempt | None = None
) -> list[Remedy]:
    """Return the changes to `settings` that improve a layer and can be served, best first.

    `attempt` runs the layer, whose K is `depth`, with some changes. If it runs only a sample,
    `confirm` may run the whole, and the gains are then the whole's.
    """
    now = attempt({})
    trials = _ranked(_search(settings, depth, attempt, now), now)
    if confirm and trials:
        now = confirm({})
        trials = _ranked((_tried(confirm, trial.changes) for trial in trials), now)
    return [_remedy(trial, now) for trial in trials]


def _tried(attempt: Attempt, changes: Changes) -> _Trial | None:
    try:
        return _Trial(changes, attempt(changes))
    except LabError:
        return None


def _ranked(trials: Iterable[_Trial | None], now: LayerOutcome) -> list[_Trial]:
    """Keep the few best of the trials that are served and improve on the present outcome."""
    served = [trial for trial in trials if trial and not trial.outcome.refusal]
    helpful = [trial for trial in served if trial.outcome.improves_on(now)]
    return sorted(helpful, key=lambda trial: -trial.outcome.sqnr_db)[:_MOST_REMEDIES]


def _search(
    settings: Changes, depth: int, attempt: Attempt, now: LayerOutcome
) -> list[_Trial | None]:
    """Find the best amount of each kind of change."""
    other_dtype = {"dtype": "float16" if now.dtype == "bfloat16" else "bfloat16"}

    def on_this_chip(changes: Changes) -> _Trial | None:
        """Try the changes, in the other 16-bit type if the server needs that."""
        trial = _tried(attempt, changes)
        if trial and trial.outcome.chip != now.chip:  # the automatic choice follows the recipe
            trial = _tried(attempt, changes | {"chip": now.chip})
        if trial and trial.outcome.refusal:
            trial = _tried(attempt, trial.changes | other_dtype)
        return trial

    def best(options: Iterable[Changes], rival: LayerOutcome = now) -> _Trial | None:
        trials = (on_this_chip(each) for each in options if each.items() - settings.items())
        return next(iter(_ranked(_ranked(trials, now), rival)), None)

    found = []
    unchanged = on_this_chip({})
    if unchanged and not unchanged.outcome.refusal:  # or else only another recipe can be served
        by_transform = _transform_options(settings)
        found = [best(options) for options in by_transform]
        alone = _ranked(found, now)
        pairs = (a | b for two in combinations(by_transform, 2) for a, b in product(*two))
        found += [best(pairs, alone[0].outcome if alone else now), best([other_dtype])]
        found += map(best, _recipe_options(settings, depth))
    # Weight-only recipes nearly always gain, but they give up the speed of a quantized matmul.
    x_quantizers = {name: each.x_quantizer for name, each in RECIPES.items() if name != BASELINE}
    is_weight_only = x_quantizers.get(settings["recipe"], settings["x_quantizer"]) is None
    peers = [name for name, each in x_quantizers.items() if (each is None) == is_weight_only]
    found += [best([{"recipe": name}]) for name in peers]
    if not any(found):
        found = [best([{"recipe": name}]) for name in x_quantizers if name not in peers]
    return found


def _recipe_options(settings: Changes, depth: int) -> list[list[Changes]]:
    """List the values to try, for each control that only some recipes have."""
    recipe = RECIPES.get(settings["recipe"])  # None is a custom one
    options: list[list[Changes]] = []
    if settings["accumulator"] == "int":
        options.append([{"accumulator_bits": 32}])
    elif settings["accumulator"] in ("float16", "bfloat16"):
        options += [[{"accumulator": "float32"}], [{"k_tile": 4 * settings["k_tile"]}]]
    if recipe and recipe.scheme.is_static:
        options.append([{"clip": share} for share in _CLIPS])
        options.append([{"asymmetric": not settings["asymmetric"]}])
    if recipe.takes_methods if recipe else takes_methods(settings["weight_quantizer"]):
        methods = ["min-max", "ssz"]
        if depth <= QUICK_GPTQ:
            methods.append("gptq-ordered")
        options.append([{"method": method} for method in methods])
    return options


def _transform_options(settings: Changes) -> list[list[Changes]]:
    """List the other values to try, for each transform."""
    return [
        [{name: value} for value in kind.amounts(_AMOUNT_STEPS) if value != settings[name]]
        for name, kind in _TRANSFORMS.items()
    ]


def _words(name: str, value: Any) -> str:
    if name not in _TRANSFORMS:
        return _WORDS[name](value)
    kind = _TRANSFORMS[name]
    return kind.noun + kind(value).amount_text if value else f"no {kind.noun}"


def _remedy(trial: _Trial, now: LayerOutcome) -> Remedy:
    label = "Use " + " and ".join(_words(name, value) for name, value in trial.changes.items())
    health = trial.outcome.health
    if now.health.ruined_share:  # the SQNR alone would hide what becomes of them
        ruined = percent_text(health.ruined_share)
        label += f" (median token {db_text(health.median_db)}, {ruined} ruined)"
    if now.is_sampled:
        label += ", judged on a sample"
    return Remedy(label, trial.changes, trial.outcome.sqnr_db - now.sqnr_db)
