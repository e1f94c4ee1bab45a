"""Whether the float model is the one that was exported, and what lies outside their blocks."""

import os
from collections.abc import Mapping

from labkit.errors import LabError
from labkit.extras.checkpoints.matrices import relative_error
from labkit.extras.models.evaluating.faults import Fault, of_tensor
from labkit.extras.models.running.model import Model

_FEW = 4  # faults that are still worth a look each


def check_shapes(exact: Model, export: Model) -> None:
    theirs, ours = (_shapes(model) for model in (exact, export))
    if theirs == ours:
        return
    name = next(name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name))
    raise LabError(
        f"{exact.name} is not the model that was exported: {name} is "
        f"{theirs.get(name, 'absent')} there, and {ours.get(name, 'absent')} in the export. "
        "Give the float model that the export was made from."
    )


def check_finite(exact: Model, stage: str = "") -> None:
    """Refuse NaN or inf in a loaded stage of the float model, or in all that it has loaded."""
    for key, values in exact.module.get_submodule(stage).named_parameters(stage):
        if not values.is_meta and not all(bound.isfinite() for bound in values.aminmax()):
            raise LabError(
                f"The float model {shown_name(exact)} holds NaN or inf in {key}, so nothing can "
                "be judged against it. Download or copy the float model again."
            )


def shown_name(model: Model) -> str:
    """Return a hub name whole, and a folder's name without the folders above it."""
    is_path = os.path.isabs(model.name) or os.path.exists(model.name)
    return os.path.basename(os.path.abspath(model.name)) if is_path else model.name


def outside_blocks(exact: Model, export: Model) -> dict[str, Fault]:
    """Embeddings, the final norm and the head, which both models have loaded by now."""
    blocks = tuple(f"{stage}." for stage in export.stages)
    found, seen = {}, set()
    for key, values in export.module.named_parameters(remove_duplicate=False):
        if key.startswith(blocks) or key not in exact.weights or export.weights[key] in seen:
            continue
        seen.add(export.weights[key])
        if fault := of_tensor(values, exact.module.get_parameter(key)):
            found[key.removesuffix(".weight")] = fault
    return found


def mismatch(exact: Model, export: Model, found: Mapping[str, Fault]) -> str:
    """Why the faults say nothing about single layers, or "" if they do."""
    name = shown_name(exact)
    theirs, ours = (model.module.get_input_embeddings().weight for model in (exact, export))
    if len(found) > _FEW and of_tensor(ours, theirs):
        if relative_error(ours.norm(dim=1), theirs.norm(dim=1)) < 0.02:
            return "the export looks rotated, as by QuaRot: its embeddings keep only their lengths"
        return f"the export's embeddings and layers are not those of {name}"
    if sum(fault.unexplained for fault in found.values()) > max(_FEW, len(exact.layers) / 4):
        return f"many of the export's layers are rotated or scrambled, or not from {name}"
    return ""


def _shapes(model: Model) -> dict[str, list[int]]:
    named = model.module.named_parameters(remove_duplicate=False)
    return {name: list(p.shape) for name, p in named if not name.endswith(".bias")}
