"""The questions that the lab answers: a module each, holding its Settings, run and panels."""

import importlib
from pathlib import Path
from typing import Any

from labkit.discovery import modules_in
from labkit.errors import LabError
from labkit.explorer.exports import export
from labkit.explorer.study import Study
from labkit.explorer.view import View

_FOLDERS = ("studies", "extras/*/studies")


def study_names() -> list[str]:
    """Return the names of the lab's studies, and then those of the extras."""
    return [name for name in modules_in(*_FOLDERS) if name != "core"]


def study_named(name: str) -> Study:
    """Load a study of the lab or of an extra."""
    if name not in study_names():
        raise LabError(f"Unknown study {name!r}. Choose from {', '.join(study_names())}.")
    return importlib.import_module(modules_in(*_FOLDERS)[name]).STUDY


def write_figure(study: str, out: Path | None, inputs: bool = False, **values: Any) -> list[str]:
    """Export a study for a command, if there is a path. Return a line for each file."""
    if out is None:
        return []
    view = View(study_named(study), **values)
    return [f"Wrote {file}" for file in export(view, out, inputs)]
