"""Things to try: a button for each of a study's presets, and the claim made for the chosen one."""

from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import ipywidgets as w

from labkit.explorer.study import Preset
from labkit.explorer.widgets.parts import button, note


class Presets(w.VBox):
    def __init__(self, presets: Sequence[Preset], on_choice: Callable[[Preset], None]) -> None:
        self.by_name = {p.name: button(p.name, partial(on_choice, p), p.claim) for p in presets}
        self.claim = note()
        row = w.HBox([note("<b>Things to try:</b>"), *self.by_name.values()])
        super().__init__([row.add_class("labkit-wrap"), self.claim])
        self.add_class("labkit-presets")

    def show(self, chosen: Preset | None) -> None:
        """A claim holds for its own settings alone, so it goes when anything changes."""
        self.claim.value = escape(chosen.claim) if chosen else ""
        for name, widget in self.by_name.items():
            widget.button_style = "primary" if chosen and chosen.name == name else ""
