"""A plan: a scheme for each fused group, with smoothing and the KV cache, and its files.

The files are msModelSlim's YAML and the calibration texts beside it. Inside a stored survey or
tuning, a plan is JSON.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict
from pydantic_core import core_schema

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import Architecture, architecture_of
from labkit.extras.models.layers import is_linear
from labkit.extras.models.model import Model
from labkit.extras.models.modelslim import (
    CACHE_QCONFIG,
    FORMATS,
    IMAGES,
    METHODS,
    MULTIMODAL_API,
    SUBGRAPHS,
    TEXT_API,
    DynamicCache,
    IterSmooth,
    LinearQConfig,
    LinearQuant,
    PlanDocument,
    Process,
    QConfig,
    modelled_alpha,
    refuse_unmodelled,
    step_objection,
    ungrouped,
    unmodelled,
)
from labkit.extras.models.recipe_files import find_dataset, recipe_file
from labkit.extras.models.sharing import digest
from labkit.extras.models.texts import Entry, texts_of
from labkit.files import documents
from labkit.files.documents import validated
from labkit.files.readers import safetensors
from labkit.files.writing import SEAL, check_replaceable, destination, write_files
from labkit.quant.layer_config import LayerConfig
from labkit.quant.transforms import Transforms, transform_keywords, transforms_from
from labkit.quant.transforms.smoothing import Smoothing
from labkit.quant.weights import WeightMethod, needs_hessian

VERSION = 2  # 1 has no pre-steps, and may name layers as transformers does


@dataclass(frozen=True)
class Step:
    """One of msModelSlim's linear_quant steps. The patterns are the shell's."""

    config: LayerConfig
    include: tuple[str, ...] = ("*",)
    exclude: tuple[str, ...] = ()

    def takes(self, layer: str) -> bool:
        """Return whether the step's patterns include the layer, and do not exclude it."""
        return matches(layer, self.include) and not matches(layer, self.exclude)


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
        known = {*names, *model.architecture.float_patterns}
        unknown = (pattern for pattern in dict.fromkeys(patterns) if pattern not in known)
        return [pattern for pattern in unknown if not any(fnmatchcase(n, pattern) for n in names)]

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
        return write_plan(self, Path(path))


def matches(layer: str, patterns: Sequence[str]) -> bool:
    """Return whether any of the shell patterns names the layer."""
    # Lists of exact names are long, and fnmatch is slow.
    wild = (pattern for pattern in patterns if "*" in pattern or "?" in pattern or "[" in pattern)
    return layer in patterns or any(fnmatchcase(layer, pattern) for pattern in wild)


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


def check_plan_path(path: Path, sources: Sequence[Path] = ()) -> None:
    """Refuse now what saving a plan of texts from `sources` would refuse after a long search."""
    path = _usable(Path(os.path.realpath(destination(path))))
    dataset = _calibration_path(path)
    check_replaceable([path] if dataset in sources else [path, dataset])


def write_plan(plan: Plan, path: Path) -> list[Path]:
    """Write the YAML and the calibration data, and return their paths in that order."""
    path = _usable(Path(os.path.realpath(destination(path))))
    if not plan.calibration or not all(plan.calibration):
        raise LabError(
            "The plan has no calibration text, or an empty one, and msModelSlim needs some. "
            "Use dataclasses.replace(plan, calibration=texts)."
        )
    dataset, data = _calibration_path(path), _data_bytes(plan)
    if dataset in plan.sources and dataset.is_file() and dataset.read_bytes() != data:
        dataset = path.with_suffix(f".calibration-{digest(plan.calibration)[:8]}.json")
    write_files({dataset: data, path: _yaml_bytes(plan, dataset)}, like=plan.sources)
    return [path, dataset]


def plan_files(plan: Plan, path: Path) -> dict[Path, bytes]:
    """Return the calibration data, if the plan has any, and then the YAML that names it."""
    dataset = _calibration_path(_usable(path))
    data = {dataset: _data_bytes(plan)} if plan.calibration else {}
    return data | {path: _yaml_bytes(plan, dataset)}


def _usable(path: Path) -> Path:
    if path.suffix not in (".yaml", ".yml"):
        raise LabError(f"A plan's name must end in .yaml or .yml, but is {path.name!r}.")
    return path


def _calibration_path(path: Path) -> Path:
    return path.with_suffix(".calibration.json")


def _data_bytes(plan: Plan) -> bytes:
    if not all(isinstance(text, str) for text in plan.calibration):
        raise LabError("msModelSlim reads no chats, so a saved plan holds none. Export this one.")
    return documents.dump_json(plan.calibration).encode()


def _yaml_bytes(plan: Plan, dataset: Path) -> bytes:
    """Return the YAML. It names no folder, so the two files can be moved together."""
    document = plan_document(plan, dataset.name)
    text = _comment(plan, dataset) + yaml.safe_dump(document, sort_keys=False)
    return f"{text}# {SEAL}\n".encode()


def plan_document(plan: Plan, dataset: str = "plan.calibration.json") -> dict[str, Any]:
    """Return what the plan's YAML holds, with `dataset` as the name of its calibration data."""
    label = documents.stamp("plan", VERSION) | {"chip": plan.chip, "model_type": plan.model_type}
    multimodal = architecture_of(plan.model_type).adapter.multimodal
    return {
        "apiversion": MULTIMODAL_API if multimodal else TEXT_API,
        "metadata": {"label": label | {"calibration": dataset} if multimodal else label},
        "spec": {
            "dataset": IMAGES if multimodal else dataset,
            "process": _processes_of(plan),
            "save": [{"type": "ascendv1_saver", "part_file_size": 4}],
        },
    }


def _comment(plan: Plan, dataset: Path) -> str:
    lines = [
        "A labkit plan, in msModelSlim's format. To export it:",
        "labkit export MODEL --plan THIS_FILE --out FOLDER",
    ]
    adapter = architecture_of(plan.model_type).adapter.name
    lines.append(f"msModelSlim's own command takes it with --model_type {adapter} in this folder.")
    if not plan.calibration:
        lines.append(
            f"Its texts were left out. Export it with its inputs, or write {dataset.name!r} as a "
            "JSON list of texts."
        )
    return "".join(f"# {line}\n" for line in lines)


def _processes_of(plan: Plan) -> list[dict[str, Any]]:
    """Return the plan as the list under spec.process."""
    for transform in plan.transforms:
        if not isinstance(transform, Smoothing):
            raise LabError(
                f"{transform.keyword} is not exportable. "
                "Make the plan without it, or smooth instead."
            )
    processes = [step.process for step in plan.smoothed_by_exporter().pre_steps]
    # A step leaves layers that return float32, and a 16-bit model cannot run again after that. So
    # all that needs a run is one group. The later steps do not disturb what it measures.
    linear = [_linear_quant(step, architecture_of(plan.model_type)) for step in plan.steps]
    run = max((n for n, step in enumerate(plan.steps, 1) if needs_data(step.config)), default=0)
    together = linear[:run]
    if plan.kv_cache:
        qconfig = CACHE_QCONFIG.model_dump(exclude_defaults=True)
        together.append({"type": "dynamic_cache", "qconfig": qconfig, "include": ["*"]})
    if together:
        processes.append({"type": "group", "configs": together})
    return processes + linear[run:]


def _linear_quant(step: Step, architecture: Architecture) -> dict[str, Any]:
    if objection := export_objection(step.config):
        raise LabError(f"The plan is not exportable: {objection}")
    linear = {
        "qconfig": _quantizers(step.config).model_dump(exclude_defaults=True),
        "include": list(step.include),
        "exclude": [*step.exclude, *architecture.float_patterns],
    }
    validated(LinearQuant, linear, f"The plan's {step.config.label} step")
    return {"type": "linear_quant", **linear}


def _quantizers(config: LayerConfig) -> LinearQConfig:
    act_dtype, act_scope, dtype, scope = FORMATS[config.recipe]
    weight = QConfig(scope=scope, dtype=dtype, symmetric=True, method=METHODS[config.method])
    if act_dtype == "float":
        return LinearQConfig(weight=weight)
    symmetric = not (config.asymmetric and act_scope == "per_tensor")
    act = QConfig(scope=act_scope, dtype=act_dtype, symmetric=symmetric, method="minmax")
    return LinearQConfig(act=act, weight=weight)


def needs_data(config: LayerConfig) -> bool:
    """Say whether quantizing a layer this way takes calibration."""
    return config.definition.scheme.is_static or needs_hessian(config.method)


def read_plan(name: str | os.PathLike[str]) -> Plan:
    """Read a YAML or a shipped recipe. Without its dataset of texts, it has no calibration."""
    path = recipe_file(name)
    refuse_unmodelled(given := documents.read_yaml(path), path)
    document = validated(PlanDocument, given, path)
    label = document.metadata.label
    if label.format == "labkit-plan":
        documents.check_stamp(label.model_dump(), "plan", VERSION, path)
    plan = _plan_of(document.spec.process, architecture_of(label.model_type), path)
    plan = replace(plan, chip=label.chip, model_type=label.model_type)
    dataset = find_dataset(label.calibration or document.spec.dataset, path)
    if dataset is None or not dataset.is_file():
        return plan
    texts = tuple(texts_of(dataset, "calibration"))
    return replace(plan, calibration=texts, sources=(dataset.resolve(),))


def _plan_of(processes: list[Process], architecture: Architecture, source: object) -> Plan:
    """Return the plan that the list under spec.process stands for."""
    steps: list[Step] = []
    before: list[PreStep] = []
    kv_cache = False
    for process in ungrouped(processes, source):
        where, settings = f"The {process.type} step of {source}", process.model_extra or {}
        if reason := step_objection(process.model_dump()):
            raise unmodelled(where, reason)
        if process.type == "linear_quant":
            steps.append(_step(validated(LinearQuant, settings, where), architecture, where))
        elif process.type == "dynamic_cache":
            cache = validated(DynamicCache, settings, where).qconfig
            if cache != CACHE_QCONFIG:
                raise unmodelled(where, f"is {cache}, but a plan's KV cache is {CACHE_QCONFIG}")
            kv_cache = True
        elif steps or kv_cache:
            raise unmodelled(where, "comes after quantizing, but in a plan it must come first")
        else:
            before.append(PreStep(process.type, settings))
    # Smoothing alone is modelled, so that such a plan needs no exporter.
    if len(before) == 1 and (alpha := modelled_alpha(before[0].process)):
        return Plan(tuple(steps), (Smoothing(alpha),), kv_cache)
    return Plan(tuple(steps), kv_cache=kv_cache, pre_steps=tuple(before))


def _step(linear: LinearQuant, architecture: Architecture, where: str) -> Step:
    every = (LayerConfig(*parts) for parts in product(FORMATS, METHODS, (False, True)))
    exportable = (config for config in every if not export_objection(config))
    config = next((c for c in exportable if _quantizers(c) == linear.qconfig), None)
    if config is None:
        raise unmodelled(
            where,
            f"has weights {linear.qconfig.weight} and activations {linear.qconfig.act}, "
            f"but a plan's recipes are {', '.join(FORMATS)}",
        )
    # Writing adds these again.
    exclude = tuple(name for name in linear.exclude if name not in architecture.float_patterns)
    return Step(config, tuple(linear.include), exclude)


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
