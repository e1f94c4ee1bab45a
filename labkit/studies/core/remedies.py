"""Find what makes a layer more accurate, by trying each change of settings on its data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabError
from labkit.explorer.result import db_text, percent_text
from labkit.explorer.study import Remedy
from labkit.linear.recipes import RECIPES
from labkit.studies.core.tokens import Health

Changes = dict[str, Any]
LEAST_GAIN_DB = 0.1
_MOST_REMEDIES = 6
_SMOOTHINGS = [tenths / 10 for tenths in range(11)]
_CLIPS = [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2]
_DEEPEST_GPTQ = 2048  # its time grows as the cube of K
_WORDS: dict[str, Callable[[Any], str]] = {
    "recipe": lambda name: f"the {name} recipe",
    "smooth": lambda alpha: f"smoothing at α = {alpha:g}" if alpha else "no smoothing",
    "rotate": lambda on: "rotation" if on else "no rotation",
    "clip": lambda share: f"a clip of {share:g}",
    "asymmetric": lambda on: "a zero point for x" if on else "no zero point",
    "method": lambda method: f"{method} weights",
    "dtype": str,
    "chip": lambda chip: f"chip {chip}",
}


@dataclass(frozen=True)
class Outcome:
    """What a layer gave under some settings."""

    sqnr_db: float
    health: Health
    refusal: str
    dtype: str
    chip: str


@dataclass(frozen=True)
class _Trial:
    changes: Changes
    outcome: Outcome


def find_remedies(
    settings: Changes, depth: int, attempt: Callable[[Changes], Outcome]
) -> list[Remedy]:
    """Return the changes to `settings` that gain SQNR and can be served, best first.

    `attempt` runs the layer, whose K is `depth`, with some changes. Each remedy has the best of the
    amounts that were tried. One that ruins more tokens, or harms the median one, is left out.
    """
    now = attempt({})
    other_dtype = {"dtype": "float16" if now.dtype == "bfloat16" else "bfloat16"}

    def served(changes: Changes) -> _Trial | None:
        """Try the changes on the present chip, in the other 16-bit type if the server needs it."""
        try:
            outcome = attempt(changes)
            if outcome.chip != now.chip:  # the automatic choice follows the recipe
                changes = changes | {"chip": now.chip}
                outcome = attempt(changes)
            if outcome.refusal:
                changes = changes | other_dtype
                outcome = attempt(changes)
        except LabError:
            return None
        return None if outcome.refusal else _Trial(changes, outcome)

    def best(options: Iterable[Changes], above_db: float = now.sqnr_db) -> _Trial | None:
        trials = (served(changes) for changes in options if changes.items() - settings.items())
        helpful = [
            trial
            for trial in trials
            if trial
            and trial.outcome.sqnr_db >= above_db + LEAST_GAIN_DB
            and trial.outcome.sqnr_db > above_db  # nothing gains on an exact output
            and trial.outcome.health.ruined_share <= now.health.ruined_share
            and trial.outcome.health.median_db >= now.health.median_db - LEAST_GAIN_DB
        ]
        return max(helpful, key=_sqnr_db, default=None)

    found = []
    if not now.refusal or served({}):  # no other control mends a recipe that is not served
        smoothings = [{"smooth": alpha} for alpha in _SMOOTHINGS]
        rotation = {"rotate": not settings["rotate"]}
        found = [best(smoothings), best([rotation])]
        alone_db = max(map(_sqnr_db, filter(None, found)), default=now.sqnr_db)
        both = (each | rotation for each in smoothings if each["smooth"] != settings["smooth"])
        found += [best(both, alone_db), best([other_dtype])]
        found += map(best, _recipe_options(settings, depth))
    # Weight-only recipes nearly always gain, but they give up the speed of a quantized matmul.
    is_weight_only = {name: each.scheme.activations == "float" for name, each in RECIPES.items()}
    peers = [name for name in RECIPES if is_weight_only[name] == is_weight_only[settings["recipe"]]]
    found += [best([{"recipe": name}]) for name in peers]
    if not any(found):
        found = [best([{"recipe": name}]) for name in RECIPES if name not in peers]
    ranked = sorted(filter(None, found), key=_sqnr_db, reverse=True)
    return [_remedy(trial, now) for trial in ranked[:_MOST_REMEDIES]]


def _recipe_options(settings: Changes, depth: int) -> list[list[Changes]]:
    """List the values to try, for each control that only some recipes have."""
    recipe = RECIPES[settings["recipe"]]
    options: list[list[Changes]] = []
    if recipe.scheme.is_static:
        options.append([{"clip": share} for share in _CLIPS])
        options.append([{"asymmetric": not settings["asymmetric"]}])
    if recipe.takes_methods:
        methods = ["min-max", "ssz"]
        if depth <= _DEEPEST_GPTQ:
            methods.append("gptq-ordered")
        options.append([{"method": method} for method in methods])
    return options


def _sqnr_db(trial: _Trial) -> float:
    return trial.outcome.sqnr_db


def _remedy(trial: _Trial, now: Outcome) -> Remedy:
    label = "Use " + " and ".join(_WORDS[name](value) for name, value in trial.changes.items())
    health = trial.outcome.health
    if now.health.ruined_share:  # the SQNR alone would hide what becomes of them
        ruined = percent_text(health.ruined_share)
        label += f" (median token {db_text(health.median_db)}, {ruined} ruined)"
    return Remedy(label, trial.changes, trial.outcome.sqnr_db - now.sqnr_db)
