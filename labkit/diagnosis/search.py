"""Rerun the model with one habit changed at a time, then two, and see which fit."""

import itertools
from collections.abc import Iterable

from labkit.diagnosis.causes import FAITHFUL, Variant, variants
from labkit.diagnosis.trial import Trial, count, failing_rows
from labkit.metrics import differs
from labkit.ops.core.operator import Stages

_SCREENED_ROWS = 8
_MAX_SERIAL_PRODUCTS = 2**31  # a serial sum runs at Python's pace
_MAX_PAIR_VALUES = 2**22  # in the output; past this, pairs would take minutes


def reproducers(trial: Trial, expected: Stages, wrong: Stages) -> list[Variant]:
    """The variants that give the observed output, those that give its very bits first."""
    small = trial
    if len(expected["y"]) > 4 * _SCREENED_ROWS:
        small = trial.cut(failing_rows(wrong)[:_SCREENED_ROWS], expected) or trial
    candidates = variants(trial.call, trial.chip)
    # A transposed layout mixes rows, so it can be judged on the whole only.
    whole_only = [v for v in candidates if small is not trial and v.causes == ("transposed",)]
    singles = distinct(small, [v for v in candidates if v not in whole_only])
    # Variants that agree on a few rows may part on the rest, so the whole gets every survivor.
    survivors = singles
    if small is not trial:
        survivors = distinct(trial, _fitting(small, _affordable(small, candidates)))
    found = _fitting(trial, [v for v in survivors if v not in whole_only] + whole_only)
    if found or next(iter(small.observed.values())).numel() > _MAX_PAIR_VALUES:
        return found
    pairs = [
        first + second
        for first, second in itertools.combinations(singles, 2)
        if first.causes != second.causes
        and not first.habits.keys() & second.habits.keys()
        and not (first.is_serial or second.is_serial)
    ]
    return _fitting(trial, pairs if small is trial else _fitting(small, pairs))


def distinct(trial: Trial, candidates: Iterable[Variant]) -> list[Variant]:
    """The variants that change this call's output, one for each cause and result."""
    call, chip = trial.call, trial.chip
    baseline = FAITHFUL.compute(call, chip)
    kept: list[Variant] = []
    for _, group in itertools.groupby(
        _affordable(trial, candidates), key=lambda variant: variant.causes
    ):
        results = [baseline]
        for variant in group:
            result = variant.compute(call, chip)
            if any(_same(result, earlier) for earlier in results):
                continue
            if variant.control is None or not _same(
                result, FAITHFUL.compute(call, chip, **variant.control)
            ):
                kept.append(variant)
                results.append(result)
    return kept


def _affordable(trial: Trial, candidates: Iterable[Variant]) -> list[Variant]:
    depth = max(next(iter(trial.call.tensors().values())).shape, default=1)
    products = next(iter(trial.observed.values())).numel() * depth
    return [v for v in candidates if not v.is_serial or products <= _MAX_SERIAL_PRODUCTS]


def _fitting(trial: Trial, candidates: list[Variant]) -> list[Variant]:
    exact, close = [], []
    for variant in candidates:
        result = variant.compute(trial.call, trial.chip)
        if not count(trial.misses(result)):
            exact.append(variant)
        elif not count(trial.misses(result, variant, trial.freedoms)):
            close.append(variant)
    return exact + close


def _same(first: Stages, second: Stages) -> bool:
    return not any(differs(first[name], second[name]).any() for name in first)
