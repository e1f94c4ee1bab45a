"""Say whether an operator's output is right, and if not, why.

A cause is a variant of the model that reproduces the output or, where no rerun can, a telling
pattern in the mismatches.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import host_chip
from labkit.ascend.chips import CHIPS, Chip, chip_named
from labkit.ascend.operator import Operator, Stages
from labkit.ascend.ops import make_call
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.cases import write_case
from labkit.extras.kernels.diagnosis.causes import FAITHFUL, FIXES, Variant, activations, held
from labkit.extras.kernels.diagnosis.groups import first_unwritten, misread_groups
from labkit.extras.kernels.diagnosis.scale_faults import shifted
from labkit.extras.kernels.diagnosis.search import reproducers, with_any_width, with_likely_width
from labkit.extras.kernels.diagnosis.trial import (
    Trial,
    beyond_inputs,
    count,
    failing_rows,
    printed_tensors,
    read_observed,
    vague_inputs,
)
from labkit.files.digits import digits_of, with_digits
from labkit.files.tensors import as_tensor
from labkit.torch_defaults import standard_defaults

_MIN_INSIDE = 16  # mismatches; fewer could come right by chance
_UNTESTED = (
    "nothing was tested, as the observed output is this model's own. Replace "
    "output/observed_*.bin with your kernel's, or name a chip with other kernels."
)
# How unlikely a pattern must be, for mismatches scattered at random, before it is named.
_CHANCE = 1e-4
_LISTED_RUNS = 6


@dataclass(frozen=True)
class Explanation:
    causes: tuple[str, ...]  # one id, or several that are needed together
    evidence: str

    @property
    def fix(self) -> str:
        return " ".join(FIXES[cause] for cause in self.causes)


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`matches` is true if the chip may give this output. Otherwise `causes` says why not."""

    verdict: str  # such as "all 96 values are equal."
    findings: list[Explanation]  # each explains the output alone; the data cannot separate them
    _trial: Trial = field(repr=False)
    _wrong: Stages = field(repr=False)
    _is_decided: bool = field(default=True, repr=False)

    @property
    def summary(self) -> str:
        call, chip = self._trial.call, self._trial.chip
        return f"{call.name}, against the CPU model of {chip.name}: {self.verdict}"

    @property
    def matches(self) -> bool | None:
        """Say whether the chip may give this output, or None if the data cannot tell."""
        return not self.findings if self._is_decided else None

    @property
    def causes(self) -> list[str]:
        """Cause ids, best first."""
        return list(dict.fromkeys(cause for finding in self.findings for cause in finding.causes))

    def __repr__(self) -> str:
        lines = [f"{' + '.join(f.causes)}: {f.evidence} {f.fix}" for f in self.findings]
        if len(lines) > 1:
            lines.insert(0, "The data cannot separate these:")
        return "\n".join([self.summary, *lines])

    def to_dict(self) -> dict[str, Any]:
        """Return the verdict and its causes as JSON."""
        return {
            "operator": self._trial.call.name,
            "chip": self._trial.chip.name,
            "matches": self.matches,
            "causes": self.causes,
            "summary": self.summary,
            "findings": [vars(finding) | {"fix": finding.fix} for finding in self.findings],
        }

    def without_tensors(self) -> "Diagnosis":
        """Return the verdict alone, to keep beside many others."""
        call = self._trial.call.map_tensors(lambda tensor: tensor.to("meta"))
        return replace(self, _trial=replace(self._trial, call=call, observed={}), _wrong={})

    @standard_defaults()
    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a case with .bin goldens, cut to the failing rows if those still show the cause."""
        trial, failing = self._trial, failing_rows(self._wrong)
        expected = FAITHFUL.compute(trial.call, trial.chip)
        # A region shows only against some rows that are right.
        passing = torch.arange(len(expected["y"]))
        passing = passing[~torch.isin(passing, failing)][: 2 * len(failing) + 8]
        for rows in (failing, torch.cat([failing, passing]).sort().values):
            small = trial.cut(rows, expected) if self.findings else None
            if small is not None and self.causes[0] in examine(small).causes:
                return write_case(Path(folder), small, self.causes, trial.observed_is)
        return write_case(Path(folder), trial, self.causes, trial.observed_is)


@standard_defaults()
def diagnose(
    operator: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    observed: Any,
    chip: str | None = None,
) -> Diagnosis:
    """Hold `observed` against the CPU model of operator(*args, **kwargs) on `chip`.

    For an operator with several outputs, pass a tuple or list; later ones may be left out.
    The chip is that of this host's NPU, or A2 if it has none.
    """
    if not isinstance(args, list | tuple):
        raise LabError("args must be a tuple or list of the positional arguments, such as (x,).")

    def host(value: Any) -> Any:
        if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value):
            return [host(item) for item in value]
        if not getattr(value, "ndim", 0):
            return value
        return with_digits(as_tensor(value, "an argument"), digits_of(value))

    named = {key: host(value) for key, value in (kwargs or {}).items()}
    call = make_call(getattr(operator, "__name__", operator), list(map(host, args)), named)
    return diagnose_call(call.map_tensors(Tensor.cpu), chip_or_hosts(chip), observed)


def chip_or_hosts(name: str | None) -> Chip:
    """Return the chip named. With none named: that of this host's NPU, or else A2."""
    return (host_chip() or CHIPS["A2"]) if name in (None, "auto") else chip_named(str(name))


def diagnose_call(
    call: Operator, chip: Chip, observed: Any, sources: tuple[Path, ...] = ()
) -> Diagnosis:
    """Diagnose the observed outputs of a call that is already made."""
    return examine(*make_trial(call, chip, observed, sources))


def make_trial(
    call: Operator, chip: Chip, observed: Any, sources: tuple[Path, ...] = ()
) -> tuple[Trial, Stages]:
    """Check the call, and return its trial and the model's outputs."""
    call.verify(chip)
    expected = FAITHFUL.compute(call, chip)
    seen = read_observed(call, observed, expected)
    return Trial(call, chip, seen, printed=printed_tensors(call, seen), sources=sources), expected


@standard_defaults()
def examine(trial: Trial, expected: Stages | None = None) -> Diagnosis:
    """Diagnose a trial. The verdict names whatever could not be checked."""
    found = _examine_rows(trial, expected or FAITHFUL.compute(trial.call, trial.chip))
    if found.matches and not trial.is_test:
        return replace(found, verdict=_UNTESTED, _is_decided=False)
    sentences = [found.verdict]
    if absent := [
        n for n in trial.call.outputs if n not in (*trial.observed, *trial.call.unwritten)
    ]:
        sentences.append(f"Outputs not given, and so not compared: {', '.join(absent)}.")
    outputs = {name: trial.printed.get(f"observed.{name}") for name in trial.observed}
    for name, digits in (vague_inputs(trial) | outputs).items():
        if digits:
            sentences.append(f"{name} is a print, known only to {digits}.")
    return replace(found, verdict=" ".join(sentences))


def _examine_rows(trial: Trial, expected: Stages) -> Diagnosis:
    end = first_unwritten(trial.call, expected)
    if end is None:
        return _examine_written(trial, expected)
    wrong = trial.misses(expected, freedoms=trial.freedoms)
    # Anything may lie past the last group, but it may also show how the list was read.
    is_filled = any(mask[end:].any() for mask in wrong.values())
    if is_filled and (found := with_any_width(trial, list(misread_groups(trial.call)))):
        return Diagnosis(_differences(wrong), _findings(found), trial, wrong)
    observed = {name: output.clone() for name, output in trial.observed.items()}
    for output in observed.values():
        output[end:] = 0
    result = _examine_written(replace(trial, observed=observed), expected)
    first = end if trial.rows is None else int(trial.rows[end])
    note = f"Rows from {first} on are in no group, so they went unchecked and count as equal."
    return replace(result, verdict=f"{result.verdict} {note}")


def _examine_written(trial: Trial, expected: Stages) -> Diagnosis:
    call, chip = trial.call, trial.chip
    unequal = trial.misses(expected)
    size = sum(mask.numel() for mask in unequal.values())
    if not count(unequal):
        return Diagnosis(f"all {size:,} values are equal.", [], trial, unequal)

    wrong = trial.misses(expected, freedoms=trial.freedoms)
    found = reproducers(trial, expected, wrong) if count(wrong) else []
    # What the vendor leaves unsaid excuses a difference only if no known fault reproduces it.
    freedoms = call.freedoms(chip)
    if not found:
        unexcused = trial.misses(expected, freedoms=freedoms)
        differing = f"{count(unequal):,} of {size:,} values differ"
        if not count(unexcused):
            reasons = "; ".join(freedom.reason for freedom in freedoms)
            return Diagnosis(f"{differing}, as they may: {reasons}.", [], trial, unexcused)
        if vague_inputs(trial):
            wrong = beyond_inputs(trial, expected, unexcused)
        if not count(wrong):
            verdict = (
                f"{differing}, but no farther than inputs with the same printed digits would "
                "move them. To decide, save the inputs with torch.save or numpy.save."
            )
            return Diagnosis(verdict, [], trial, wrong, _is_decided=False)
    findings = _findings(found) or [_by_pattern(trial, expected, wrong)]
    return Diagnosis(_differences(wrong), findings, trial, wrong)


def _differences(wrong: Stages) -> str:
    size = sum(mask.numel() for mask in wrong.values())
    names = " and ".join(name for name, mask in wrong.items() if mask.any())
    return f"{count(wrong):,} of {size:,} values differ, in {names}."


def _findings(found: list[Variant]) -> list[Explanation]:
    """One for each set of causes, unless a part of that set is enough."""
    best: dict[tuple[str, ...], Variant] = {}
    # An output's dtype is plain to see, so it comes before a rounding that gives the same values.
    for variant in sorted(found, key=lambda variant: "output-dtype" not in variant.causes):
        best.setdefault(variant.causes, variant)
    return [
        Explanation(causes, _evidence(variant))
        for causes, variant in best.items()
        if not any(set(fewer) < set(causes) for fewer in best)
    ]


def _evidence(variant: Variant) -> str:
    text = f"A model that {variant.story} reproduces the whole output"
    if variant.is_rough:
        return f"{text} up to rounding, though not bit for bit. Diagnose it again once fixed."
    only_ties = variant.causes == ("tie-rule",) and "rounding" in variant.habits
    return f"Every mismatch is a tie. {text}." if only_ties else f"{text}."


def _by_pattern(trial: Trial, expected: Stages, wrong: Stages) -> Explanation:
    if "y" in wrong and float32_sums(trial, wrong["y"]):
        evidence = "Only sums past 2^24 differ, slightly, and each is a float32 value."
        return Explanation(("float-accumulator",), evidence)
    if finding := _shifted_inside(trial, wrong):
        return finding
    if where := _region(trial, wrong):
        return Explanation(("region",), f"No change of arithmetic reproduces it, but {where}.")
    width = with_likely_width(trial, FAITHFUL, expected)
    left = trial.misses(width.compute(trial.call, trial.chip), width, trial.freedoms)
    if width is not FAITHFUL and (where := _region(trial, left)):
        return Explanation(
            ("region", *width.causes), f"Against a model that {width.story}, {where}."
        )
    return Explanation(
        ("unexplained",), "No known fault, or pair of faults, reproduces this output."
    )


def _shifted_inside(trial: Trial, wrong: Stages) -> Explanation | None:
    """Find a scale read one place off, whatever was read past its end."""
    if "y" not in wrong or int(_inside(wrong["y"]).sum()) < _MIN_INSIDE:
        return None
    for shift in shifted(trial.call):
        result = shift.compute(trial.call, trial.chip)
        if _inside(trial.far(result)["y"]).any():
            continue
        variant = with_likely_width(trial, shift, result)
        left = trial.misses(variant.compute(trial.call, trial.chip), variant, trial.freedoms)
        if not _inside(left["y"]).any():
            evidence = f"A model that {variant.story} reproduces all but the edge of the output."
            return Explanation(variant.causes, evidence)
    return None


def _inside(mask: Tensor) -> Tensor:
    """Return a mask without its first and last rows and columns."""
    rows = torch.atleast_2d(mask).flatten(0, -2)
    return (rows[1:-1] if len(rows) > 2 else rows)[:, 1:-1]


def _region(trial: Trial, wrong: Stages) -> str | None:
    """Where the mismatches of the first wrong output lie, if they form a pattern."""
    for name, mask in wrong.items():
        if not mask.any():
            continue
        output = trial.observed[name]
        blank = not trial.values(name, output)[mask].any()
        # One bad word spoils eight int4 codes in a row, which must not pass for a pattern.
        stored = mask.reshape(*output.shape, -1).any(-1)
        where = region(stored, blank=blank) and region(mask, trial.rows, blank=blank)
        if where and name != "y":
            where = f"in {name}, {where}"
        return f"{where}, and each of them is 0" if where and blank else where
    return None


@dataclass(frozen=True)
class _Area:
    """Where some rows cross some columns. None stands for all of them."""

    rows: Tensor | None
    columns: Tensor | None
    is_union: bool = False  # the rows and the columns whole, not only where they cross

    def cells(self, mask: Tensor) -> Tensor:
        rows = mask.new_ones(mask.shape[0]) if self.rows is None else self.rows
        columns = mask.new_ones(mask.shape[1]) if self.columns is None else self.columns
        return rows[:, None] | columns if self.is_union else rows[:, None] & columns

    def describe(self, row_numbers: Tensor, column_numbers: Tensor) -> str:
        axes = ("rows", self.rows, row_numbers), ("columns", self.columns, column_numbers)
        parts = [
            f"{word} {_ranges(numbers[chosen])}"
            for word, chosen, numbers in axes
            if chosen is not None and chosen.any() and not chosen.all()
        ]
        return (", plus " if self.is_union else ", ").join(parts)


def region(wrong: Tensor, kept: Tensor | None = None, *, blank: bool = False) -> str | None:
    """Describe the rows, columns or tile that hold every mismatch, if chance cannot explain it.

    For an output that was cut, `kept` numbers its first axis as the whole call does.
    `blank` says that every mismatch is a zero. Only then may the region be most of the output.
    """
    mask = torch.atleast_2d(wrong).flatten(0, -2)
    if (area := _least_likely(mask, blank)) is None:
        return None
    height, width = mask.shape
    rows, columns = torch.arange(height), torch.arange(width)
    whole = f"{height} x {width}"
    if kept is not None:
        whole = f"a case that holds the call's rows {_ranges(kept)}"
        if wrong.dim() == 1:
            columns = kept
        else:
            lines = height // len(kept)  # more than one if the output has a third axis
            rows = kept[rows // lines] * lines + rows % lines
    return f"all {int(mask.sum()):,} mismatches lie in {area.describe(rows, columns)} of {whole}"


def _least_likely(mask: Tensor, blank: bool) -> _Area | None:
    rows, columns = mask.any(1), mask.any(0)
    candidates = [
        _Area(rows, None),
        _Area(None, columns),
        _Area(rows, columns),
        _Area(_hull(rows), _hull(columns)),
        # Tail tiles along both axes make an L.
        _Area(mask.float().mean(1) > 0.6, mask.float().mean(0) > 0.6, is_union=True),
    ]
    total, best, found = int(mask.sum()), math.log(_CHANCE), None
    for area in candidates:
        cells = area.cells(mask)
        size = int(cells.sum())
        largest = (0.75 if area.is_union else 0.5) * mask.numel()
        is_unwritten = blank and total >= 0.9 * size
        if (mask & ~cells).any() or (size > largest and not is_unwritten) or total < 0.3 * size:
            continue
        chance = _log_choices(size, total) - _log_choices(mask.numel(), total)
        chance += sum(_log_ways(lines) for lines in (area.rows, area.columns) if lines is not None)
        if chance < best:
            best, found = chance, area
    return found


def float32_sums(trial: Trial, wrong: Tensor) -> bool:
    """Say whether int32 outputs look like float32 sums, in some order that was not tried.

    Such sums are wrong only where they can pass 2^24, by little, and are float32 values there.
    """
    call, observed = trial.call, trial.observed.get("y")
    if observed is None or observed.dtype != torch.int32 or call.roles.weight is None:
        return False
    stages = call.compute(trial.chip, ["accumulator"])
    if "accumulator" not in stages or stages["y"].dtype != torch.int32:
        return False
    exact = stages["accumulator"][wrong].double()
    seen = observed[wrong].double() - (stages["y"][wrong] - exact)
    depth = max(held(call, activations(call))[0].shape[-2:])
    plausible = (exact.abs() > 2**24) & ((seen - exact).abs() <= depth * 2**-24 * exact.abs())
    # One even number proves nothing, so ask for enough to rule out chance.
    enough = len(seen) >= -math.log2(_CHANCE)
    return enough and bool((plausible & (seen.float().double() == seen)).all())


def _hull(chosen: Tensor) -> Tensor:
    """Every line from the first chosen one to the last."""
    from_first = chosen.cumsum(0) > 0
    up_to_last = (chosen.flip(0).cumsum(0) > 0).flip(0)
    return from_first & up_to_last


def _log_choices(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _log_ways(chosen: Tensor) -> float:
    """The log of how many other choices of lines would have looked as special."""
    size, taken = len(chosen), int(chosen.sum())
    if taken in (0, size):
        return 0.0
    if chosen.equal(_hull(chosen)):
        return math.log(size) * (1 if chosen[-1] or taken == 1 else 2)
    return math.log(size) + _log_choices(size, taken)


def _ranges(numbers: Tensor) -> str:
    starts = (numbers.diff() != 1).nonzero()[:, 0] + 1
    groups = numbers.tensor_split(starts[:_LISTED_RUNS])  # the last group holds all the rest
    runs = [f"{int(g[0])}..{int(g[-1])}" if len(g) > 1 else str(int(g[0])) for g in groups]
    return " ".join(runs[:_LISTED_RUNS]) + (" ..." if len(runs) > _LISTED_RUNS else "")
