"""Writes a plan as msModelSlim's YAML, with its calibration texts beside it, and reads it back."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import Architecture, architecture_of
from labkit.extras.models.modelslim import (
    CACHE_QCONFIG,
    FORMATS,
    IMAGES,
    METHODS,
    MULTIMODAL_API,
    TEXT_API,
    DynamicCache,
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
from labkit.extras.models.plan import Plan, PreStep, Step, export_objection, needs_data
from labkit.extras.models.recipe_files import find_dataset, recipe_file
from labkit.extras.models.sharing import digest
from labkit.extras.models.texts import texts_of
from labkit.files import documents
from labkit.files.documents import validated
from labkit.files.writing import SEAL, check_replaceable, destination, writable_folder, write_files
from labkit.quant.layer_config import LayerConfig
from labkit.quant.transforms.smoothing import Smoothing

VERSION = 2  # 1 has no pre-steps, and may name layers as transformers does


def check_plan_path(path: Path, sources: Sequence[Path] = ()) -> None:
    """Refuse now what saving a plan of texts from `sources` would refuse after a long search."""
    path = _usable(Path(os.path.realpath(destination(path))))
    writable_folder(path)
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
