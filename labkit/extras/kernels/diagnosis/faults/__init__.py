"""The faults that a diagnosis tries, each as one change to the model."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from labkit.ascend.chips import Chip
from labkit.ascend.operator import Operator, Stages
from labkit.extras.kernels.diagnosis.causes import FIXES, Variant
from labkit.extras.kernels.diagnosis.faults import (
    arithmetic,
    layouts,
    microscaling,
    operands,
    scales,
    sums,
)
from labkit.extras.kernels.diagnosis.groups import misread_groups


def variants(call: Operator, chip: Chip, expected: Stages, observed: Stages) -> list[Variant]:
    """Return every single fault that this call can have, in the order of FIXES."""
    enlarging = [
        *scales.miscounted(call, chip),
        *scales.misplaced(call, expected),
        *operands.unsigned(call),
    ]
    found = [
        *arithmetic.habits(call),
        *arithmetic.last_casts(call, expected),
        *arithmetic.early_casts(call, chip),
        *arithmetic.half_quantizers(call),
        *arithmetic.other_chips(call, chip),
        *scales.inverted(call),
        *scales.shifted(call),
        *_overflowing(enlarging, call, chip, expected),
        *operands.addends(call),
        *operands.narrow_sums(call),
        *operands.rectified(call, expected),
        *sums.partial_sums(call),
        *microscaling.exponents(call),
        *microscaling.pads(call, observed),
        *operands.output_dtypes(call, chip, expected),
        *layouts.nibbles(call),
        *layouts.transposed(call),
        *layouts.fractal(call, expected),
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
