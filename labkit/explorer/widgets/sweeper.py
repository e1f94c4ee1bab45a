"""The form that sweeps one or two settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w

from labkit.explorer.sheets.sheet import value_text
from labkit.explorer.sweeps import usual_values
from labkit.explorer.view import View
from labkit.explorer.widgets.parts import button, row_style, text_field


class Sweeper(w.Accordion):
    def __init__(self, view: View, on_sweep: Callable[[dict[str, str] | None], None]) -> None:
        self._menus: dict[str, list[str]] = {}
        self._on_sweep = on_sweep
        self._schema = view.study.settings.model_json_schema()["properties"]
        options = [
            ("(none)", ""),
            *((field["title"], name) for name, field in self._schema.items()),
        ]
        self.lines = [
            (
                w.Dropdown(options=options, description=title, **row_style()),
                text_field("Values", "with commas between", self._run),
            )
            for title in ("Setting", "and setting")
        ]
        for (menu, field), (name, values) in zip(self.lines, view.over.items(), strict=False):
            menu.value, field.value = name, ", ".join(map(str, values))
        for menu, field in self.lines:
            menu.observe(partial(self._suggest, field), "value")
        self.run = button("Run sweep", self._run)
        self.stop = button("Single result", lambda: on_sweep(None))
        buttons = w.HBox([self.run, self.stop]).add_class("labkit-fill")
        form = w.VBox([*(widget for line in self.lines for widget in line), buttons])
        super().__init__([form.add_class("labkit-sweep")], titles=["Sweep"])

    def show(self, view: View) -> None:
        self._menus, self.stop.disabled = view.menus, not view.over

    def _suggest(self, field: Any, change: Any) -> None:
        name = change["new"]
        values = name and (self._menus.get(name) or usual_values(self._schema[name]))
        field.value = ", ".join(map(value_text, values))

    def _run(self) -> None:
        self._on_sweep({menu.value: field.value for menu, field in self.lines if menu.value})
