"""What a study is made of: settings, a `run` that knows no figures, and panels that draw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from matplotlib.axes import Axes
from pydantic import BaseModel, ConfigDict, Field

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame

Table = dict[str, Any]  # columns of equal length: lists or NumPy arrays


class UnmetError(LabError):
    """The study waits for a file, a device or an extra. An explorer says so and stays open."""


class StudySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def control(
    default: Any,
    title: str,
    description: str,
    *,
    between: tuple[float, float] | None = None,
    step: float | None = None,
    log: bool = False,
    when: Mapping[str, Sequence[Any]] | None = None,
    with_inputs: Sequence[int] | None = None,
) -> Any:
    """A setting. Its control shows `when` other settings have these values, and `with_inputs`
    these numbers of the user's inputs."""
    low, high = between or (None, None)
    hints: dict[str, Any] = {"step": step, "log": log, "when": when or {}, "inputs": with_inputs}
    return Field(
        default, title=title, description=description, ge=low, le=high, json_schema_extra=hints
    )


@dataclass(frozen=True, eq=False)
class Result:
    """Panels draw from the same numbers and tables that an export writes."""

    title: str
    summary: str
    origin: str  # says whether it was modelled, measured or simulated
    data: str
    numbers: dict[str, Any]
    tables: dict[str, Table]
    preview: str = ""  # the sample, if only a sample was computed
    files: dict[str, str] = field(default_factory=dict)  # further exports, by suffix


Panel = Callable[[Result, Axes], Frame]


@dataclass(frozen=True)
class Study:
    name: str
    settings: type[StudySettings]
    run: Callable[[Context, Any], Result]
    panels: Sequence[Sequence[Panel]]  # rows of the figure
    tensors: tuple[str, ...] = ()  # inputs that are tensors
    paths: tuple[str, ...] = ()  # inputs that are files or folders
    slow: bool = False  # waits for a Run button
    # Menus that depend on the inputs, by setting.
    choices: Callable[[Context], dict[str, list[str]]] | None = None
    # The study, with its inputs and settings, that opens below this one.
    link: Callable[[Context, Any], tuple[str, dict[str, Any]] | None] | None = None
