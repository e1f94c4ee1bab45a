"""Turn `labkit run`'s study or record, and its --set and --sweep options, into a view."""

from pathlib import Path
from typing import Any

from labkit.errors import LabError
from labkit.explorer.inputs import FILE_OPTIONS, given_tensor
from labkit.explorer.layout import WHOLE, Layout
from labkit.explorer.records import Record, read_record
from labkit.explorer.view import View
from labkit.files.documents import existing
from labkit.studies import study_named, study_names


def open_view(
    target: str,
    assignments: list[str],
    sweeps: list[str],
    seeds: int | None = None,
    y: str | None = None,
) -> View:
    """Open a study or a record. What the options leave out stays as it was recorded."""
    record = _record(target)
    study = study_named(record.study if record else target)
    values: dict[str, Any] = dict(_split(text, "--set", "KEY=VALUE") for text in assignments)
    for name in study.tensors:
        options = {key: values.pop(f"{name}.{key}", "") for key in FILE_OPTIONS}
        if name in values:
            values[name] = given_tensor(name, values[name], **options)
        elif given := [key for key in options if options[key]]:
            raise LabError(f"{name}.{given[0]} describes a file. Add --set {name}=FILE.")
    view = record.open(study, values) if record else View(study, **values)
    over = dict(_split(text, "--sweep", "KEY=V1,V2,...") for text in sweeps)
    if len(over) < len(sweeps):
        raise LabError("--sweep names one setting twice. Give all its values at once.")
    if over or view.over:
        view.sweep(
            over or view.over, view.cases, view.seeds if seeds is None else seeds, y or view.y
        )
    elif seeds is not None or y:
        raise LabError("--seeds and --y belong to a sweep. Add --sweep KEY=V1,V2,...")
    return view


def recorded_layout(target: str) -> Layout:
    """Return the layout of a record's figure, or the whole sheet's for a study's name."""
    record = _record(target)
    return record.document.layout if record else WHOLE


def _record(target: str) -> Record | None:
    if target not in study_names() and (target.endswith(".json") or Path(target).is_file()):
        return read_record(existing(target))
    return None


def _split(assignment: str, flag: str, form: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise LabError(f"{flag} {assignment} has no '='. Write {flag} {form}.")
    return key.strip().replace("-", "_"), value.strip()
