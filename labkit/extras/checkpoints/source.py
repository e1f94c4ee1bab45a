"""The float weight that a stored layer was made from, as the exporter's smoothing left it."""

from pathlib import Path

from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints.matrices import Stored
from labkit.extras.checkpoints.reader import Checkpoint
from labkit.extras.checkpoints.wiring import norm_before, reader_of
from labkit.files.readers import Shelf, safetensors
from labkit.files.tensors import describe

_CLEARLY_LESS = 0.7  # of the error, for factors on the columns to count as smoothing


class IncomparableError(LabError):
    """The layer alone does not tell the exporter's own changes from damage."""


def read_source(path: Path) -> Shelf:
    """Open a float model's folder, or one safetensors file."""
    return safetensors.read_folder(path) if path.is_dir() else safetensors.read(path)


def float_weight(checkpoint: Checkpoint, name: str, source: Shelf) -> Tensor:
    """Return the weight [N, K] that a sound layer would stand for, in float32."""
    layers, stored = checkpoint.folder.layers, _stored(checkpoint, name)
    weight = _read(source, name, stored.values)
    if norm := norm_before(name, layers):
        ours = layers[norm]["weight"].load().float()
        weight = weight * (_read(source, norm, ours) / ours).nan_to_num(1, 1, 1)
    if not stored.values.any() or not stored.values.isfinite().all():
        return weight
    if not stored.has_signs_of(weight):
        raise IncomparableError("it is rotated, scrambled or from another model")
    is_tied = _is_smoothed(stored, weight)
    if reader := reader_of(name, layers):
        second = _stored(checkpoint, reader)
        is_tied |= _is_smoothed(second, _read(source, reader, second.values))
    if is_tied:
        raise IncomparableError("smoothing ties its scale to another layer's")
    return weight


def _stored(checkpoint: Checkpoint, name: str) -> Stored:
    layer = checkpoint.layer(name)
    if name in checkpoint.layers:
        return Stored.of(layer.quantized)
    weight = layer.tensors["weight"].float()
    return Stored(weight, weight.new_zeros(1, 1))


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


def _is_smoothed(stored: Stored, weight: Tensor) -> bool:
    """Say whether factors on the columns explain what those on the rows, its scales, do not."""
    by_row = weight * stored.row_factors(weight)[:, None]
    by_both = by_row * stored.column_factors(by_row)
    return bool((stored.values - by_both).norm() < _CLEARLY_LESS * (stored.values - by_row).norm())
