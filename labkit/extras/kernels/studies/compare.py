"""How do two tensors differ, and which of the vendors' pass rules would notice?"""

from labkit.explorer.context import Context
from labkit.explorer.study import Study, StudySettings, UnmetError
from labkit.extras.kernels.diagnosis.compare import compare
from labkit.extras.kernels.panels import PANELS, Compared, comparison_fields
from labkit.files.tensors import describe


def run(context: Context, settings: StudySettings) -> Compared:
    inputs = context.inputs
    if missing := [name for name in ("observed", "golden") if name not in inputs]:
        raise UnmetError(f"Give {' and '.join(missing)}, as tensors or files.")
    found = compare(**{name: given.value for name, given in inputs.items()})
    return Compared(
        title="An observed tensor against its golden",
        summary=f"{found.summary} {found.warning}".strip(),
        origin="neither modelled nor measured by labkit: both tensors are yours",
        data=", ".join(f"{given.label} ({describe(given.value)})" for given in inputs.values()),
        **comparison_fields(found),
    )


STUDY = Study("compare", StudySettings, run, PANELS, ("observed", "golden", "baseline"))
