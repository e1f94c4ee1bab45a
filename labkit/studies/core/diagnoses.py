"""A diagnosis, as the studies show it."""

from dataclasses import dataclass

import torch

from labkit.diagnosis.compare import Comparison, compare
from labkit.diagnosis.diagnose import Diagnosis
from labkit.diagnosis.trial import Trial
from labkit.explorer.result import measure
from labkit.metrics import differs
from labkit.ops.core.operator import Stages
from labkit.studies.core.comparison import Compared


@dataclass(frozen=True, eq=False, kw_only=True)
class Diagnosed(Compared):
    causes: str = measure("Causes")
    matches: bool
    output: str  # the one that is shown


def headline(found: Diagnosis) -> str:
    if found.matches:
        return f"It matches: {found.verdict}"
    causes = " or ".join(" + ".join(finding.causes) for finding in found.findings)
    best = found.findings[0]
    return f"Diagnosis: {causes}. {found.verdict} {best.evidence} {best.fix}"


def first_difference(trial: Trial, golden: Stages) -> tuple[str, Comparison]:
    """The first output that differs, against its golden, with packed codes decoded."""
    wrong = [name for name, output in trial.observed.items() if differs(output, golden[name]).any()]
    name = wrong[0] if wrong else next(iter(trial.observed))
    pair = [trial.observed[name], golden[name]]
    if (fmt := trial.call.code_formats().get(name)) and fmt.bits == 4:
        dtype = torch.int8 if fmt.is_integer else torch.half
        pair = [trial.values(name, tensor).to(dtype) for tensor in pair]
    return name, compare(*pair)
