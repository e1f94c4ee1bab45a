"""A study with its current settings and inputs. Widgets and the command line both drive this."""

import difflib
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.inputs import Given, given_path, given_tensor
from labkit.explorer.study import Result, Study


class View:
    def __init__(self, study: Study, /, **values: Any) -> None:
        self.study, self.settings, self.context = study, study.settings(), Context({})
        self.update(**values)

    def update(self, /, **values: Any) -> None:
        """Change settings and inputs, or nothing if any is bad. None removes an input."""
        study, fields = self.study, self.study.settings.model_fields
        known = [*study.tensors, *study.paths, *fields]
        for name in values.keys() - known:
            near = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
            raise LabError(f"{study.name} has no {name!r}.{near} It takes {', '.join(known)}.")
        changes = {name: _plain(values[name]) for name in fields if name in values}
        try:
            settings = study.settings(**dict(self.settings) | changes)
        except ValidationError as error:
            problems = (f"{e['loc'][0]} is {e['input']!r}. {e['msg']}." for e in error.errors())
            raise LabError(" ".join(problems)) from None
        if new := {name: self._given(name, v) for name, v in values.items() if name not in fields}:
            inputs = {name: given for name, given in (self.context.inputs | new).items() if given}
            self.context = replace(self.context, inputs=inputs, _slots={})
        self.settings = settings

    def compute(self, *, whole: bool = False) -> Result:
        return self.study.run(self.context.for_whole() if whole else self.context, self.settings)

    def is_relevant(self, name: str) -> bool:
        """Whether a setting has any effect now."""
        hints: Any = self.study.settings.model_fields[name].json_schema_extra
        if hints["inputs"] and len(self.context.inputs) not in hints["inputs"]:
            return False
        return all(getattr(self.settings, other) in on for other, on in hints["when"].items())

    @property
    def code(self) -> str:
        """The line of Python that opens this view."""
        parts = [repr(self.study.name)]
        parts += [f"{name}={self._source(name)}" for name in self.context.inputs]
        changed = self.settings.model_dump(exclude_defaults=True)
        parts += [f"{name}={value!r}" for name, value in changed.items()]
        return f"labkit.explore({', '.join(parts)})"

    def _source(self, name: str) -> str:
        given = self.context.inputs[name]
        if given.file is None:
            return name
        near = given.file.is_relative_to(Path.cwd())
        path = repr(str(given.file.relative_to(Path.cwd()) if near else given.file))
        options = "".join(f", {key}={value!r}" for key, value in given.options.items())
        return f"labkit.load({path}{options})" if options else path

    def _given(self, name: str, value: Any) -> Given | None:
        if value is None or isinstance(value, Given):
            return value
        return (given_tensor if name in self.study.tensors else given_path)(name, value)


def _plain(value: Any) -> Any:
    """torch.float16 and NumPy's scalars, as the menus hold them."""
    if type(value).__name__ == "dtype":
        return str(value).removeprefix("torch.")
    return value.item() if getattr(value, "shape", None) == () else value
