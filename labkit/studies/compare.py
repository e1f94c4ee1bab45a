"""How do two tensors differ, and which of the vendors' pass rules would notice?"""

from labkit.data.tensors import describe
from labkit.diagnosis.compare import compare
from labkit.explorer.context import Context
from labkit.explorer.study import Result, Study, StudySettings, UnmetError
from labkit.studies.core.comparison import PANELS, comparison_numbers, comparison_tables


def run(context: Context, settings: StudySettings) -> Result:
    inputs = context.inputs
    if missing := [name for name in ("observed", "golden") if name not in inputs]:
        raise UnmetError(f"Give {' and '.join(missing)}, as tensors or files.")
    found = compare(**{name: given.value for name, given in inputs.items()})
    return Result(
        "An observed tensor against its golden",
        found.summary,
        "neither modelled nor measured by labkit: both tensors are yours",
        ", ".join(f"{given.label} ({describe(given.value)})" for given in inputs.values()),
        comparison_numbers(found),
        comparison_tables(found),
    )


STUDY = Study("compare", StudySettings, run, PANELS, ("observed", "golden", "baseline"))
