"""A plan: a scheme for each fused group, with smoothing and the KV cache.

Inside a stored survey or tuning it is JSON. Its file for msModelSlim is in plan_yaml.py.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import core_schema

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import Architecture
from labkit.extras.models.layers import is_linear
from labkit.extras.models.model import Model
from labkit.extras.models.modelslim import FORMATS, METHODS, SUBGRAPHS, IterSmooth
from labkit.extras.models.patterns import selects, unmatched
from labkit.extras.models.texts import Entry
from labkit.files.documents import validated
from labkit.files.readers import safetensors
from labkit.quant.layer_config import LayerConfig
from labkit.quant.transforms import Transforms, transform_keywords, transforms_from
from labkit.quant.transforms.smoothing import Smoothing
from labkit.quant.weights import WeightMethod, needs_hessian


@dataclass(frozen=True)
class Step:
    """One of msModelSlim's linear_quant steps."""

    config: LayerConfig
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def takes(self, layer: str) -> bool:
        """Return whether the step's patterns include the layer, and do not exclude it."""
        return selects(layer, self.include, self.exclude)


@dataclass(frozen=True)
class PreStep:
    """A step that msModelSlim applies to the float model before linear_quant, such as quarot."""

    type: str
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)  # as in its YAML

    @property
    def process(self) -> dict[str, Any]:
        """The step as an item of spec.process."""
        return {"type": self.type, **self.settings}


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]  # a layer gets the first that takes it, or stays in float
    transforms: Transforms = ()  # of every quantized layer
    kv_cache: bool = False  # int8, in every block
    calibration: tuple[Entry, ...] = ()  # what the export will be calibrated on
    chip: str = ""  # the one that it was made for, if that is known
    model_type: str = ""
    # The files that its texts were read from. Saving never replaces one, nor makes it more open.
    sources: tuple[Path, ...] = field(default=(), compare=False)
    pre_steps: tuple[PreStep, ...] = ()  # they come before `transforms`

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Have surveys and tunings hold a plan as a `_StoredPlan`."""
        writer = core_schema.plain_serializer_function_ser_schema(_to_stored)
        return core_schema.no_info_plain_validator_function(_from_stored, serialization=writer)

    @property
    def smooth(self) -> float:
        """iter_smooth's alpha, or 0 if the plan does not smooth."""
        return transform_keywords(self.transforms)[Smoothing.keyword]

    def configs(self, layers: Iterable[str], architecture: Architecture) -> dict[str, LayerConfig]:
        """Return the config of each layer that the plan quantizes, with the plan's transforms."""
        found: dict[str, LayerConfig] = {}
        for group, names in architecture.scheme_groups(layers).items():
            chosen = {next((s.config for s in self.steps if s.takes(name)), None) for name in names}
            if len(chosen) > 1:
                raise LabError(
                    f"The plan treats the parts of {group} differently, but the server loads them "
                    "as one. Give them all the same step."
                )
            if config := chosen.pop():
                found |= dict.fromkeys(names, replace(config, transforms=self.transforms))
        return found

    def configs_for(self, model: Model) -> dict[str, LayerConfig]:
        """Return `configs` by a model's own names. The patterns are of its checkpoint's names."""
        own = {model.stored_name(layer): layer for layer in model.layers}
        return {own[name]: c for name, c in self.configs(own, model.architecture).items()}

    def respelt(self, model: Model) -> "Plan":
        """Return the plan with transformers' names of layers and experts as the checkpoint's."""
        stored = {layer: model.stored_name(layer) for layer in model.layers}
        for group, layers in model.architecture.scheme_groups(model.layers).items():
            if model.architecture.kind_of(layers[0]) == "routed expert":
                (holder,) = model.architecture.scheme_groups([stored[layers[0]]])
                stored[f"{group}.*"] = f"{holder}.*"

        def spelt(patterns: Sequence[str]) -> tuple[str, ...]:
            return tuple(stored.get(pattern, pattern) for pattern in patterns)

        steps = (Step(s.config, spelt(s.include), spelt(s.exclude)) for s in self.steps)
        return replace(self, steps=tuple(steps))

    def unmatched(self, model: Model) -> list[str]:
        """Return the patterns that name no linear layer or router of the checkpoint."""
        modules, is_router = model.module.named_modules(), model.architecture.is_router
        names = [model.stored_name(n) for n, module in modules if is_linear(module) or is_router(n)]
        unread = tuple(f"{part}." for part in (*model.left_out.towers, *model.left_out.drafts))
        if unread and model.folder and any(model.folder.glob("*.safetensors")):
            stored = safetensors.read_folder(model.folder)
            names += [key.removesuffix(".weight") for key in stored if key.startswith(unread)]
        patterns = (pattern for step in self.steps for pattern in (*step.include, *step.exclude))
        always = model.architecture.float_patterns  # every plan has these, whatever its model
        return unmatched((pattern for pattern in patterns if pattern not in always), names)

    def smoothed_by_exporter(self) -> "Plan":
        """Return the plan with its smoothing as the last pre-step."""
        if not self.smooth:
            return self
        smooth = {"alpha": float(self.smooth), "enable_subgraph_type": list(SUBGRAPHS)}
        validated(IterSmooth, smooth, "The plan's smoothing")
        step = PreStep("iter_smooth", smooth | {"include": ["*"]})
        others = tuple(each for each in self.transforms if not isinstance(each, Smoothing))
        return replace(self, transforms=others, pre_steps=(*self.pre_steps, step))

    def without(self, layers: Sequence[str]) -> "Plan":
        """Return the plan with these layers in float."""
        steps = tuple(replace(step, exclude=(*step.exclude, *layers)) for step in self.steps)
        return replace(self, steps=steps)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write msModelSlim's YAML, and its calibration data beside it. Returns both paths."""
        from labkit.extras.models.plan_yaml import write_plan  # which imports this module

        return write_plan(self, Path(path))


def export_objection(config: LayerConfig) -> str | None:
    """Return why msModelSlim cannot export this under a tag that vllm-ascend serves, or None."""
    if config.recipe == "fp8":
        return (
            "msModelSlim tags fp8 as WFP8AFP8_DYNAMIC, which the server does not load. Use mxfp8."
        )
    if config.recipe not in FORMATS:
        return f"msModelSlim cannot export {config.recipe}. Choose from {', '.join(FORMATS)}."
    if config.method not in METHODS:
        return f"msModelSlim has no method {config.method}. Choose from {', '.join(METHODS)}."
    if config.method != "min-max" and not config.definition.takes_methods:
        return f"{config.method} needs integer weights. Use min-max for {config.recipe}."
    return None


def needs_data(config: LayerConfig) -> bool:
    """Say whether quantizing a layer this way takes calibration."""
    return config.definition.scheme.is_static or needs_hessian(config.method)


class _StoredChoice(BaseModel):
    recipe: str
    method: WeightMethod = "min-max"
    asymmetric: bool = False
    group_size: int = 128


class _StoredStep(BaseModel):
    choice: _StoredChoice
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()


class _StoredPlan(BaseModel):
    """A plan as surveys and tunings store it. Any other transform that is on adds its keyword."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())
    __pydantic_extra__: dict[str, bool | float]

    steps: tuple[_StoredStep, ...]
    smooth: float = 0.0
    kv_cache: bool = False
    rotate: bool = False
    calibration: tuple[str, ...] = ()
    chip: str = ""
    model_type: str = ""
    pre_steps: tuple[PreStep, ...] = ()


def stored_settings(config: LayerConfig) -> dict[str, Any]:
    """Return the settings that a plan stores for a step, by the matmul study's names."""
    return {name: getattr(config, name) for name in _StoredChoice.model_fields}


def _to_stored(plan: Plan) -> dict[str, Any]:
    steps = [
        {"choice": stored_settings(step.config), "include": step.include, "exclude": step.exclude}
        for step in plan.steps
    ]
    keywords = {transform.keyword: transform.value for transform in plan.transforms}
    kept = "kv_cache", "calibration", "chip", "model_type", "pre_steps"
    rest = {name: getattr(plan, name) for name in kept}
    return _StoredPlan.model_validate({"steps": steps} | keywords | rest).model_dump()


def _from_stored(given: Any) -> Plan:
    if isinstance(given, Plan):
        return given
    stored = _StoredPlan.model_validate(given)
    steps = (Step(LayerConfig(**dict(s.choice)), s.include, s.exclude) for s in stored.steps)
    return Plan(
        steps=tuple(steps),
        transforms=transforms_from(dict(stored)),
        kv_cache=stored.kv_cache,
        calibration=stored.calibration,
        chip=stored.chip,
        model_type=stored.model_type,
        pre_steps=stored.pre_steps,
    )
