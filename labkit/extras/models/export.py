"""Export a plan with the real msModelSlim, and prove the result."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.ascend.chips import CHIPS
from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.checkpoints.audit import audit
from labkit.extras.checkpoints.folder import read_config, read_folder
from labkit.extras.checkpoints.report import AuditReport
from labkit.extras.models.exporter import environment, run_exporter
from labkit.extras.models.exporter.datasets import DATASET_KEYS, is_multimodal
from labkit.extras.models.exporter.plan_check import check_plan
from labkit.extras.models.exporter.running import (
    appearing,
    check_adapter,
    check_unused,
    exporter_device,
)
from labkit.extras.models.exporter.staging import model_folder, with_weights
from labkit.extras.models.loading import loading, tokenizer_of
from labkit.extras.models.plan import Plan
from labkit.extras.models.plan_yaml import plan_document
from labkit.extras.models.recipe_files import find_dataset, recipe_file, shipped_data
from labkit.extras.models.texts import Entry, Text, as_strings, texts_of
from labkit.extras.models.tune_result import Tuned, as_tuned
from labkit.files import documents
from labkit.torch_defaults import standard_defaults

PlanLike = Tuned | Plan | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Exported:
    """An export whose layers got what the plan said, with its audit."""

    folder: Path
    layers: dict[str, str]  # each linear layer's tag
    size_bytes: int
    audit: AuditReport
    origin: str  # what made it, and where
    log: Path
    notes: tuple[str, ...]

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def faulty(self) -> bool:
        """Say whether the audit found an error."""
        return bool(self.audit.errors)

    def __repr__(self) -> str:
        counts = Counter(self.layers.values()).most_common()
        lines = [
            f"Wrote {self.folder}, {self.size_bytes / 1e6:,.1f} MB, with {self.origin}.",
            f"Its linear layers: {', '.join(f'{count:,} {tag}' for tag, count in counts)}.",
            *self.notes,
            f"The audit: {self.audit!r}",
            f"The exporter's log is {self.log}",
        ]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Return the result, for JSON."""
        plain = {name: getattr(self, name) for name in ("layers", "size_bytes", "origin", "notes")}
        paths = {"folder": str(self.folder), "log": str(self.log)}
        return paths | plain | {"faulty": self.faulty, "audit": self.audit.to_dict()}


@standard_defaults()
def export(
    model: str | os.PathLike[str],
    plan: PlanLike,
    out: str | os.PathLike[str],
    *,
    calibration: Text = None,
    adapter: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> Exported:
    """Quantize a model with msModelSlim, check each layer against the plan, and audit the result.

    `model` is a Hugging Face name or a folder, and `out` a new or empty folder. `plan` is a tuning
    or its .json, a YAML, or the name of a recipe that msModelSlim ships. `calibration` replaces
    the plan's texts. `adapter` is the tool's --model_type, by default the family's. `device` is
    "cpu", "npu" or "npu:N"; the default is an NPU if there is one.
    """
    folder = check_unused(out)
    environment.require_installed()
    document, entries = _recipe(plan, has_texts=calibration is not None)
    if calibration is not None:
        entries = _filled(calibration)
    label = _label(document)
    if (chip := label.get("chip") or None) not in (None, *CHIPS):
        raise LabError(f"The plan's chip is {chip!r}, but must be one of {', '.join(CHIPS)}.")
    device = exporter_device(device)
    source = model_folder(model)
    if folder.is_relative_to(source.resolve()):
        raise LabError(f"{out} is inside the model's folder, which stays as it is. Choose another.")
    config = read_config(source)
    model_type, usual = config.model_type, architecture_of(config.model_type).adapter
    made_for = str(label.get("model_type") or model_type)  # of a vision model, its language part
    if made_for.removesuffix("_text") != model_type.removesuffix("_text"):
        raise LabError(
            f"The plan is for a {made_for} model, and {model} is a {model_type}. Tune this one."
        )
    adapter = adapter or usual.name
    if adapter == usual.name and (reason := usual.objection(config.document, trust_remote_code)):
        raise LabError(reason)
    check_adapter(adapter, config)
    texts: Sequence[str] = ()
    if entries:
        with loading(str(model)) as transformers:
            texts = as_strings(tokenizer_of(transformers, str(source), trust_remote_code), entries)
    with appearing(folder) as whole:
        source = with_weights(model)  # last, so that a refusal costs no long download
        run = run_exporter(
            source, document, texts, whole, adapter, trust_remote_code, device=device
        )
        try:
            layers, notes = check_plan(read_folder(whole), document)
            report = audit(whole, chip=chip)
        except LabError as error:
            message = f"{error}\nNothing was written. msModelSlim's log is {run.log}"
            raise LabError(message) from None
    report.folder = folder.resolve()  # it was audited before it got its name
    if run.stood_in:
        notes.append("The adapter asks for an NPU by name. The CPU stood in for it.")
    if texts and is_multimodal(document):
        notes.append("Each calibration text came with one of msModelSlim's own images.")
    origin = (
        f"msModelSlim {environment.VERSION}'s {adapter} adapter ({', '.join(run.packages)}) "
        f"on {'the CPU' if run.device == 'cpu' else run.device}"
    )
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    return Exported(folder, layers, size, report, origin, run.log, tuple(notes))


def _recipe(plan: PlanLike, has_texts: bool) -> tuple[dict[str, Any], Sequence[Entry]]:
    """Return a plan's YAML document, and its texts unless they are among the tool's own."""
    if isinstance(plan, str | os.PathLike):
        file = recipe_file(plan)
        if file.suffix.lower() != ".json":
            return _yaml_recipe(file, has_texts)
        plan = as_tuned(file)
    chosen = plan.plan if isinstance(plan, Tuned) else plan
    if not isinstance(chosen, Plan):
        raise LabError(
            f"plan is a {type(plan).__name__}. Give a tuning, a YAML, or a recipe's name."
        )
    if not chosen.calibration and not has_texts:
        raise LabError("The plan's calibration texts were not found. Give them as --calibration.")
    return plan_document(chosen), chosen.calibration


def _yaml_recipe(file: Path, has_texts: bool) -> tuple[dict[str, Any], Sequence[Entry]]:
    document = documents.read_yaml(file)
    if not isinstance(document, dict) or not isinstance(document.get("spec"), dict):
        raise LabError(f"{file} has no `spec`, so it is no recipe of msModelSlim's.")
    if has_texts:
        return document, ()
    spec = dict(document["spec"])
    label = _label(document)
    if label.get("calibration"):
        spec["dataset"] = label["calibration"]  # a vision model's `dataset` names images
    for key in spec.keys() & set(DATASET_KEYS):
        if spec[key]:
            spec[key] = _dataset(str(spec[key]), file)
    own = Path(spec.get("dataset") or "")
    if own.is_absolute() and own.is_dir() and not is_multimodal(document):
        raise LabError(f"{file.name} calibrates on a folder, {own}. Name a file of texts or chats.")
    holds_texts = own.is_absolute() and own.is_file() and own.stem != "index"
    return document | {"spec": spec}, _filled(own) if holds_texts else ()


def _filled(calibration: Text) -> list[Entry]:
    """Return the texts and chats. Given none, the tool would quietly take its own."""
    entries = [entry for entry in texts_of(calibration, "calibration") if entry]
    if not entries:
        raise LabError("The calibration data holds no text. Give a few hundred tokens or more.")
    return entries


def _dataset(name: str, recipe: Path) -> str:
    """Return the whole path of a recipe's data, or just the name of a set that the tool ships."""
    if place := find_dataset(name, recipe):
        return name if place == shipped_data(name) else str(place)
    raise LabError(
        f"{recipe.name} calibrates on {name}, which is neither beside it nor among msModelSlim's "
        "own data. Give texts as --calibration."
    )


def _label(document: dict[str, Any]) -> dict[str, Any]:
    """Return what labkit wrote about its own plan. Anyone else's label may hold anything."""
    metadata = document.get("metadata")
    label = metadata.get("label") if isinstance(metadata, dict) else None
    return label if isinstance(label, dict) and label.get("format") == "labkit-plan" else {}
