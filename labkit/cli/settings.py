"""Turn `labkit run`'s study or record, and its --set options, into a view."""

from pathlib import Path
from typing import Any, get_args

from labkit.data.documents import existing
from labkit.errors import LabError
from labkit.explorer.inputs import FILE_OPTIONS, given_tensor
from labkit.explorer.records import read_record
from labkit.explorer.view import View
from labkit.studies import study_named, study_names


def open_view(target: str, assignments: list[str]) -> View:
    texts = dict(_split(assignment) for assignment in assignments)
    values: dict[str, Any] = {}
    if target not in study_names() and (target.endswith(".json") or Path(target).is_file()):
        target, values = read_record(existing(target), set(texts))
    study = study_named(target)
    for name in study.tensors:
        options = {key: texts.pop(f"{name}.{key}", "") for key in FILE_OPTIONS}
        if name in texts:
            values[name] = given_tensor(name, texts.pop(name), **options)
        elif any(options.values()):
            raise LabError(
                f"{name}.name, .dtype and .shape describe a file. Add --set {name}=FILE."
            )
    for name, field in study.settings.model_fields.items():
        # pydantic reads numbers and booleans from text, but not the entries of a menu.
        menu = {str(entry).lower(): entry for entry in get_args(field.annotation)}
        if name in texts:
            texts[name] = menu.get(texts[name].lower(), texts[name])
    return View(study, **values | texts)


def _split(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise LabError(f"--set {assignment} has no '='. Write --set KEY=VALUE.")
    return key.strip().replace("-", "_"), value.strip()
