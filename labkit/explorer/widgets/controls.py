"""A control for each of a study's settings, built from its schema."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as w

from labkit.explorer.view import View
from labkit.explorer.widgets.parts import reveal, row_style


class Controls(w.VBox):
    def __init__(self, view: View, on_change: Callable[[str, Any], None]) -> None:
        self._on_change, self._syncing = on_change, False
        schema = view.study.settings.model_json_schema()["properties"]
        self._steps = {name: field["step"] for name, field in schema.items() if field["step"]}
        self.by_name = {name: _control(field) for name, field in schema.items()}
        super().__init__(list(self.by_name.values()))
        self.add_class("labkit-controls")
        for name, control in self.by_name.items():
            control.add_class(f"labkit-{name}")
            control.observe(partial(self._changed, name), "value")

    def show(self, view: View, moving: str = "") -> None:
        """Follow the view. The control that the user is moving is left alone."""
        self._syncing, menus, relevant = True, view.menus, view.relevant
        try:
            for name, control in self.by_name.items():
                value = getattr(view.settings, name)
                if name in menus and isinstance(control, w.IntSlider):
                    control.max, control.min = int(menus[name][-1]), int(menus[name][0])
                elif name in menus:
                    entries = dict.fromkeys(["", *menus[name], value])
                    options = tuple((entry or "(choose)", entry) for entry in entries)
                    if control.options != options:
                        control.options = options
                if name in self._steps:
                    # The browser would move a value between two steps onto one, and send it back.
                    steps = (value - control.min) / self._steps[name]
                    finest = 1 if isinstance(control, w.IntSlider) else None
                    control.step = self._steps[name] if abs(steps - round(steps)) < 1e-6 else finest
                if name != moving:
                    control.value = value
                control.disabled = name in view.over
                reveal(control, name in relevant)
        finally:
            self._syncing = False

    def _changed(self, name: str, change: Any) -> None:
        value = change["new"]
        # A slider's values come back from the browser as 0.30000000000000004.
        if self._syncing or (isinstance(value, float) and math.isclose(value, change["old"])):
            return
        self._on_change(name, float(f"{value:.4g}") if isinstance(value, float) else value)


def _control(field: dict[str, Any]) -> Any:
    common = {"description": field["title"], "tooltip": field["description"], **row_style()}
    if field["type"] == "boolean":
        return w.Checkbox(field["default"], **common)
    if field["type"] == "string" and "enum" not in field and not field["of_file"]:
        return w.Text(field["default"], continuous_update=False, **common)
    if "enum" in field or field["type"] == "string":
        return w.Dropdown(options=field.get("enum", [""]), value=field["default"], **common)
    low, high = field["minimum"], field["maximum"]
    if field["log"]:
        low, high = math.log10(low), math.log10(high)
        return w.FloatLogSlider(
            field["default"], min=low, max=high, step=None, readout_format=".3g", **common
        )
    slider = w.IntSlider if field["type"] == "integer" else w.FloatSlider
    return slider(field["default"], min=low, max=high, step=field["step"] or 1, **common)
