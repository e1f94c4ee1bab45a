"""A diagnosis, as the studies show it."""

from dataclasses import dataclass

import torch

from labkit.ascend.operator import Stages
from labkit.explorer.result import measure
from labkit.extras.kernels.comparison_panels import Compared
from labkit.extras.kernels.diagnosis.compare import Comparison, compare
from labkit.extras.kernels.diagnosis.diagnose import Diagnosis
from labkit.extras.kernels.diagnosis.trial import Trial
from labkit.files.digits import with_digits


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagnosed(Compared):
    causes: str = measure("Causes")
    matches: bool  # False too if the data cannot tell
    output: str  # the one that is shown


def headline(found: Diagnosis) -> str:
    if found.matches is None:
        return f"Not shown to match: {found.verdict}"
    if found.matches:
        return f"It matches: {found.verdict}"
    causes = " or ".join(" + ".join(finding.causes) for finding in found.findings)
    best = found.findings[0]
    return f"Diagnosis: {causes}. {found.verdict} {best.evidence} {best.fix}"


def first_difference(trial: Trial, golden: Stages) -> tuple[str, Comparison]:
    """The first output that differs, against its golden, with packed codes decoded."""
    wrong = [name for name, mask in trial.misses(golden).items() if mask.any()]
    name = wrong[0] if wrong else next(iter(trial.observed))
    pair = [with_digits(trial.observed[name], trial.printed.get(f"observed.{name}")), golden[name]]
    if (fmt := trial.call.code_formats().get(name)) and fmt.bits == 4:
        dtype = torch.int8 if fmt.is_integer else torch.half
        pair = [trial.values(name, tensor).to(dtype) for tensor in pair]
    return name, compare(*pair)
