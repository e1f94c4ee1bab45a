"""A plan's files: msModelSlim's YAML, and the calibration texts beside it."""

import os
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from labkit.data import documents
from labkit.data.texts import read_texts
from labkit.data.writing import destination, holds, refuse_foreign, write_files
from labkit.errors import LabError
from labkit.models.plans.exportable import adapter_for
from labkit.models.plans.plan import Plan
from labkit.models.plans.spec import Spec, plan_of, processes_of
from labkit.quant.weights import needs_hessian

VERSION = 1
PLAN_MARK = rb"(?m)^ +format: labkit-plan\r?$"
MAX_YAML_BYTES = 2**22
_REFUSED_IN_PATHS = re.compile(r"[^A-Za-z0-9_./-]")  # by msModelSlim's get_valid_path
_ALLOWED = "only English letters, digits and _ . / -"


class Label(BaseModel):
    """msModelSlim lets metadata.label hold anything."""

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
    """Returns the paths of the YAML and of the calibration data."""
    path = plan_destination(path)
    # msModelSlim follows links, so only a copy gets round a folder that it refuses.
    refused = _REFUSED_IN_PATHS.search(str(path.parent))
    named = plan_files(plan, Path(path.name) if refused else path)
    files = {path.with_name(target.name): data for target, data in named.items()}
    write_files(files, lambda _: holds(path, PLAN_MARK))
    if refused:
        warnings.warn(
            f"msModelSlim refuses the {refused[0]!r} in {path.parent}. Copy the plan's two files "
            f"to a folder whose path has {_ALLOWED}, and run it there.",
            stacklevel=3,
        )
    return list(files)


def plan_destination(path: Path) -> Path:
    """The absolute path, if a plan may be written there. Ask before a long search."""
    path = Path(os.path.realpath(destination(path)))
    _usable(Path(path.name))
    refuse_foreign([path, _calibration_path(path)], lambda _: holds(path, PLAN_MARK))
    return path


def plan_files(plan: Plan, path: Path) -> dict[Path, bytes]:
    """The YAML and the data, unwritten. With a bare name, run msModelSlim in their folder."""
    dataset = _calibration_path(_usable(path))
    processes = processes_of(plan)
    if not plan.calibration or not all(plan.calibration):
        raise LabError(
            "The plan has no calibration text, or an empty one, and msModelSlim needs some. "
            "Use dataclasses.replace(plan, calibration=texts)."
        )
    label = documents.stamp("plan", VERSION) | {"chip": plan.chip, "model_type": plan.model_type}
    document = {
        "apiversion": "modelslim_v1",
        "metadata": {"label": label},
        "spec": {
            "dataset": str(dataset),
            "process": processes,
            "save": [{"type": "ascendv1_saver", "part_file_size": 4}],
        },
    }
    return {
        path: (_comment(plan, path) + yaml.safe_dump(document, sort_keys=False)).encode(),
        dataset: documents.dump_json(plan.calibration).encode(),
    }


def read_plan(path: Path) -> Plan:
    """From labkit's YAML or anyone's. Without its dataset, the plan has no calibration."""
    path = documents.existing(path)
    document = _read_document(path)
    label = document.metadata.label
    if label.format == "labkit-plan":
        documents.check_stamp(label.model_dump(), "plan", VERSION, path)
    plan = plan_of(document.spec.process, path)
    calibration = _read_calibration(Path(document.spec.dataset), path.parent)
    return replace(plan, calibration=calibration, chip=label.chip, model_type=label.model_type)


def _comment(plan: Plan, path: Path) -> str:
    place = "" if path.is_absolute() else " in the folder of this file and its data"
    lines = [
        f"A labkit plan. To export it, run this{place}:",
        f"python -m msmodelslim.cli quant --model_type {adapter_for(plan.model_type).name} "
        f"--model_path MODEL --save_path OUT --config_path {path}",
        f"Every path must have {_ALLOWED}",
        "Without an NPU, add --device cpu.",
    ]
    if plan.smooth or any(needs_hessian(step.choice.method) for step in plan.steps):
        lines.append(
            "On a CPU, for a 16-bit model, put labkit's scripts/run_msmodelslim.py in place of "
            "-m msmodelslim.cli."
        )
    return "".join(f"# {line}\n" for line in lines)


def _read_document(path: Path) -> Document:
    if len(documents.read_head(path, MAX_YAML_BYTES + 1)) > MAX_YAML_BYTES:
        raise LabError(f"{path} is over a plan's limit of {MAX_YAML_BYTES >> 20} MiB.")
    text = documents.read_text(path)
    try:
        document = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise LabError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return documents.validated(Document, document, path)


def _read_calibration(dataset: Path, folder: Path) -> tuple[str, ...]:
    path = next(filter(os.path.isfile, (folder / dataset, folder / dataset.name)), None)
    return () if path is None else tuple(read_texts(path))


def _calibration_path(path: Path) -> Path:
    return path.with_suffix(".calibration.json")


def _usable(path: Path) -> Path:
    if path.suffix not in (".yaml", ".yml"):
        raise LabError(f"A plan's name must end in .yaml or .yml, but is {path.name!r}.")
    if refused := _REFUSED_IN_PATHS.search(str(path)):
        raise LabError(f"msModelSlim refuses the {refused[0]!r} in {path}. Use {_ALLOWED}")
    return path
