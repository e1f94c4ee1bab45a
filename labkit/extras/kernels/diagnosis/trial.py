"""Hold an observed output against the model of a call, or against a variant of the model.

A tensor that was read from a print is known only to its last digit, and is held to no more.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.chips import Chip
from labkit.ascend.formats.packing import ceil_div
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.formats.rounding import code_values
from labkit.ascend.layouts import NZ_ROWS
from labkit.ascend.operator import Freedom, Operator, Stages, is_tensor_list
from labkit.errors import LabError
from labkit.extras.kernels.diagnosis.causes import FAITHFUL, Variant, activations, each, held
from labkit.extras.kernels.diagnosis.groups import cut_groups
from labkit.files.digits import Digits, digits_of, with_digits
from labkit.files.readers.cases import GIVEN
from labkit.files.tensors import as_tensor
from labkit.metrics import differs

_HALVES = (torch.float16, torch.bfloat16)
_ROUNDING_SHARE = 2**-6  # two steps of bfloat16, the coarsest float that an intermediate is held in
_DRAWS = 32


@dataclass(frozen=True, eq=False)
class Trial:
    """A call, a chip, and the outputs that were observed for them."""

    call: Operator
    chip: Chip
    observed: Stages  # some or all of the outputs, shaped like the model's
    rows: Tensor | None = None  # if it was cut, the whole call's number for each row, ascending
    # The digits of each tensor that was read from a print, by names such as "x1" and "observed.y".
    printed: Mapping[str, Digits] = field(default_factory=dict)
    observed_is: str = GIVEN  # where the observed output came from
    is_test: bool = True  # False if the observed output is this very model's
    sources: tuple[Path, ...] = ()  # the files that it was read from

    def values(self, name: str, output: Tensor) -> Tensor:
        """Return an output as numbers that can be ordered, with packed and float codes decoded."""
        fmt = self.call.code_formats().get(name)
        if fmt is not None and (fmt.bits == 4 or not fmt.is_integer):
            return code_values(output, fmt).double()
        return output.double() if output.is_floating_point() else output.long()

    def unlike(self, name: str, seen: Tensor, value: Tensor) -> Tensor:
        """Return where an observed output is not `value`, as far as any print of it shows."""
        digits = self.printed.get(f"observed.{name}")
        wrong = differs(seen, value)
        return wrong & ~digits.covers(seen, value) if digits else wrong

    def misses(
        self, result: Stages, variant: Variant = FAITHFUL, freedoms: Sequence[Freedom] = ()
    ) -> Stages:
        """Mark where each observed output is neither the result nor within its freedoms."""
        seen = {name: self.values(name, output) for name, output in self.observed.items()}
        low = {name: self.values(name, result[name]) for name in seen}
        high = dict(low)
        wrong = {name: self.unlike(name, seen[name], low[name]) for name in seen}
        for changes in (changes for freedom in freedoms for changes in freedom.changes):
            if not count(wrong):
                break
            edge = variant.compute(self.call, self.chip, **changes)
            for name, value in seen.items():
                bound = self.values(name, edge[name])
                low[name], high[name] = low[name].minimum(bound), high[name].maximum(bound)
                wrong[name] &= self.unlike(name, value, value.clamp(low[name], high[name]))
        return wrong

    def far(self, result: Stages) -> Stages:
        """Mark where each observed output is farther from a result than rounding explains."""
        found = {}
        for name, output in self.observed.items():
            # Whether overflow saturates is a matter of rounding, too.
            pair = [
                t.nan_to_num(torch.nan) if t.dtype in _HALVES else t for t in (output, result[name])
            ]
            seen, value = (self.values(name, tensor).double() for tensor in pair)
            size = value.abs().nan_to_num(0.0, 0.0)
            slack = _ROUNDING_SHARE * (size + size.mean()) + (not result[name].is_floating_point())
            found[name] = self.unlike(name, seen, value) & ~((seen - value).abs() <= slack)
        return found

    @property
    def size(self) -> int:
        return sum(output.numel() for output in self.observed.values())

    @cached_property
    def freedoms(self) -> list[Freedom]:
        return [freedom for freedom in self.call.freedoms(self.chip) if freedom.documented]

    def cut(self, rows: Tensor, expected: Stages) -> "Trial | None":
        """Return the same trial on some rows, or None where rows do not stand alone."""
        total = len(expected["y"])
        names = [
            name
            for name in self.call.roles.rows
            if [tensor.shape[:1] for tensor in held(self.call, name)] == [(total,)]
        ]
        aligned = all(output.shape[:1] == (total,) for output in expected.values())
        if expected["y"].dim() != 2 or not aligned or activations(self.call) not in names:
            return None
        take = each(lambda tensor: tensor[rows])
        parts = {name: take(getattr(self.call, name)) for name in names}
        golden = {name: whole[rows] for name, whole in expected.items()}
        for groups in cut_groups(self.call, rows):
            call = replace(self.call, **parts, **groups)
            if self._gives(call, golden):
                observed = {name: whole[rows] for name, whole in self.observed.items()}
                numbers = rows if self.rows is None else self.rows[rows]
                return replace(self, call=call, observed=observed, rows=numbers)
        return None

    def _gives(self, call: Operator, golden: Stages) -> bool:
        try:
            call.verify(self.chip)
            result = FAITHFUL.compute(call, self.chip)
        except LabError:
            return False
        if any(result[name].shape != part.shape for name, part in golden.items()):
            return False
        return not count(Trial(call, self.chip, golden).misses(result, freedoms=self.freedoms))


def count(wrong: Stages) -> int:
    """Count the marked places in all outputs."""
    return sum(int(mask.sum()) for mask in wrong.values())


def failing_rows(wrong: Stages) -> Tensor:
    """Return the rows that have a marked place in any output, ascending."""
    rows = [torch.atleast_1d(mask).nonzero()[:, 0] for mask in wrong.values()]
    return torch.cat(rows).unique()


def read_observed(call: Operator, observed: Any, expected: Stages) -> Stages:
    """Name the observed outputs, and give each the model's shape and, if it can, its dtype."""
    several = isinstance(observed, tuple) or (
        isinstance(observed, list) and all(o is None or hasattr(o, "shape") for o in observed)
    )
    given = list(observed) if several else [observed]
    named = {
        name: value
        for name, value in zip(call.outputs, given, strict=False)
        if value is not None and name not in call.unwritten
    }
    if len(given) > len(call.outputs) or not named:
        raise LabError(f"{call.name} returns ({', '.join(call.outputs)}). Pass those as observed.")
    return {
        name: with_digits(
            _conform(as_tensor(value, f"observed {name}"), expected[name], name, call),
            digits_of(value),
        )
        for name, value in named.items()
    }


def printed_tensors(call: Operator, observed: Stages) -> dict[str, Digits]:
    """Return the digits of each input and observed output that was read from a print."""
    tensors = call.tensors() | {f"observed.{name}": output for name, output in observed.items()}
    return {name: digits for name, tensor in tensors.items() if (digits := digits_of(tensor))}


def _conform(tensor: Tensor, model: Tensor, name: str, call: Operator) -> Tensor:
    if _is_fractal(tensor, model):
        tensor = tensor.flatten(-4)[..., : model.shape[-2:].numel()].reshape(model.shape)
    # Squeezed, flat and transposed outputs all hold their values in some order of the model's.
    fits = tensor.squeeze().shape == model.squeeze().shape or tensor.shape == (model.numel(),)
    if not (fits or (model.dim() > 1 and tensor.shape == model.mT.shape)):
        raise LabError(
            f"observed {name} has shape {list(tensor.shape)}, but this call gives "
            f"{list(model.shape)}. Check that the output belongs to these inputs."
        )
    tensor = tensor.reshape(model.shape)
    if tensor.itemsize == model.itemsize and (model.itemsize == 1 or tensor.dtype == torch.uint64):
        return tensor.view(model.dtype)
    if model.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
        return tensor  # only a wider float is a golden to round; another dtype is evidence
    converted = tensor.to(model.dtype)
    fmt = call.code_formats().get(name)
    if model.is_floating_point() or not differs(converted, tensor).any():
        return converted
    if fmt is not None and (fmt.bits == 4 or not fmt.is_integer):
        raise LabError(f"observed {name} must hold stored codes, as {dtype_name(model.dtype)}.")
    return tensor


def _is_fractal(tensor: Tensor, model: Tensor) -> bool:
    """Whether it has the shape of the model's output in NZ: [..., strips, tiles, 16, width]."""
    if model.dim() < 2 or tensor.dim() != model.dim() + 2 or tensor.shape[-1] < NZ_ROWS:
        return False
    *batch, rows, columns = model.shape
    tiles = ceil_div(columns, tensor.shape[-1]), ceil_div(rows, NZ_ROWS), NZ_ROWS
    return tensor.shape[:-1] == (*batch, *tiles)


def vague_inputs(trial: Trial) -> dict[str, Digits]:
    """Return the printed inputs whose digits fit more than one value of their dtype."""
    found = {}
    for name, tensor in trial.call.tensors().items():
        digits = trial.printed.get(name)
        if digits and any(
            (edge != tensor)[tensor.isfinite()].any() for edge in _edges(digits, tensor)
        ):
            found[name] = digits
    return found


def beyond_inputs(trial: Trial, expected: Stages, wrong: Stages) -> Stages:
    """Return those mismatches that no inputs with the same printed digits seem to give."""
    model = {name: trial.values(name, expected[name]).double() for name in wrong}
    reach = {name: torch.zeros_like(value) for name, value in model.items()}
    for call in _neighbours(trial):
        result = FAITHFUL.compute(call, trial.chip)
        for name, value in model.items():
            reach[name] = reach[name].fmax((trial.values(name, result[name]) - value).abs())
    left = {}
    for name, value in model.items():
        seen = trial.values(name, trial.observed[name]).double()
        # Random draws seldom reach the worst case of a long sum, which a float output shows.
        slack = reach[name] * (2 if expected[name].is_floating_point() else 1)
        left[name] = wrong[name] & trial.unlike(
            name, seen, seen.clamp(value - slack, value + slack)
        )
    return left


def _neighbours(trial: Trial) -> Iterator[Operator]:
    """Yield the call with each printed value at its low edge, its high edge, then either."""
    tensors, generator = trial.call.tensors(), torch.Generator().manual_seed(0)
    edges = {name: _edges(digits, tensors[name]) for name, digits in vague_inputs(trial).items()}
    for share in (0, 1, *[0.5] * _DRAWS) if edges else ():
        moved = dict(tensors)
        for name, (low, high) in edges.items():
            is_high = torch.rand(low.shape, generator=generator) < share
            moved[name] = torch.empty_like(tensors[name]).copy_(high.where(is_high, low))
        yield _with_tensors(trial.call, moved.__getitem__)


def _edges(digits: Digits, tensor: Tensor) -> list[Tensor]:
    """Return the least and the greatest value of its dtype that would be printed alike."""
    edges = [bound.to(tensor.dtype) for bound in digits.bounds(tensor)]
    return [edge.where(digits.covers(tensor, edge), edge.nextafter(tensor)) for edge in edges]


def _with_tensors(call: Operator, named: Callable[[str], Tensor]) -> Operator:
    changes: dict[str, object] = {}
    for name, value in call.arguments().items():
        if isinstance(value, Tensor):
            changes[name] = named(name)
        elif is_tensor_list(value):
            changes[name] = [named(f"{name}.{index}") for index in range(len(value))]
    return replace(call, **changes)
