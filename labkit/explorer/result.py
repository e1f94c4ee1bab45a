"""What a study finds. Each study adds its own typed fields, and exports are made from those."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from labkit.explorer.drawing.spots import Opening

Columns = dict[str, Any]  # lists or NumPy arrays of equal length, by name


@dataclass(frozen=True)
class Measure:
    """How a number is put in words. A sweep plots those that have a `best`."""

    label: str
    unit: str = ""  # "%" is for a fraction of 1
    best: Literal["highest", "lowest"] | None = None

    def shown(self, value: float) -> float:
        """Return a value in the unit of its axis."""
        return 100 * value if self.unit == "%" else value

    def text(self, value: Any) -> str:
        """Put a value in words, with its unit."""
        if isinstance(value, str | bool):
            return str(value)
        if math.isnan(value):
            return "none"
        if self.unit == "dB":
            return db_text(value)
        if self.unit == "%":
            return percent_text(value)
        digits = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
        return f"{digits} {self.unit}".strip().replace("-", "−")


def db_text(value: float) -> str:
    """Write decibels to one decimal, and infinity as "exact"."""
    if value == math.inf:
        return "exact"
    return f"{round(value, 1) + 0.0:.1f} dB".replace("-", "−")


def percent_text(share: float) -> str:
    """Write a fraction as a percentage. Only none reads as 0%, and only all as 100%."""
    if share in (0, 1):
        return f"{abs(share):.0%}"
    if 0 < share < 0.001:
        return f"{100 * share:.2g}%" if share >= 1e-6 else "<0.0001%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace("-", "−")


def measure(label: str, unit: str = "", best: Literal["highest", "lowest"] | None = None) -> Any:
    """Declare a field of a result that comparisons and sweeps speak of."""
    return field(metadata={"measure": Measure(label, unit, best)})


def exported_as(name: str) -> Any:
    """Declare a table whose name in the CSV is also that of a number."""
    return field(metadata={"name": name})


@dataclass(frozen=True, eq=False)
class Table:
    """Each field is a column, or a dict of columns."""

    @property
    def columns(self) -> Columns:
        found: Columns = {}
        for name, column in vars(self).items():
            found |= column if isinstance(column, dict) else {name: column}
        return found


@dataclass(frozen=True, eq=False)
class Listing:
    """A table of words, which stands below the figure on screen and in an HTML page."""

    title: str
    columns: dict[str, list[str]]  # by heading
    marked: tuple[int, ...] = ()  # the rows that stand out
    # It quotes the user's text: a notebook never saves it, and a page has it only when asked.
    private: bool = False


@dataclass(frozen=True)
class Attachment:
    """A further export. It may bring other files, which go beside it."""

    # From its own bare name, and whether the user's texts and tensors may be written.
    files: Callable[[Path, bool], dict[Path, bytes]]


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """A study's own scalar fields, and its dicts of scalars, are its exported numbers."""

    title: str
    summary: str
    origin: str  # says whether it was modelled, measured or simulated
    data: str
    preview: str = ""  # the sample, if only a sample was computed
    refusal: str = ""  # why the chip or the server would not run these settings
    files: dict[str, Attachment] = field(default_factory=dict)  # by suffix
    listings: tuple[Listing, ...] = ()
    # Settings that an explorer takes over, so that the next run builds on this one.
    remember: dict[str, Any] = field(default_factory=dict)
    # What a setting opens one level down, as soon as its control is moved.
    openings: dict[str, Opening] = field(default_factory=dict)
    # Called only when a user asks, so that a slider pays nothing for them.
    make_tensors: Callable[[], dict[str, Tensor]] = field(default_factory=lambda: dict)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Copies, as a study may keep the originals for its next run."""
        return {name: tensor.clone() for name, tensor in self.make_tensors().items()}

    @property
    def numbers(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, value in self._own():
            if isinstance(value, dict):
                found |= value
            elif isinstance(value, int | float | str):
                found[name] = value
        return found

    @property
    def tables(self) -> dict[str, Columns]:
        return {name: table.columns for name, table in self._own() if isinstance(table, Table)}

    @property
    def measures(self) -> dict[str, Measure]:
        return {f.name: f.metadata["measure"] for f in fields(self) if "measure" in f.metadata}

    def _own(self) -> list[tuple[str, Any]]:
        own = fields(self)[len(fields(Result)) :]
        return [(f.metadata.get("name", f.name), getattr(self, f.name)) for f in own]
