"""The questions that the lab answers: a module each, holding its Settings, run and panels."""

import importlib
import pkgutil

from labkit.errors import LabError
from labkit.explorer.study import Study


def study_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "core"]


def study_named(name: str) -> Study:
    if name not in study_names():
        raise LabError(f"Unknown study {name!r}. Choose from {', '.join(study_names())}.")
    return importlib.import_module(f"{__name__}.{name}").STUDY
