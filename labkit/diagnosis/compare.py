"""How two tensors differ, and what each pass rule makes of it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from labkit.data.tensors import as_tensor
from labkit.diagnosis.rules import Verdict, verdicts
from labkit.errors import LabError
from labkit.metrics import cosine, differs, sqnr_db, steps_apart

# A float counts as wrong when it is off by more than this share of the golden's RMS and by
# more than this many ULPs. Sums in another order stay inside one or the other.
WRONG_SHARE, WRONG_ULPS = 0.01, 4


@dataclass(frozen=True, eq=False)
class Comparison:
    sqnr_db: float  # over the places where both are finite
    cosine: float
    mismatches: int
    unit: str  # "codes" or "ULPs"
    steps: Tensor = field(repr=False)  # the distance at each element, in that unit
    verdicts: list[Verdict]
    warning: str  # names the rules that pass a wrong tensor, if any do

    def __repr__(self) -> str:
        lines = [f"{'pass' if v.passed else 'FAIL'}  {v.rule}: {v.detail}" for v in self.verdicts]
        return "\n".join([self.summary, *lines, self.warning]).strip()

    @property
    def summary(self) -> str:
        if not self.mismatches:
            return f"All {self.steps.numel():,} values are equal."
        return (
            f"{self.mismatches:,} of {self.steps.numel():,} values differ, by up to "
            f"{float(self.steps.max()):,.0f} {self.unit}. SQNR {self.sqnr_db:.1f} dB, "
            f"cosine {self.cosine:.6f}."
        )


def compare(observed: Any, golden: Any, *, baseline: Any = None) -> Comparison:
    """Compare a tensor with its golden. Distances and pass rules use the observed dtype.

    CANN's ratio standard needs a baseline at that precision. Without one, it is applied only
    when the golden is wider, and the golden rounded to the observed dtype stands in.
    """
    y = _real(observed, "observed")
    g = _like(y, _real(golden, "golden"), "golden")
    if not y.is_floating_point() and (g.is_floating_point() or g.dtype != y.dtype):
        whole = not differs(g.to(y.dtype), g).any()
        y, g = (y, g.to(y.dtype)) if whole else (y.double(), g.double())
    base = None if baseline is None else _like(y, _real(baseline, "baseline"), "baseline")
    steps = steps_apart(y, g.to(y.dtype))
    wide_y, wide_g = y.double(), g.double()
    finite = wide_y.isfinite() & wide_g.isfinite()
    wide_y, wide_g = wide_y.where(finite, 0), wide_g.where(finite, 0)
    if y.is_floating_point():
        far = (wide_y - wide_g).abs() > WRONG_SHARE * wide_g.square().mean().sqrt()
        wrong = int((((steps > WRONG_ULPS) & far) | ((steps > 0) & ~finite)).sum())
    else:
        wrong = int((steps > 0).sum())
    results, warning = verdicts(y, g, base), ""
    if wrong and (lenient := [verdict.rule for verdict in results if verdict.passed]):
        warning = f"Warning: {wrong:,} wrong value(s) still pass: {'; '.join(lenient)}."
    unit = "ULPs" if y.is_floating_point() else "codes"
    figures = sqnr_db(wide_g, wide_y), cosine(wide_y, wide_g), int((steps > 0).sum())
    return Comparison(*figures, unit, steps, results, warning)


def _real(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name)
    if tensor.numel() == 0 or tensor.is_complex():
        raise LabError(f"{name} is empty or complex. Pass real values.")
    wide_unsigned = tensor.dtype in (torch.uint16, torch.uint32, torch.uint64)
    return tensor.long() if wide_unsigned else tensor  # torch has no arithmetic on those


def _like(observed: Tensor, other: Tensor, name: str) -> Tensor:
    if other.squeeze().shape == observed.squeeze().shape:
        return other.reshape(observed.shape)
    hint = "Transpose one." if other.shape[::-1] == observed.shape else "Give both one shape."
    raise LabError(f"observed is {list(observed.shape)}, but {name} is {list(other.shape)}. {hint}")
