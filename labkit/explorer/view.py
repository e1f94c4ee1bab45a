"""A study with its current settings and inputs. Widgets and the command line both drive this."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.inputs import (
    HELD,
    Given,
    given_path,
    given_tensor,
    held,
    inputs_code,
    same_inputs,
)
from labkit.explorer.result import Result
from labkit.explorer.sheet import Sheet, side_by_side, single
from labkit.explorer.study import Preset, Remedy, Study
from labkit.explorer.sweeps import Grid, read_grid, run_points, swept
from labkit.torch_defaults import standard_defaults


class View:
    """A study with its settings, inputs, sweep and pin. It keeps its sheets until they change."""

    def __init__(self, study: Study, /, **values: Any) -> None:
        self.study, self.settings, self.context = study, study.settings(), Context({})
        self.over: Grid = {}  # the settings that are swept, if any
        self.pinned: View | None = None
        self._sheets: dict[bool, Sheet] = {}  # by whether the whole data was asked for
        self._remedies: list[Remedy] | None = None
        self.update(**values)

    @standard_defaults()
    def update(self, /, **values: Any) -> None:
        """Change settings and inputs, or nothing if any is bad. None removes an input."""
        study, fields = self.study, self.study.settings.model_fields
        study.check_names(values, [*study.tensors, *study.paths, *fields])
        settings = self.settings.changed({name: values[name] for name in fields if name in values})
        new = {name: self._given(name, v) for name, v in values.items() if name not in fields}
        inputs = {name: given for name, given in (self.context.inputs | new).items() if given}
        other_file = any(
            inputs.get(name) is not self.context.inputs.get(name) for name in study.paths
        )
        if inputs != self.context.inputs:
            self.context = replace(self.context, inputs=inputs, _slots={})
        self.settings, self._sheets, self._remedies = settings, {}, None
        if other_file:
            self._forget_file(kept=values)

    def sweep(self, over: Mapping[str, Any] | None) -> None:
        """Run over these values of one or two settings. None goes back to a single result."""
        grid = {} if over is None else read_grid(self.study, self.settings, over)
        if grid != self.over:
            self.over, self._sheets, self._remedies = grid, {}, None

    def pin(self) -> None:
        """Keep the present state beside the later ones."""
        self.pinned = None
        self.pinned = copy.copy(self)

    def apply(self, preset: Preset) -> None:
        """Take a preset's settings and pin, and put every other setting at its default."""
        chosen = self.study.settings().model_dump() | dict(preset.settings)
        self.over, self.pinned = {}, None
        if preset.against is not None:
            self.update(**chosen | dict(preset.against))
            self.pin()
        self.update(**chosen)

    @standard_defaults()
    def compute(self, *, whole: bool = False) -> Result:
        """Run the study. Large data is previewed on a sample, unless `whole` is true."""
        return self.study.run(self._context(whole), self.settings)

    @standard_defaults()
    def sheet(self, *, whole: bool = False) -> Sheet:
        """Return what the screen and every export show."""
        if self.pinned is None:
            return self.own_sheet(whole=whole)
        pinned, now = (view.own_sheet(whole=whole) for view in (self.pinned, self))
        agree = same_inputs(self.pinned.context.inputs, self.context.inputs)
        return side_by_side(self.study, pinned, now, inputs_agree=agree)

    @standard_defaults()
    def own_sheet(self, *, whole: bool = False) -> Sheet:
        """Return the sheet without its pinned partner."""
        if whole not in self._sheets:
            sheet = self._sheets[whole] = self._make_sheet(whole)
            if not whole and not sheet.preview:
                self._sheets[True] = sheet
        return self._sheets[whole]

    @property
    def relevant(self) -> dict[str, Any]:
        """The settings that have an effect now, or at some point of the sweep."""
        states = [self.settings]
        states += [self.settings.changed({k: v}) for k, values in self.over.items() for v in values]
        found = {name for state in states for name in state.relevant(len(self.context.inputs))}
        return {name: value for name, value in self.settings if name in found}

    @property
    @standard_defaults()
    def menus(self) -> dict[str, list[str]]:
        with suppress(LabError):  # running the study reports the same fault
            return self.study.choices(self.context) if self.study.choices else {}
        return {}

    @property
    @standard_defaults()
    def twins(self) -> dict[str, dict[str, str]]:
        return self.study.twins(self.context, self.settings)

    @property
    @standard_defaults()
    def cost(self) -> str | None:
        """Say what a run costs, if these settings are too slow to run unasked."""
        with suppress(LabError):  # running the study reports the same fault
            return self.study.cost(self.context, self.settings)
        return None

    @property
    def waits_for_run(self) -> bool:
        """Say whether the sheet is costly, and still to be made."""
        return not self._sheets and self.cost is not None

    @standard_defaults()
    def remedies(self) -> list[Remedy]:
        """Try the study's remedies on the data, and return those that gain, best first."""
        if self._remedies is None:
            offers = self.study.remedies
            self._remedies = offers(self.context, self.settings) if offers and not self.over else []
        return self._remedies

    @property
    def code(self) -> str:
        """The line of Python that opens this view, with its pin."""
        return self._code(folders=True)

    @property
    def saved_code(self) -> str:
        """That line without the names of folders, for a file that may be shared."""
        return self._code(folders=False)

    def _code(self, *, folders: bool) -> str:
        parts = [repr(self.study.name)]
        if self.over:
            parts.append(f"over={self.over!r}")
        parts += inputs_code(self.context.inputs, folders=folders)
        changed = self.settings.model_dump(exclude_defaults=True, exclude=set(self.over))
        parts += [f"{name}={value!r}" for name, value in changed.items()]
        line = f"labkit.{'sweep' if self.over else 'explore'}({', '.join(parts)})"
        if self.pinned is None:
            return line
        return f"{line.removesuffix(')')}, pinned={self.pinned._code(folders=folders)})"

    def _make_sheet(self, whole: bool) -> Sheet:
        if self.over:
            points = run_points(self.study, self._context(whole), self.settings, self.over)
            return swept(self.study, self.over, points)
        result = self.compute(whole=whole)
        if result.remember:
            self.settings = self.settings.changed(result.remember)
        return single(self.study, self.relevant, result)

    def _context(self, whole: bool) -> Context:
        return self.context.for_whole() if whole else self.context

    def _forget_file(self, kept: Mapping[str, Any]) -> None:
        """Reset what belonged to the last file, but for a choice that this one offers too."""
        menus, defaults = self.menus, {}
        for name, field in self.study.settings.model_fields.items():
            hints: Any = field.json_schema_extra
            offered = getattr(self.settings, name) in menus.get(name, ())
            stays = offered and not self.study.link  # which would open unasked
            if hints["of_file"] and name not in kept and not stays:
                defaults[name] = field.default
        self.settings = self.settings.changed(defaults)

    def _given(self, name: str, value: Any) -> Given | None:
        if value is None or isinstance(value, Given):
            return value
        if isinstance(value, str) and value.startswith(HELD):
            return held(value)
        return (given_tensor if name in self.study.tensors else given_path)(name, value)
