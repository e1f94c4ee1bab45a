"""A plan's files: msModelSlim's YAML, and the calibration texts beside it."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, RootModel

from labkit.data import documents
from labkit.errors import LabError
from labkit.models.plans.exportable import adapter_for
from labkit.models.plans.plan import Plan
from labkit.models.plans.spec import Spec, plan_of, processes_of

VERSION = 1
MAX_YAML_BYTES = 2**22
_REFUSED_IN_PATHS = re.compile(r"[^A-Za-z0-9_./-]")  # by msModelSlim's get_valid_path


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


class Line(BaseModel):
    inputs_pretokenized: str


def write_plan(plan: Plan, path: Path) -> list[Path]:
    """Returns the paths of the YAML and of the calibration data."""
    files = plan_files(plan, plan_destination(path))
    for target in reversed(files):  # so that no YAML names data that is not there
        documents.write_file(target, files[target])
    return list(files)


def plan_destination(path: Path) -> Path:
    """The absolute path, if a plan may be written there. Ask before a long search."""
    path = _usable(Path(os.path.realpath(os.path.expanduser(path))))
    taken = [target for target in (path, _calibration_path(path)) if os.path.exists(target)]
    if taken and not _is_plan(path):
        raise LabError(f"{taken[0]} exists and is not part of a labkit plan. Choose another name.")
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
    comment = (
        "# A labkit plan. To export it, run this, with --device cpu where there is no NPU:\n"
        f"# msmodelslim quant --model_type {adapter_for(plan.model_type).name} "
        f"--model_path MODEL --save_path OUT --config_path {path}\n"
    )
    return {
        path: (comment + yaml.safe_dump(document, sort_keys=False)).encode(),
        dataset: documents.dump_json(plan.calibration).encode(),
    }


def read_plan(path: Path) -> Plan:
    """From labkit's YAML or anyone's. Without its dataset, the plan has no calibration."""
    path = documents.existing(path)
    document = _read_document(path)
    label = document.metadata.label
    if label.format == "labkit-plan":
        with documents.stored(label.model_dump(), "plan", VERSION, path):
            pass
    plan = plan_of(document.spec.process, path)
    calibration = _read_calibration(Path(document.spec.dataset), path.parent)
    return replace(plan, calibration=calibration, chip=label.chip, model_type=label.model_type)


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
    if path is None:
        return ()
    text = documents.read_text(path)
    if path.suffix != ".json":
        rows = (documents.parse_json(row, path) for row in text.split("\n") if row.strip())
        return tuple(documents.validated(Line, row, path).inputs_pretokenized for row in rows)
    try:
        texts = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise LabError(f"{path} is not valid JSON, or was cut short: {error}.") from None
    return tuple(documents.validated(RootModel[list[str]], texts, path).root)


def _is_plan(path: Path) -> bool:
    try:
        return _read_document(path).metadata.label.format == "labkit-plan"
    except LabError:
        return False


def _calibration_path(path: Path) -> Path:
    return path.with_suffix(".calibration.json")


def _usable(path: Path) -> Path:
    if path.suffix not in (".yaml", ".yml"):
        raise LabError(f"A plan's name must end in .yaml or .yml, but is {path.name!r}.")
    if refused := _REFUSED_IN_PATHS.search(str(path)):
        raise LabError(
            f"msModelSlim refuses the {refused[0]!r} in {path}. "
            "Choose a path with only English letters, digits and _ . / -"
        )
    return path
