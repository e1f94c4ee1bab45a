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
from labkit.explorer.quantizer_setting import way_code
from labkit.explorer.result import Result
from labkit.explorer.sheet import Sheet, settings_text, side_by_side, single
from labkit.explorer.study import Preset, Remedy, Study
from labkit.explorer.sweep_sheet import swept
from labkit.explorer.sweeps import (
    Cases,
    Grid,
    Sweep,
    plan_points,
    plottable,
    read_sweep,
    run_points,
)
from labkit.quant.quantizer import Quantizer, UserFunction
from labkit.torch_defaults import standard_defaults


class View:
    """A study with its settings, inputs, sweep and pin. It keeps its sheets until they change."""

    def __init__(self, study: Study, /, **values: Any) -> None:
        self.study, self.settings, self.context = study, study.settings(), Context({})
        self.plan = Sweep()
        self.plottable: dict[str, str] = {}  # labels of the last result's numbers, for a sweep's y
        self.pinned: View | None = None
        self._sheets: dict[bool, Sheet] = {}  # by whether the whole data was asked for
        self._remedies: list[Remedy] | None = None
        self.update(**values)

    @standard_defaults()
    def update(self, /, **values: Any) -> None:
        """Change settings and inputs, or nothing if any is bad. None removes an input."""
        study, fields = self.study, self.study.settings.described()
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

    def sweep(
        self,
        over: Mapping[str, Any] | None,
        cases: Mapping[str, Mapping[str, Any]] | None = None,
        seeds: int | str | None = None,
        y: str | None = None,
    ) -> None:
        """Run over these values of one or two settings, for each case and each of so many seeds.

        With None for `over` it shows a single result, and keeps the rest for a later sweep.
        """
        plan = read_sweep(self.study, self.settings, over, cases, seeds, y)
        if plan.over:
            plan_points(self.settings, len(self.context.inputs), plan)  # refuses before any run
        if plan != self.plan and (plan.over or self.over):
            self._sheets, self._remedies = {}, None
        self.plan = plan

    @property
    def over(self) -> Grid:
        """The settings that are swept, if any."""
        return self.plan.over

    @property
    def cases(self) -> Cases:
        return self.plan.cases

    @property
    def seeds(self) -> int | None:
        return self.plan.seeds

    @property
    def y(self) -> str | None:
        return self.plan.y

    def as_case(self) -> dict[str, Any]:
        """Return every choice that is made now, as a case that later moves will not alter."""
        return {name: v for name, v in self.settings if self.study.role_of(name) == "choice"}

    def case_text(self, name: str) -> str:
        """Say how a case differs from the present settings."""
        changes = self.settings.changed(self.cases[name]).changes_from(self.settings)
        return settings_text(changes) or "the settings on screen"

    def pin(self) -> None:
        """Keep the present state beside the later ones."""
        self.pinned = None
        self.pinned = copy.copy(self)

    def apply(self, preset: Preset) -> None:
        """Take a preset's settings and pin, and put every other setting at its default."""
        chosen = dict(self.study.settings().changed(preset.settings))
        self.plan, self.pinned = Sweep(), None
        if preset.against is not None:
            against = dict(preset.settings) | dict(preset.against)
            self.update(**dict(self.study.settings().changed(against)))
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
        for name, values in self.over.items():
            with suppress(LabError):  # running the sweep reports it, unless each case avoids it
                states += [self.settings.changed({name: value}) for value in values]
        found: dict[str, Any] = {}
        for state in states:
            found = state.relevant(len(self.context.inputs)) | found
        return {name: found[name] for name in self.settings.described() if name in found}

    @property
    def swept(self) -> set[str]:
        """The settings whose own values no point uses: those swept, or replaced in every case."""
        if not (self.over and self.cases):
            return set(self.over)
        count = len(self.context.inputs)
        used = [self.settings.changed(case).relevant(count) for case in self.cases.values()]
        own = self.settings.relevant(count)
        replaced = {name for name in own if all(case.get(name) != own[name] for case in used)}
        return replaced | set(self.over)

    @property
    @standard_defaults()
    def menus(self) -> dict[str, list[str]]:
        with suppress(LabError):  # running the study reports the same fault
            return self.study.choices(self.context, self.settings) if self.study.choices else {}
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
            parts += [f"{name}={_python(value)}" for name, value in self._sweep_keywords().items()]
        parts += inputs_code(self.context.inputs, folders=folders)
        start = self.study.settings()
        changed = self.settings.changes_from(start)
        unswept = {name: value for name, value in changed.items() if name not in self.over}
        if dict(start.changed(unswept)) | self.over == dict(self.settings) | self.over:
            changed = unswept  # no other setting follows from those that are swept
        parts += [f"{name}={_python(value)}" for name, value in changed.items()]
        line = f"labkit.{'sweep' if self.over else 'explore'}({', '.join(parts)})"
        if self.pinned is None:
            return line
        return f"{line.removesuffix(')')}, pinned={self.pinned._code(folders=folders)})"

    def _sweep_keywords(self) -> dict[str, Any]:
        cases = dict(self.cases)
        for name, changes in self.cases.items():
            with suppress(LabError):  # running the sweep reports the same fault
                needed = self.settings.changed(changes).changes_from(self.settings)
                cases[name] = min(changes, needed, key=len)
        keywords = vars(self.plan) | {"cases": cases}
        return {name: value for name, value in keywords.items() if value}

    def _make_sheet(self, whole: bool) -> Sheet:
        if self.over:
            points = run_points(self.study, self._context(whole), self.settings, self.plan)
            sheet = swept(self.study, self.plan, points)
            self.plottable = {name: measure.label for name, measure in sheet.plottable.items()}
            return sheet
        result = self.compute(whole=whole)
        measures = plottable(result.numbers, result.measures)
        self.plottable = {name: measure.label for name, measure in measures.items()}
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
            if hints["of_file"] and name not in kept and not offered:
                defaults[name] = field.default
        self.settings = self.settings.changed(defaults)

    def _given(self, name: str, value: Any) -> Given | None:
        if value is None or isinstance(value, Given):
            return value
        if isinstance(value, str) and value.startswith(HELD):
            return held(value)
        return (given_tensor if name in self.study.tensors else given_path)(name, value)


def _python(value: Any) -> str:
    """Write a setting's value as Python, or a list or a dict of them."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_python(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python, value)) + "]"
    return way_code(value) if isinstance(value, Quantizer | UserFunction) else repr(value)
