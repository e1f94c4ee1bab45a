"""Rerun the model with one thing changed at a time, then two, and see which fit."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from labkit.ascend.chips import Chip
from labkit.ascend.operator import Operator, Stages
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis import arithmetic_faults, layout_faults, scale_faults
from labkit.extras.kernels.diagnosis.causes import FAITHFUL, FIXES, Variant
from labkit.extras.kernels.diagnosis.groups import misread_groups
from labkit.extras.kernels.diagnosis.trial import Trial, count, failing_rows
from labkit.metrics import differs

_SCREENED_ROWS = 8
_MAX_SERIAL_PRODUCTS = 2**31  # a serial sum runs at Python's pace
_MAX_PAIR_VALUES = 2**20  # in the output; past this, all pairs would take minutes
_NEAR_SHARE = 0.05  # of the values, which may be far off in a result that is worth refining
_MIN_EXPLAINED = 16  # far values; fewer could come right by chance
# These may change nothing alone, and still matter beside another fault.
_COMPANIONS = ("scale-width", "reciprocal")


def variants(call: Operator, chip: Chip, expected: Stages, observed: Stages) -> list[Variant]:
    """Return every single fault that this call can have, in the order of FIXES."""
    enlarging = [
        *scale_faults.miscounted(call, chip),
        *scale_faults.misplaced(call, expected),
        *arithmetic_faults.unsigned(call),
    ]
    found = [
        *arithmetic_faults.habits(call),
        *arithmetic_faults.last_casts(call, expected),
        *arithmetic_faults.early_casts(call, chip),
        *arithmetic_faults.half_quantizers(call),
        *arithmetic_faults.other_chips(call, chip),
        *scale_faults.inverted(call),
        *scale_faults.shifted(call),
        *_overflowing(enlarging, call, chip, expected),
        *arithmetic_faults.addends(call),
        *arithmetic_faults.narrow_sums(call),
        *arithmetic_faults.rectified(call, expected),
        *arithmetic_faults.misgated(call),
        *arithmetic_faults.partial_sums(call),
        *scale_faults.exponents(call),
        *scale_faults.pads(call, observed),
        *arithmetic_faults.output_dtypes(call, chip, expected),
        *layout_faults.nibbles(call),
        *layout_faults.offset_nibbles(call),
        *layout_faults.transposed(call),
        *layout_faults.fractal(call, expected),
        *misread_groups(call),
    ]
    return sorted(found, key=lambda variant: [list(FIXES).index(c) for c in variant.causes])


def _overflowing(
    faults: Iterable[Variant], call: Operator, chip: Chip, expected: Stages
) -> Iterator[Variant]:
    """Each fault, also with the other rule for the overflow that it brings about."""
    rule = {"wraps": True}
    if expected["y"].is_floating_point():
        rule = {"saturates": not call.habits(chip).saturates}
    for fault in faults:
        yield fault
        yield replace(fault, habits={**fault.habits, **rule}, control=rule)


@dataclass(frozen=True)
class _Singles:
    """Single faults by what they do alone."""

    fine: list[Variant]  # move the output by no more than rounding could
    coarse: list[Variant]  # move it farther, and not plainly away from the observed one
    near: list[Variant]  # give about the observed output


def reproducers(trial: Trial, expected: Stages, wrong: Stages) -> list[Variant]:
    """Return the variants that give the observed output, those that give its bits first."""
    far, small = trial.far(expected), trial
    if len(expected["y"]) > 4 * _SCREENED_ROWS:
        rows = failing_rows(far if count(far) else wrong)
        small = trial.cut(rows[:_SCREENED_ROWS], expected) or trial
    candidates = _candidates(trial, expected)
    # Variants that agree on a few rows may part on the rest, so the whole gets every survivor.
    fits = _fitting(trial, _results(trial, _screened(trial, small, candidates)))
    if fits and (kept := distinct(trial, [v for v in candidates if v in fits])):
        return [variant for variant in fits if variant in kept]

    singles = _sort(trial, small, candidates)
    widths = [variant for variant in singles.fine if variant.causes == ("scale-width",)]

    def paired(pairs: Iterable[tuple[Variant, Variant]]) -> list[Variant]:
        return _fitting(trial, _results(trial, _screened(trial, small, _joined(pairs))))

    refinements = (
        (first, second)
        for first in singles.near
        for second in (singles.fine if _is_small(trial if first.mixes_rows else small) else widths)
        if first not in singles.fine or second not in singles.near or _precedes(first, second)
    )
    if found := paired(refinements):
        return found
    if _is_small(small):
        both = _results(small, _joined(itertools.combinations(singles.coarse, 2)))
        doubles = [variant for variant, result in both if _is_near(small, result)]
        if found := paired(itertools.product(doubles, [FAITHFUL])) or paired(
            itertools.product(doubles, widths)
        ):
            return found
    if count(far) < _MIN_EXPLAINED:
        return []
    return _up_to_rounding(trial, [v for v in singles.near if v not in singles.fine])


def with_any_width(trial: Trial, faults: list[Variant]) -> list[Variant]:
    """Return the faults that give the observed output, alone or with another scale width."""
    pairs = _joined(itertools.product(faults, arithmetic_faults.scale_widths()))
    return _fitting(trial, _distinct(trial, faults)) or _fitting(trial, _results(trial, pairs))


def with_likely_width(trial: Trial, variant: Variant, result: Stages) -> Variant:
    """Add to a variant the scale width that explains most of its small misses, if one does."""
    far = trial.far(result)
    tried = [variant, *_joined(itertools.product([variant], arithmetic_faults.scale_widths()))]
    misses = {}
    for other, outputs in _results(trial, tried):
        wrong = trial.misses(outputs, other, trial.freedoms)
        misses[other] = count({name: mask & ~far[name] for name, mask in wrong.items()})
    best = min(misses, key=misses.__getitem__)
    return best if 4 * misses[best] < misses[variant] else variant


def distinct(trial: Trial, candidates: Iterable[Variant]) -> list[Variant]:
    """Return the variants that change this call's output, one for each cause and result."""
    return [variant for variant, _ in _distinct(trial, candidates)]


def _candidates(trial: Trial, expected: Stages) -> list[Variant]:
    found = variants(trial.call, trial.chip, expected, trial.observed)
    y = expected["y"]
    if y.itemsize > 1 and trial.observed.get("y", y).dtype == y.dtype:
        return [variant for variant in found if variant.causes != ("output-dtype",)]
    return found


def _sort(trial: Trial, small: Trial, candidates: list[Variant]) -> _Singles:
    local = [variant for variant in candidates if small is trial or not variant.mixes_rows]
    baseline = FAITHFUL.compute(small.call, small.chip)
    model = replace(small, observed={name: baseline[name] for name in small.observed})
    singles, idle = _Singles([], [], []), list(local)
    gap = count(small.far(baseline))
    for variant, result in _distinct(small, local):
        idle.remove(variant)
        if not count(model.far(result)):
            singles.fine.append(variant)
        elif count(small.far(result)) <= 1.5 * gap:
            singles.coarse.append(variant)
        if _is_near(small, result):
            singles.near.append(variant)
    singles.fine.extend(v for v in idle if v.causes[0] in _COMPANIONS and v.control is None)
    mixing = _distinct(trial, [variant for variant in candidates if variant not in local])
    singles.near.extend(variant for variant, result in mixing if _is_near(trial, result))
    return singles


def _up_to_rounding(trial: Trial, candidates: list[Variant]) -> list[Variant]:
    """A gross fault is still worth naming when the other side also rounds in its own way."""
    return [
        replace(with_likely_width(trial, variant, result), is_rough=True)
        for variant, result in _results(trial, candidates)
        if not count(trial.far(result))
    ]


def _joined(pairs: Iterable[tuple[Variant, Variant]]) -> list[Variant]:
    return [
        first + second
        for first, second in pairs
        if not set(first.causes) & set(second.causes)
        and not first.habits.keys() & second.habits.keys()
        and not (first.is_serial or second.is_serial)
    ]


def _precedes(first: Variant, second: Variant) -> bool:
    """Any order will do, so long as two variants are paired once."""
    return first.causes < second.causes


def _screened(trial: Trial, small: Trial, candidates: list[Variant]) -> list[Variant]:
    """Those that a few rows do not rule out."""
    if small is trial:
        return candidates
    fits = _fitting(small, _results(small, [v for v in candidates if not v.mixes_rows]))
    return [variant for variant in candidates if variant.mixes_rows or variant in fits]


def _results(trial: Trial, candidates: Iterable[Variant]) -> Iterator[tuple[Variant, Stages]]:
    """Each variant that can be afforded, and gives outputs of the observed shapes."""
    depth = max(next(iter(trial.call.tensors().values())).shape, default=1)
    for variant in candidates:
        if variant.is_serial and trial.size * depth > _MAX_SERIAL_PRODUCTS:
            continue
        try:
            result = variant.compute(trial.call, trial.chip)
        except LabError:  # such as a misread group list that runs past the rows
            continue
        if all(result[name].shape == seen.shape for name, seen in trial.observed.items()):
            yield variant, result


def _distinct(trial: Trial, candidates: Iterable[Variant]) -> Iterator[tuple[Variant, Stages]]:
    call, chip = trial.call, trial.chip
    baseline = FAITHFUL.compute(call, chip)
    for _, group in itertools.groupby(candidates, key=lambda variant: variant.causes):
        results = [baseline]
        for variant, result in _results(trial, group):
            if any(_same(result, earlier) for earlier in results):
                continue
            if variant.control is None or not _same(
                result, FAITHFUL.compute(call, chip, **variant.control)
            ):
                results.append(result)
                yield variant, result


def _fitting(trial: Trial, results: Iterable[tuple[Variant, Stages]]) -> list[Variant]:
    exact, close = [], []
    for variant, result in results:
        if not count(trial.misses(result)):
            exact.append(variant)
        elif not trial.freedoms or not _is_near(trial, result):
            continue
        elif not count(trial.misses(result, variant, trial.freedoms)):
            close.append(variant)
    return exact + close


def _is_near(trial: Trial, result: Stages) -> bool:
    return count(trial.far(result)) <= max(_NEAR_SHARE * trial.size, 1)


def _is_small(trial: Trial) -> bool:
    return trial.size <= _MAX_PAIR_VALUES


def _same(first: Stages, second: Stages) -> bool:
    return all(
        first[name].shape == second[name].shape and not differs(first[name], second[name]).any()
        for name in first
    )
