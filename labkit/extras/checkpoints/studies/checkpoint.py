"""How does a stored layer, as vllm-ascend would serve it, differ from what it should give?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.result import Table, db_text, measure
from labkit.explorer.study import Preset, Study, StudySettings, UnmetError, control
from labkit.extras.checkpoints.example import is_example
from labkit.extras.checkpoints.faults import CheckedMatrix
from labkit.extras.checkpoints.reader import Checkpoint, StoredLayer, open_checkpoint
from labkit.extras.checkpoints.served_layer import serve_stored
from labkit.files.readers import Shelf, safetensors
from labkit.files.samples import LAYERS, synthetic
from labkit.files.tensors import describe, read_dtype
from labkit.metrics import decibels, energy
from labkit.quant.budget import Budget, serving_budget
from labkit.quant.loaded_linear import LoadedLinear, run_anyway, serving_fault
from labkit.studies.core.data import ChipChoice, chip_control, finite_rows
from labkit.studies.core.layer import check_output_size
from labkit.studies.core.tokens import Accuracy, Lines, draw_lines, line_sqnr_db, token_health

_TOKENS = 72

_CLEARLY_LESS = 0.7  # of the error, for factors on the columns to count as smoothing


class Settings(StudySettings):
    layer: str = control(
        "", "Layer", "The first quantized layer, until you choose", of_file=True, role="data"
    )
    dtype: Literal["config", "float16", "bfloat16"] = control(
        "config", "Dtype", "What it is served in", of_file=True
    )
    chip: ChipChoice = chip_control()


@dataclass(frozen=True, eq=False)
class Causes(Table):
    cause: list[str]
    percent_of_output: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Served(Accuracy):
    largest_cause: str = measure("Largest cause")
    causes: Causes
    channels: Lines


def _checkpoint(context: Context) -> Checkpoint:
    if "folder" not in context.inputs:
        raise UnmetError("Give folder: an AscendV1, compressed-tensors or FP8 export.")
    return context.cached("index", None, lambda: open_checkpoint(context.inputs["folder"].value))


def _layer(context: Context, settings: Settings) -> StoredLayer:
    checkpoint = _checkpoint(context)
    name = settings.layer or next(iter(checkpoint.layers), "")
    if not name:
        folder = context.inputs["folder"].label
        raise LabError(f"{folder} has no quantized layers that can be read. Run `labkit audit`.")
    return context.cached("layer", name, lambda: checkpoint.layer(name))


def contents(context: Context, settings: Settings) -> Iterator[Tensor | str]:
    """Yield what decides the result, by which a record knows the checkpoint again."""
    layer = _layer(context, settings)
    yield from (repr(layer), dtype_name(layer.dtype))
    yield from (layer.tensors[part] for part in sorted(layer.tensors))
    weight, _ = _float_weight(context, layer)
    if weight is not None:
        yield weight


def run(context: Context, settings: Settings) -> Served:
    """Serve one stored layer, and split its error by cause."""
    layer = _layer(context, settings)
    name, folder = layer.name, context.inputs["folder"].label
    tag = _checkpoint(context).layers.get(name)
    dtype = layer.dtype if settings.dtype == "config" else read_dtype(settings.dtype)
    backend = context.backend(settings.chip, layer.placement(None, dtype).chip)
    quantized, placement = layer.quantized, layer.placement(backend.chip.name, dtype)
    warning, verb, calls = "", "served", "vllm-ascend's chain of operators"
    if fault := serving_fault(quantized, placement):
        warning = f"vllm-ascend could not serve this layer. {fault} "
        verb, calls = "run anyway", "the nearest calls that the operators accept"
        served = run_anyway(quantized, backend, dtype)
    else:
        served = serve_stored(quantized, backend, placement, layer.tensors.get("scale_bias"))
    if placement.kind == "routed expert":
        calls = "dense calls in place of the server's grouped matmul"
    x, source = _activations(context, layer)
    check_output_size(len(x), layer.shape[0])
    budget = serving_budget(served, layer.rows(x))
    weight, unseen = _float_weight(context, layer)
    reference, described = "meant", "what its exporter meant"
    if weight is not None:
        budget = _against_float(budget, served, layer.rows(x), weight)
        reference, described = "float", "the float weight"
    meant, terms, error = budget.reference, budget.terms, budget.error
    signal = energy(meant)
    if not error.isfinite().all():
        raise LabError(f"{name} gives NaN or inf in {dtype_name(dtype)}. Run `labkit audit`.")
    sizes = {term: 100 * math.sqrt(energy(part) / (signal or 1)) for term, part in terms.items()}
    largest, sqnr_db = max(sizes, key=lambda term: sizes[term]), decibels(signal, energy(error))
    signals, noises = meant.square(), error.square()
    by_channel = line_sqnr_db(signals.sum(0), noises.sum(0)).numpy()
    health = token_health(signals.sum(1), noises.sum(1))
    origin = f"{backend.label}, through {calls}"
    return Served(
        title=f"Served against {reference}: {name}",
        summary=f"{warning}This {tag} layer, {verb} in {dtype_name(dtype)}, has "
        f"{db_text(sqnr_db)} against {described}. {health.sentence()} "
        f"The largest cause is the {largest}.{unseen}",
        refusal=fault or "",
        origin=f"{origin}; the split by cause is modelled" if backend.measured else origin,
        data=f"{folder}, with {source}",
        sqnr_db=sqnr_db,
        median_token_sqnr_db=health.median_db,
        ruined_share=health.ruined_share,
        largest_cause=largest,
        causes=Causes(list(sizes), list(sizes.values())),
        channels=Lines(np.arange(len(by_channel)), by_channel),
    )


def _float_weight(context: Context, layer: StoredLayer) -> tuple[Tensor | None, str]:
    """Return the float weight, or else a sentence on what cannot be seen without it."""
    unseen = " A wrong scale or weight cannot be seen"
    if "against" not in context.inputs:
        return None, f"{unseen} without the float model: give its folder as against."

    def read() -> tuple[Tensor | None, str]:
        source = _read_source(context.inputs["against"].value)
        try:
            return _smoothed_weight(_checkpoint(context), layer.name, source), ""
        except IncomparableError as reason:
            return None, f"{unseen} in this layer alone, as {reason}: run labkit evaluate."

    return context.cached("float weight", layer.name, read)


class IncomparableError(LabError):
    """The layer alone does not tell the exporter's own changes from damage."""


def _read_source(path: Path) -> Shelf:
    """Open a float model's folder, or one safetensors file."""
    return safetensors.read_folder(path) if path.is_dir() else safetensors.read(path)


def _smoothed_weight(checkpoint: Checkpoint, name: str, source: Shelf) -> Tensor:
    """Return the weight [N, K] that a sound layer would stand for, in float32."""
    layers, stored = checkpoint.folder.layers, _stored(checkpoint, name)
    weight = _read(source, name, stored.values)
    architecture = checkpoint.folder.architecture
    if norm := architecture.norm_before(name, layers):
        ours = layers[norm]["weight"].load().float()
        weight = weight * (_read(source, norm, ours) / ours).nan_to_num(1, 1, 1)
    if not stored.values.any() or not stored.values.isfinite().all():
        return weight
    if not stored.has_signs_of(weight):
        raise IncomparableError("it is rotated, scrambled or from another model")
    is_tied = _is_smoothed(stored, weight)
    if reader := architecture.reader_of(name, layers):
        second = _stored(checkpoint, reader)
        is_tied |= _is_smoothed(second, _read(source, reader, second.values))
    if is_tied:
        raise IncomparableError("smoothing ties its scale to another layer's")
    return weight


def _stored(checkpoint: Checkpoint, name: str) -> CheckedMatrix:
    layer = checkpoint.layer(name)
    if name in checkpoint.layers:
        return CheckedMatrix.of(layer.quantized)
    weight = layer.tensors["weight"].float()
    return CheckedMatrix(weight, weight.new_zeros(1, 1))


def _read(source: Shelf, name: str, like: Tensor) -> Tensor:
    fix = "Give as `against` the float model that the export was made from."
    if f"{name}.weight" not in source:
        raise LabError(f"The float model has no {name}.weight. {fix}")
    weight = source[f"{name}.weight"]()
    if weight.shape != like.shape or not weight.is_floating_point() or weight.itemsize == 1:
        raise LabError(
            f"The float model's {name}.weight is {describe(weight)}, where floats of "
            f"{list(like.shape)} are needed. {fix}"
        )
    if not weight.isfinite().all():
        raise LabError(f"The float model holds NaN or inf in {name}.weight. Copy it again.")
    return weight.float()


def _is_smoothed(stored: CheckedMatrix, weight: Tensor) -> bool:
    """Say whether factors on the columns explain what those on the rows, its scales, do not."""
    by_row = weight * stored.row_factors(weight)[:, None]
    by_both = by_row * stored.column_factors(by_row)
    return bool((stored.values - by_both).norm() < _CLEARLY_LESS * (stored.values - by_row).norm())


def _against_float(budget: Budget, served: LoadedLinear, x: Tensor, weight: Tensor) -> Budget:
    """Add what the exporter lost to what serving changes."""
    rows, weight = x.to(served.dtype), weight.double()
    meant_x = served.layer.meant_activations(rows)
    terms = {"stored weight": meant_x @ (served.layer.meant_weight() - weight).T}
    if served.layer.scheme.activations != "float":
        terms["quantized input"] = (meant_x - rows.double()) @ weight.T
    lost = sum(terms.values())
    return Budget(budget.reference - lost, budget.error + lost, terms | budget.terms)


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    """Return the names of the checkpoint's quantized layers, for the menu."""
    return {"layer": list(_checkpoint(context).layers)}


def _activations(context: Context, layer: StoredLayer) -> tuple[Tensor, str]:
    if given := context.inputs.get("x"):
        return finite_rows(given.value, "x"), f"{given.label} ({describe(given.value)})"
    x = synthetic("normal", (_TOKENS, layer.shape[1])).float()
    if static := layer.quantized.static:
        x *= 32 * static.input_scale  # four deviations then fill the calibrated range
    return x, f"synthetic normal x ({describe(x)})"


def cause_bars(result: Served, axes: Axes) -> Frame:
    """Draw how much each cause changes the output."""
    names, sizes = result.causes.cause, result.causes.percent_of_output
    notes = [f"{size:.3g}%" if size > 1e-9 else "none" for size in sizes]
    colours = [RED if name == result.largest_cause else BLUE for name in names]
    y = marks.bars(axes, names, sizes, notes, colours)
    return Frame(
        "What changes the output", Scale("RMS change (% of the output's)", from_zero(sizes)), y
    )


def by_channel(result: Served, axes: Axes) -> Frame:
    """Draw the SQNR of each output channel."""
    return draw_lines(axes, result.channels, len(result.channels.index), "output channel")


def suits_presets(context: Context) -> bool:
    """Say whether the only input is the unchanged example checkpoint."""
    folder = context.inputs.get("folder")
    if folder is None or len(context.inputs) > 1:
        return False
    return context.cached("is example", None, lambda: is_example(folder.value, "bfloat16"))


PRESETS = [
    Preset(
        "Asymmetric W8A16",
        "The file subtracts its offset and the operator adds it, so the served output is far off.",
        {"layer": LAYERS["mild"]},
    ),
    Preset(
        "Static W8A8",
        "The server multiplies by a reciprocal held in bfloat16, which moves some codes.",
        {"layer": LAYERS["outlier-channels"]},
    ),
    Preset(
        "Dynamic W8A8",
        "Served nearly as meant: the largest change is the cast of the output.",
        {"layer": LAYERS["outlier-tokens"]},
    ),
]
STUDY = Study(
    "checkpoint", Settings, run, [[cause_bars, by_channel]], ("x",), ("folder", "against"),
    presets=PRESETS, suits_presets=suits_presets, choices=choices, contents=contents,
)  # fmt: skip
