"""A plan's files: msModelSlim's YAML, and the calibration texts beside it."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict

from labkit.errors import LabError
from labkit.extras.models.plans.exportable import adapter_for
from labkit.extras.models.plans.plan import Plan
from labkit.extras.models.plans.spec import Spec, plan_of, processes_of
from labkit.extras.models.sharing import digest
from labkit.extras.models.text_files import read_texts
from labkit.files import documents
from labkit.files.writing import SEAL, check_replaceable, destination, write_files
from labkit.quant.weights import needs_hessian

VERSION = 1
_REFUSED_IN_PATHS = re.compile(r"[^A-Za-z0-9_./-]")  # by msModelSlim's get_valid_path
_ALLOWED = "only English letters, digits and _ . / -"


class Label(BaseModel):
    """msModelSlim lets metadata.label hold anything."""

    model_config = ConfigDict(protected_namespaces=())

    format: Any = None
    format_version: Any = None
    chip: str = ""
    model_type: str = ""


class Metadata(BaseModel):
    label: Label = Label()


class Document(BaseModel):
    """Other keys at the top are where people keep their anchors."""

    apiversion: Literal["modelslim_v1"]
    metadata: Metadata = Metadata()
    spec: Spec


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
    write_files({dataset: data, path: _yaml_bytes(plan, path, dataset)}, like=plan.sources)
    # msModelSlim follows links, so only a copy gets round a folder that it refuses.
    if refused := _REFUSED_IN_PATHS.search(str(path.parent)):
        warnings.warn(
            f"msModelSlim refuses the {refused[0]!r} in {path.parent}. Copy the plan's two files "
            f"to a folder whose path has {_ALLOWED}, and run it there.",
            stacklevel=3,
        )
    return [path, dataset]


def check_plan_path(path: Path, sources: Sequence[Path] = ()) -> None:
    """Refuse now what saving a plan of texts from `sources` would refuse after a long search."""
    path = _usable(Path(os.path.realpath(destination(path))))
    dataset = _calibration_path(path)
    check_replaceable([path] if dataset in sources else [path, dataset])


def plan_files(plan: Plan, path: Path) -> dict[Path, bytes]:
    """Return the calibration data, if the plan has any, and then the YAML that names it."""
    dataset = _calibration_path(_usable(path))
    data = {dataset: _data_bytes(plan)} if plan.calibration else {}
    return data | {path: _yaml_bytes(plan, path, dataset)}


def _data_bytes(plan: Plan) -> bytes:
    return documents.dump_json(plan.calibration).encode()


def _yaml_bytes(plan: Plan, path: Path, dataset: Path) -> bytes:
    """Return the YAML. It names no folder, so msModelSlim must be run in that of the two files."""
    label = documents.stamp("plan", VERSION) | {"chip": plan.chip, "model_type": plan.model_type}
    document = {
        "apiversion": "modelslim_v1",
        "metadata": {"label": label},
        "spec": {
            "dataset": dataset.name,
            "process": processes_of(plan),
            "save": [{"type": "ascendv1_saver", "part_file_size": 4}],
        },
    }
    text = _comment(plan, path, dataset) + yaml.safe_dump(document, sort_keys=False)
    return f"{text}# {SEAL}\n".encode()


def read_plan(path: Path) -> Plan:
    """From labkit's YAML or anyone's. Without its dataset, the plan has no calibration."""
    path = documents.existing(path)
    document = documents.validated(Document, documents.read_yaml(path), path)
    label = document.metadata.label
    if label.format == "labkit-plan":
        documents.check_stamp(label.model_dump(), "plan", VERSION, path)
    plan = plan_of(document.spec.process, path)
    plan = replace(plan, chip=label.chip, model_type=label.model_type)
    dataset = Path(document.spec.dataset)
    for place in (path.parent / dataset, path.parent / dataset.name):
        if os.path.isfile(place):
            return replace(plan, calibration=tuple(read_texts(place)), sources=(place.resolve(),))
    return plan


def _comment(plan: Plan, path: Path, dataset: Path) -> str:
    lines = [
        "A labkit plan. To export it, run this in the folder of this file and its data:",
        f"python -m msmodelslim.cli quant --model_type {adapter_for(plan.model_type).name} "
        f"--model_path MODEL --save_path OUT --config_path {path.name}",
        f"Every path must have {_ALLOWED}",
        "Without an NPU, add --device cpu.",
    ]
    if not plan.calibration:
        lines.append(
            f"Its texts were left out. Export it with its inputs, or write {dataset.name} as a "
            "JSON list of texts."
        )
    if plan.smooth or any(needs_hessian(step.choice.method) for step in plan.steps):
        lines.append(
            "On a CPU, for a 16-bit model, put labkit's scripts/run_msmodelslim.py in place of "
            "-m msmodelslim.cli."
        )
    return "".join(f"# {line}\n" for line in lines)


def _calibration_path(path: Path) -> Path:
    return path.with_suffix(".calibration.json")


def _usable(path: Path) -> Path:
    if path.suffix not in (".yaml", ".yml"):
        raise LabError(f"A plan's name must end in .yaml or .yml, but is {path.name!r}.")
    if refused := _REFUSED_IN_PATHS.search(path.name):
        raise LabError(f"msModelSlim refuses the {refused[0]!r} in {path.name}. Use {_ALLOWED}")
    return path
