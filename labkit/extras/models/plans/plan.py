"""A plan: a scheme for each fused group, with smoothing and the KV cache."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import torch
from pydantic import ConfigDict, Field

from labkit.errors import LabError
from labkit.extras.checkpoints.fusion import scheme_groups
from labkit.quant.recipes import Options, recipe_named
from labkit.quant.scheme import MX_GROUP
from labkit.quant.weights import WeightMethod

FLOAT_BITS = 16


@dataclass(frozen=True)
class Choice:
    """How a layer is quantized."""

    recipe: str
    method: WeightMethod = "min-max"
    asymmetric: bool = False
    group_size: int = 128

    def options(self, dtype: torch.dtype) -> Options:
        return Options(
            dtype, asymmetric=self.asymmetric, group_size=self.group_size, method=self.method
        )

    @property
    def has_zero_point(self) -> bool:
        """Whether `asymmetric` is on, and has an effect."""
        return self.asymmetric and recipe_named(self.recipe).scheme.is_static

    @property
    def label(self) -> str:
        return self.recipe if self.method == "min-max" else f"{self.recipe}, {self.method}"

    @property
    def bits(self) -> float:
        """For each weight. What a layer stores once for each channel is left out."""
        recipe = recipe_named(self.recipe)
        bits = recipe.scheme.weight_format.bits
        if recipe.scheme.is_mx:
            return bits + 8 / MX_GROUP
        return bits + FLOAT_BITS / self.group_size if recipe.grouped else bits


@dataclass(frozen=True)
class Step:
    """One of msModelSlim's linear_quant steps. The patterns are the shell's."""

    choice: Choice
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def takes(self, layer: str) -> bool:
        return matches(layer, self.include) and not matches(layer, self.exclude)


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # a layer gets the first that takes it, or stays in float
    smooth: float = 0.0  # iter_smooth's alpha; 0 is off
    kv_cache: bool = False  # int8, in every block
    rotate: bool = False  # for a survey only: it cannot be exported
    calibration: tuple[str, ...] = ()  # the texts that the export will be calibrated on
    chip: str = ""  # the one that it was made for, if that is known
    model_type: str = ""
    # The files that its texts were read from. Saving never replaces one, nor makes it more open.
    sources: Annotated[tuple[Path, ...], Field(exclude=True)] = field(default=(), compare=False)

    __pydantic_config__ = ConfigDict(protected_namespaces=())

    def choices(self, layers: Iterable[str], model_type: str) -> dict[str, Choice]:
        """Those of the quantized layers."""
        found: dict[str, Choice] = {}
        for group, names in scheme_groups(layers, model_type).items():
            chosen = {next((s.choice for s in self.steps if s.takes(name)), None) for name in names}
            if len(chosen) > 1:
                raise LabError(
                    f"The plan treats the parts of {group} differently, but the server loads them "
                    "as one. Give them all the same step."
                )
            if choice := chosen.pop():
                found |= dict.fromkeys(names, choice)
        return found

    def without(self, layers: Sequence[str]) -> "Plan":
        """The plan with these layers in float."""
        steps = tuple(replace(step, exclude=(*step.exclude, *layers)) for step in self.steps)
        return replace(self, steps=steps)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write msModelSlim's YAML, and its calibration data beside it. Returns both paths."""
        from labkit.extras.models.plans.modelslim import write_plan

        return write_plan(self, Path(path))


def matches(layer: str, patterns: Sequence[str]) -> bool:
    # Lists of exact names are long, and fnmatch is slow.
    wild = (pattern for pattern in patterns if "*" in pattern or "?" in pattern or "[" in pattern)
    return layer in patterns or any(fnmatchcase(layer, pattern) for pattern in wild)
